"""Terminal output: messages, progress bars and result tables."""

import re
import time
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Table

from featurelab.evaluation.results import Results
from featurelab.evaluation.tables import tabulate_gains, tabulate_rejections, tabulate_top_features
from featurelab.jobs.runner import Runnable

# Regex for the start of a job's name -> template of its description. The first match is used.
JOB_DESCRIPTIONS = {
    r"parse-(\d{4}-\d\d-\d\d)": r"Parsing the partition of \1",
    r"prepare": "Splitting and encoding the rows",
    r"priors-": "Tuning the logistic regression's penalties",
    r"fit-([^-]+)-.*-first-1\b": r"Fitting \1 with the top feature",
    r"fit-([^-]+)-.*-first-(\d+)": r"Fitting \1 with the top \2 features",
    r"fit-([^-]+)-(?:.*-)?baseline-": r"Fitting \1 on the raw columns",
    r"fit-([^-]+)-(?:.*-)?control-": r"Fitting \1 with the control features",
    r"fit-([^-]+)-(?:.*-)?registered-": r"Fitting \1 with the champion's features",
    r"fit-([^-]+)-": r"Fitting \1 with the selected features",
    r"(madex_\w+)-": r"Explaining rows with \1",
    r"detect": "Detecting interactions",
    r"count": "Ranking interactions",
    r"select-history": "Selecting history features",
    r"select": "Selecting features",
    r"encode-": "Fitting lookup tables",
    r"control": "Fitting the control features",
    r"state": "Aggregating the history state",
    r"backfill-": "Backfilling history features",
    r"transform-": "Computing feature columns",
    r"evaluate": "Estimating test gains",
    r"champion": "Scoring the champion as served",
    r"decide": "Applying the promotion rules",
    r"report": "Rendering the report",
    r"publish": "Writing and registering the outputs",
}


def _create_console(stderr: bool = False) -> Console:
    """Return a console with markup disabled, so that column names and values print verbatim."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    return console


def print_message(message: str) -> None:
    _create_console().print(message, soft_wrap=True)


def _describe_job(stage: str, job_name: str) -> str:
    """Return the progress text for `job_name`, which is an output name if `stage` is "apply"."""
    if stage == "apply":
        return f"Writing {job_name}"
    for pattern, template in JOB_DESCRIPTIONS.items():
        if match := re.match(pattern, job_name.removeprefix("preview-")):
            return match.expand(template)
    return job_name


class ProgressRunner:
    """A runner that shows a progress bar per stage, or prints a line per job if there is no TTY."""

    def run_jobs(self, stage: str, jobs: Sequence[Runnable]) -> None:
        console = _create_console(stderr=True)
        progress_columns = [
            TextColumn(f"{stage:10}"),
            BarColumn(24),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
        ]
        if len(jobs) > 1:
            progress_columns += [TextColumn("remaining"), TimeRemainingColumn()]
        progress_columns.append(TextColumn("{task.description}"))
        is_bar_disabled = not console.is_terminal
        with Progress(
            *progress_columns, console=console, disable=is_bar_disabled, speed_estimate_period=1e9
        ) as progress:
            task_id = progress.add_task("", total=len(jobs))
            progress.advance(task_id, 0)  # the first sample for the remaining-time estimate
            start_time = time.monotonic()
            for job_number, job in enumerate(jobs, 1):
                description = _describe_job(stage, job.name)
                progress.update(task_id, description=description)
                job()
                progress.advance(task_id)
                if is_bar_disabled:
                    elapsed_seconds = time.monotonic() - start_time
                    progress_line = (
                        f"{stage} {job_number}/{len(jobs)} {description}: {elapsed_seconds:.0f} s"
                    )
                    # Cached jobs finish at once, and give no estimate for the remaining ones.
                    if elapsed_seconds >= 1 and job_number < len(jobs):
                        remaining_seconds = elapsed_seconds / job_number * (len(jobs) - job_number)
                        progress_line += f", about {remaining_seconds:.0f} s remaining"
                    console.print(progress_line)
            if len(jobs) > 1:
                progress.update(task_id, description="")


def show_table(rows: list[dict[str, str]], text_column_count: int = 1) -> None:
    """Print `rows` as a table, omitting empty columns.

    The first `text_column_count` columns are left-aligned, and the others right-aligned.
    """
    if not rows:
        return
    headers = [header for header in rows[0] if any(row[header] for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column_index, header in enumerate(headers):
        table.add_column(
            header, justify="left" if column_index < text_column_count else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(row[header] for header in headers))
    _create_console().print(table)


def show_results(results: Results) -> None:
    show_table(tabulate_gains(results.evaluation))
    show_table(tabulate_top_features(results.evaluation))
    show_table(tabulate_rejections(results.evaluation), text_column_count=2)
    print_message(results.verdict + (" The data is generated." if results.is_generated else ""))
    print_message(results.promotion.reason)
