"""The `refresh` flow."""

import datetime as dt

from prefect import flow

from featurelab.io.locations import parse_location

from .durability import require_persistent_store
from .parameters import require_absolute_paths
from .tasks import open_task_runner


@flow(name="refresh")
def refresh(
    spec: str,
    data: str,
    last_days: int | None = None,
    jump_tolerance: float = 1,
    skip_dates: list[dt.date] | None = None,
    charset: str | None = None,
) -> str:
    """Refresh the registered `spec` with `data`, and return the new version's models:/ URI.

    Args:
        spec: models:/NAME@champion, or models:/NAME/VERSION/latest for a pinned model's spec.
        data: The labelled log, or its new partitions.
        last_days: Read only this many of the most recent days of `data`.
        jump_tolerance: Scales the anomaly thresholds of the history completeness check.
        skip_dates: Days whose rows are excluded from the aggregates.
        charset: The character encoding of text files, if it differs from the training data's.
    """
    from featurelab.pipeline.refresh import refresh_and_save_spec

    require_absolute_paths(data=data)
    require_persistent_store()
    with open_task_runner():
        return refresh_and_save_spec(
            spec,
            parse_location(data),
            last_days,
            jump_tolerance=jump_tolerance,
            skip_dates=skip_dates or (),
            charset=charset,
        ).spec_location
