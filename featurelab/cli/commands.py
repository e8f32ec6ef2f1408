"""The `featurelab` subcommands. Slow imports are deferred until a subcommand needs them."""

import json
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import Any

from featurelab.catalog import is_custom_model
from featurelab.errors import FeaturelabError
from featurelab.io.locations import parse_location
from featurelab.jobs.runner import redirect_log_messages
from featurelab.presets import PRESETS
from featurelab.settings import Settings
from featurelab.toml_files import read_toml


def run(preset_or_file: str | None, **flags: Any) -> None:
    """Find crosses in a click log and measure their gain."""
    if preset_or_file and preset_or_file not in PRESETS and not preset_or_file.endswith(".toml"):
        raise FeaturelabError(
            f"expected a preset ({', '.join(PRESETS)}) or a .toml file, got {preset_or_file!r}; "
            "pass a data path with --data"
        )
    base_settings = (
        read_toml(Path(preset_or_file))
        if preset_or_file and preset_or_file not in PRESETS
        else {"preset": preset_or_file}
    )
    settings = Settings.build(
        **base_settings | {key: value for key, value in flags.items() if value is not None}
    )

    from featurelab.data.sources import find_sources

    find_sources(settings)  # an invalid path raises before the slow import of torch
    if settings.custom_models or is_custom_model(settings.source_model or ""):
        sys.path.append(str(Path.cwd()))  # last, so that a local module shadows no library

    from featurelab.cli import console
    from featurelab.pipeline import run as pipeline
    from featurelab.registry.client import get_tracking_uri

    with redirect_log_messages(console.print_message):
        run_results = pipeline.run_stages(settings, console.ProgressRunner())
    console.show_results(run_results)
    output_directory = run_results.settings["out"]
    console.print_message(
        f"\nSpec:   {output_directory}/spec\nReport: {output_directory}/report.html"
    )
    registry_message = str(run_results.promotion.address)
    if get_tracking_uri().startswith("sqlite:"):
        registry_message += (
            f"; view it with: mlflow ui --backend-store-uri {shlex.quote(get_tracking_uri())}"
        )
    console.print_message(f"MLflow: {registry_message}")


def apply(spec: str, source: str, output: str, **options: Any) -> None:
    """Add a spec's cross columns to files, and write Parquet."""
    from featurelab import CrossSpec
    from featurelab.cli import console
    from featurelab.pipeline.apply import apply_spec

    with redirect_log_messages(console.print_message):
        drift_counter = apply_spec(
            CrossSpec.load(spec),
            parse_location(source),
            parse_location(output),
            console.ProgressRunner(),
            **options,
        )
    if drift_counter.row_count:
        console.show_table(drift_counter.to_table())


def export(spec: str, to: str, out: str) -> None:
    """Write a spec as SQL, a Python module, an ONNX graph, or tables for a feature store."""
    from featurelab import CrossSpec
    from featurelab.spec import export as spec_export

    with redirect_log_messages(partial(print, file=sys.stderr)):
        print(*spec_export.export_spec(CrossSpec.load(spec), to, parse_location(out)), sep="\n")


def diff(old: str, new: str) -> None:
    """Show the crosses that were added or removed between two specs."""
    from featurelab import CrossSpec
    from featurelab.cli import console
    from featurelab.spec import diff as spec_diff

    old_spec, new_spec = CrossSpec.load(old), CrossSpec.load(new)
    console.show_table(spec_diff.diff_specs(old_spec, new_spec))
    is_identical = old_spec.digest == new_spec.digest
    print(
        "The specs are identical."
        if is_identical
        else f"Spec {old_spec.digest[:12]} → {new_spec.digest[:12]}"
    )


def refresh(
    spec: str,
    data: str,
    last_days: int | None,
    out: str | None,
    name: str | None,
    **options: Any,
) -> None:
    """Update a spec's history state, or add new keys to a spec without history."""
    from featurelab.cli import console
    from featurelab.pipeline.refresh import refresh_and_save_spec
    from featurelab.spec import diff as spec_diff

    with redirect_log_messages(console.print_message):
        refresh_result = refresh_and_save_spec(
            spec, parse_location(data), last_days, out, name, **options
        )
    diff_rows = zip(
        spec_diff.diff_specs(refresh_result.old_spec, refresh_result.new_spec),
        refresh_result.dropped_key_counts.values(),
        strict=True,
    )
    console.show_table(
        [
            {
                "feature": row["cross"],
                "keys": row["keys"],
                "keys over capacity": f"{dropped_count:,}" if dropped_count > 0 else "",
            }
            for row, dropped_count in diff_rows
        ]
    )


def promote(name: str, version: int) -> None:
    """Make a version the champion. An older version is pinned against promotion by runs."""
    from featurelab.registry import champion as registry
    from featurelab.registry.client import open_store

    with open_store() as client:
        _print_champion(name, version, registry.promote_version(client, name, version))


def rollback(name: str) -> None:
    """Restore the previous champion, and pin it against promotion by runs."""
    from featurelab.registry import champion as registry
    from featurelab.registry.client import open_store

    with open_store() as client:
        _print_champion(name, registry.roll_back_champion(client, name), is_pinned=True)


def _print_champion(name: str, version: int, is_pinned: bool) -> None:
    print(f"The champion is models:/{name}/{version}.")
    if is_pinned:
        print(
            "It is pinned, so no run replaces it. To unpin it, promote it again: "
            f"featurelab promote {shlex.quote(name)} {version}"
        )


def compare(old: str, new: str, as_json: bool, **columns: Any) -> None:
    """Compare predictions B with predictions A, by AUC, log loss and calibration."""
    from featurelab.evaluation import compare as comparison

    column_names = comparison.PredictionColumns(
        **{role: column_name for role, column_name in columns.items() if column_name}
    )
    file_comparison = comparison.compare_predictions(
        parse_location(old), parse_location(new), column_names
    )
    print(
        json.dumps(file_comparison.to_dict())
        if as_json
        else comparison.format_comparison(file_comparison)
    )


def deploy(file: Path, schedule: str | None, pool: str, image: str | None) -> None:
    """Create a deployment on a Prefect work pool from a TOML settings file."""
    from featurelab_flows import deployments

    for deployment_name, schedule_description in deployments.deploy_flows(
        file, schedule, pool, image
    ):
        print(
            f"Deployed. It {schedule_description}. To run it now: "
            f"prefect deployment run {shlex.quote(deployment_name)}"
        )


def serve(files: list[Path], port: int, schedule: list[str]) -> None:
    """Start or join a Prefect server, and serve the deployments."""
    from featurelab_flows import serve as flow_server

    default_name = files[0].stem if len(files) == 1 else ""
    schedule_entries = (schedule_entry.rpartition("=") for schedule_entry in schedule)
    flow_server.serve_flows(
        port,
        {
            deployment_name or default_name: cron_expression
            for deployment_name, _, cron_expression in schedule_entries
        },
        files,
    )
