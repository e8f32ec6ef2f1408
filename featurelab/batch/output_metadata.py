"""The metadata in a Parquet footer by which `apply` recognizes its outputs."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from featurelab.io.locations import Location, open_file
from featurelab.io.storage import compute_json_digest
from featurelab.spec.frames import DIGEST_KEY

INPUT_KEY = "featurelab.input_digest"
ORIGIN_KEY = "featurelab.input_folder"
LINEAGE_KEY = "featurelab.spec_lineage"
BACKFILL_KEY = "featurelab.replay_digest"
SKIPPED_KEY = "featurelab.skipped_days"
LATE_KEY = "featurelab.is_late"
SHAPE_KEY = "featurelab.shape"


class OutputMetadata(NamedTuple):
    lineage: str  # of the spec whose ids the file contains, regardless of the writer
    input_digest: str = ""  # of the input file that this file mirrors
    directory_digest: str = ""  # of the path of that input's directory; empty if it is unknown
    is_managed: bool = False  # `apply` wrote the file, and so may replace it
    backfill_digest: str = ""  # of the history features, if they were backfilled
    skipped_days: tuple[int, ...] = ()  # since 1970: the days that the mirror's history excludes
    is_late: bool = False  # a newer input file had expired already
    row_count: int = 0  # of an existing file

    def to_footer(self, column_names: Sequence[str], row_count: int) -> dict[str, str]:
        return {
            INPUT_KEY: self.input_digest,
            ORIGIN_KEY: self.directory_digest,
            SHAPE_KEY: _compute_shape_digest(column_names, row_count),
            SKIPPED_KEY: " ".join(map(str, self.skipped_days)),
            LATE_KEY: str(self.is_late),
            LINEAGE_KEY: self.lineage,
            BACKFILL_KEY: self.backfill_digest,
        }


def read_metadata(file: Location) -> OutputMetadata:
    """Return the `OutputMetadata` of `file`, or empty metadata if `file` is not valid Parquet."""
    try:
        with open_file(file) as stream:
            footer = pq.read_metadata(stream)
            shape_digest = _compute_shape_digest(
                footer.schema.to_arrow_schema().names, footer.num_rows
            )
    except (OSError, pa.ArrowException):
        return OutputMetadata("")
    footer_entries = {
        key.decode(errors="replace"): value.decode(errors="replace")
        for key, value in (footer.metadata or {}).items()
    }
    return OutputMetadata(
        lineage=footer_entries.get(LINEAGE_KEY, footer_entries.get(DIGEST_KEY, "")),
        input_digest=footer_entries.get(INPUT_KEY, ""),
        directory_digest=footer_entries.get(ORIGIN_KEY, ""),
        # A user's file that was derived from an output may have inherited its footer.
        is_managed=INPUT_KEY in footer_entries
        and footer_entries.get(SHAPE_KEY, shape_digest) == shape_digest,
        backfill_digest=footer_entries.get(BACKFILL_KEY, ""),
        skipped_days=tuple(map(int, re.findall(r"-?\d+", footer_entries.get(SKIPPED_KEY, "")))),
        is_late=footer_entries.get(LATE_KEY) == "True",
        row_count=footer.num_rows,
    )


def _compute_shape_digest(column_names: Sequence[str], row_count: int) -> str:
    return compute_json_digest([list(column_names), row_count])
