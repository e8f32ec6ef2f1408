"""The `apply` flow."""

import datetime as dt

from prefect import flow
from prefect.artifacts import create_table_artifact

from featurelab.errors import FeaturelabError
from featurelab.io.locations import parse_location

from .parameters import require_absolute_paths
from .tasks import open_task_runner


@flow(name="apply")
def apply(
    spec: str,
    data: str,
    out: str,
    jump_tolerance: float = 1,
    skip_dates: list[dt.date] | None = None,
    start_date: dt.date | None = None,
    charset: str | None = None,
) -> int:
    """Add the columns of `spec` to new and changed partitions of `data`; return the row count.

    Args:
        spec: A pinned spec: models:/NAME/VERSION[/latest], or a spec directory's absolute path.
        data: The input directory of partitions.
        out: The output directory, which mirrors the layout of `data`.
        jump_tolerance: Scales the anomaly thresholds of the history completeness check.
        skip_dates: Days whose rows are excluded from the history aggregates.
        start_date: For a spec with history, earlier partitions are aggregated but not written.
        charset: The character encoding of text files, if it differs from the training data's.
    """
    from featurelab import CrossSpec
    from featurelab.pipeline.apply import apply_spec

    is_registered = spec.startswith("models:/")
    if is_registered and "@" in spec:
        raise FeaturelabError(
            f"spec={spec} is an alias, whose target can change between runs; "
            "pin a version, as in models:/NAME/3"
        )
    require_absolute_paths(data=data, out=out, spec=None if is_registered else spec)
    with open_task_runner() as runner:
        drift_counter = apply_spec(
            CrossSpec.load(spec),
            parse_location(data),
            parse_location(out),
            runner,
            jump_tolerance,
            skip_dates or (),
            start_date,
            charset,
        )
    if drift_counter.row_count:
        create_table_artifact(
            drift_counter.to_table(),
            key="unseen",
            description="\n".join(drift_counter.list_warnings()),
        )
    return drift_counter.row_count
