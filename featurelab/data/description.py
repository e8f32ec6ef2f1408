"""The records that describe a prepared dataset."""

from typing import Any

from featurelab.data.profile import DatasetProfile
from featurelab.records import Record

DESCRIPTION_FILE = "dataset.json"


class TableVersion(Record):
    """A Delta or Iceberg table's URI, format and version (for Iceberg, the snapshot id)."""

    address: str
    format: str
    version: int


class FieldEntry(Record):
    """A field's serialized operator nodes, and the metadata that is readable without its
    vocabulary.
    """

    column: str
    kind: str
    size: int
    is_derived: bool
    has_pattern: bool
    nodes: list[dict[str, Any]]  # as in spec.json


class DatasetDescription(Record):
    """The content of dataset.json."""

    fields: list[FieldEntry]  # the features, then the day and the group, if there are any
    feature_count: int
    candidate_only_count: int  # the last features, which only the spec reads
    list_members: list[FieldEntry]
    group: str | None
    fingerprint: str  # of the files
    tables: list[TableVersion]
    columns: list[str]  # of the input, features or not
    raw_columns: list[str]  # the columns that were read
    excluded_columns: list[str]  # dropped times, and times later than the event
    left_out: dict[str, str]  # the exclusion reason, by column
    never_cross: list[str]
    source: dict[str, Any]  # how the files were read, as in spec.json
    has_days: bool  # from --time, or from an inferred time
    repeated_code_counts: list[int]  # by feature
    means: list[float | None]  # of the numeric features
    rows: dict[str, int]  # by split
    notes: list[str]  # for the user
    base_bin_count: int  # 0 without a base score
    profile: DatasetProfile
