"""Apply a fitted spec to input files."""

import datetime as dt
import logging
from functools import partial

from featurelab.batch.apply import open_input, write_features
from featurelab.batch.backfill import plan_backfill
from featurelab.batch.drift import DriftCounter
from featurelab.batch.mirror import Output, is_single_file, plan_outputs
from featurelab.io.listing import list_data_files
from featurelab.io.locations import Location
from featurelab.io.partitions import list_hive_keys
from featurelab.jobs.runner import Runner, Step
from featurelab.jobs.threads import apply_cpu_quota
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.state.calendar import Dates, parse_days
from featurelab.spec.state.completeness import validate_tolerance

log = logging.getLogger(__name__)


def apply_spec(
    spec: CrossSpec,
    source: Location,
    output: Location,
    runner: Runner,
    jump_tolerance: float = 1,
    skip_dates: Dates = (),
    start_date: dt.date | None = None,
    charset: str | None = None,
) -> DriftCounter:
    """Apply `spec` to the files in `source`, and return a `DriftCounter` of unseen keys.

    Only missing or outdated files in `output` are written. A backfill is validated before any file
    is written.
    """
    validate_tolerance(jump_tolerance)
    apply_cpu_quota()
    source, output_location = source.resolve(), output.resolve()
    input_files = list_data_files(source)
    partition_keys = list_hive_keys(input_files, source) if is_single_file(output_location) else []
    output_plan, backfill = plan_outputs(spec, source, input_files, output_location), None
    pending_outputs = [
        planned_output for planned_output in output_plan.outputs if planned_output.is_pending
    ]
    input_reader = (
        open_input(spec, input_files, partition_keys, charset)
        if pending_outputs or spec.history
        else None
    )
    if input_reader:
        skipped_days = parse_days(skip_dates)
        backfill = plan_backfill(
            spec, input_reader, output_plan, jump_tolerance, skipped_days, start_date
        )
    if backfill:
        pending_outputs = backfill.outputs
        for warning in backfill.features.result.warnings:
            log.warning(warning)
    drift_counter = DriftCounter(spec)
    if input_reader and pending_outputs:

        def write_output(planned_output: Output) -> None:
            reader, backfilled_features = input_reader, backfill.features if backfill else None
            if (
                backfill
                and backfill.expired_reader
                and planned_output.input_files == [planned_output.file]
            ):
                reader = backfill.expired_reader
            write_features(
                drift_counter,
                reader,
                planned_output.input_files,
                planned_output.file,
                planned_output.metadata,
                backfilled_features,
            )
            for outdated_output in planned_output.outdated:
                outdated_output.file.unlink(missing_ok=True)
                log.info(f"Removed {outdated_output.file}, since its input file no longer exists.")

        write_steps = [
            Step(planned_output.name, partial(write_output, planned_output))
            for planned_output in pending_outputs
        ]
        runner.run_jobs("apply", write_steps)
        for column_name in (
            input_reader.schema.names if is_single_file(output_location) else spec.feature_columns
        ):
            if incomplete_files := input_reader.list_files_without_column(column_name):
                log.info(
                    f"Column {column_name!r} counts as missing in the {len(incomplete_files)} of "
                    f"{len(input_files)} files that lack it, such as {incomplete_files[0]}."
                )
    if output_plan.foreign_outputs:
        log.info(
            f"Preserved the outputs of a different input, such as {output_plan.foreign_outputs[0]}."
        )
    written_files = {planned_output.file for planned_output in pending_outputs}
    current_count = sum(
        planned_output.is_current and planned_output.file not in written_files
        for planned_output in output_plan.outputs
    )
    count_phrase = "1 file was" if current_count == 1 else f"{current_count} files were"
    skipped_note = f"; {count_phrase} up to date" if current_count else ""
    log.info(
        f"Wrote {drift_counter.row_count:,} rows to {output} "
        f"with spec {spec.digest[:12]}{skipped_note}."
    )
    for warning in drift_counter.list_warnings():
        log.info(warning)
    return drift_counter
