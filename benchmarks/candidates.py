"""Measure the gain and run time of every detector as the candidate source, on public tables.

The test rows are never read, and only logistic regression is retrained.
"""

import argparse
from pathlib import Path
from typing import get_args

from tables import TABLES, read_table, write_split

from featurelab.evaluation.results import format_gain
from featurelab.pipeline.run import run_pipeline
from featurelab.settings import Detector, Settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="directory of the downloaded datasets")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=["amazon", "adult", "airline"])
    parser.add_argument("--detectors", nargs="+", default=get_args(Detector))
    args = parser.parse_args()
    for table_name in args.only:
        split_settings = write_split(
            read_table(table_name, args.tables),
            args.work / table_name,
            table_name != "criteo",
            True,
        )
        shared_settings = (
            TABLES[table_name].settings
            | split_settings
            | {"models": "logistic", "seeds": 1, "encoding": "rate"}
        )
        for detector in args.detectors:
            run_results = run_pipeline(
                Settings.build(
                    **shared_settings, detector=detector, out=args.work / table_name / "run"
                )
            )
            proposed_count = sum(
                detector in cross["proposed_by"] for cross in run_results["crosses"]
            )
            detection_seconds = (
                run_results["seconds"].get("source", 0) + run_results["seconds"]["detect"]
            )
            gain_text = format_gain(run_results["mean"]["gain"], run_results["mean"]["gain_ci"])
            selected_count = len(run_results["crosses"])
            print(
                f"{table_name} {detector}: {gain_text}, "
                f"proposed {proposed_count} of {selected_count}, {detection_seconds:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
