"""Fields: the fitted operators that encode a raw value, a number or a time as an integer code."""

import hashlib
from abc import abstractmethod
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

import numpy as np
import polars as pl
import pydantic

from featurelab.io.storage import compute_json_digest
from featurelab.spec.aliases import FRACTION, find_lossy_float_bits
from featurelab.spec.codes import FIRST, MISSING
from featurelab.spec.ops.base import (
    MAX_CODE,
    Edges,
    FittedOp,
    Kind,
    TableOp,
    ValueType,
    create_inputs,
    require_condition,
)
from featurelab.spec.ops.scalar import ListParser, ParseNumber, ParseTime
from featurelab.spec.scalars import DAY, EARLIEST_EPOCH, EXPONENT_TEXT, LATEST_TIME
from featurelab.spec.time_formats import TimeFormat

MAX_RELATIVE_YEARS = 30  # the margin beyond the fitted range, for times relative to a log's start
EXACT_FLOAT_DIGITS = 15  # a 64-bit float represents every integer of this length
RESERVED_LABELS = ["(other)", "(missing)"]
# One group, and no repetition but a final `+`: all regex engines match it equally, in linear time.
_ATOMS = r"(?:[A-Za-z0-9 _]|\[\^?(?:[A-Za-z0-9 _]|0-9|a-z|A-Z)+\])"
PORTABLE_PATTERN = rf"^\^?{_ATOMS}*\({_ATOMS}+\+?\){_ATOMS}*\$?$"
CategoryType = Literal["text", "numbers", "times", "text_v1"]


class Field(FittedOp):
    """An operator that encodes one column, or one derived number, as an integer code."""

    @property
    def column(self) -> str:
        """The name of the column or derived number that the field encodes."""
        return self.columns[0]

    @abstractmethod
    def list_labels(self) -> list[str]:
        """Return the display label of each code, indexed by code."""


class Categorize(Field, TableOp):
    """An operator that maps a raw value to its code in `vocabulary`."""

    name = "categorize"
    table_field = "vocabulary"
    table_prefix = "field"
    vocabulary: pl.DataFrame  # value, code; a code's first value is its label, the rest aliases
    value_type: CategoryType = "text"  # how a value is normalized before the lookup
    # Its first group is the part of the text that is looked up.
    pattern: Annotated[str, pydantic.Field(max_length=100, pattern=PORTABLE_PATTERN)] | None = None
    exact_keys: bool  # every possibly rounded float is an error; not in formats 1 and 2

    @classmethod
    def from_column(cls, column: str, vocabulary: pl.DataFrame, **parameters: Any) -> Self:
        """Return a field that encodes `column` with `vocabulary`.

        `exact_keys` defaults to true if `vocabulary` contains no fractional number.
        """
        if "exact_keys" not in parameters:
            parameters["exact_keys"] = not vocabulary["value"].str.contains(FRACTION).any()
        return cls(inputs=create_inputs(column), vocabulary=vocabulary, **parameters)

    def infer_type(self) -> ValueType:
        self.validate_inputs(Kind.RAW)
        return ValueType(
            Kind.CODE, int(self.vocabulary["code"].to_numpy().max(initial=MISSING)) + 1
        )

    @cached_property
    def _rounding_float_bits(self) -> int:
        return find_lossy_float_bits(self.vocabulary)

    @property
    def lossy_float_bits(self) -> int:
        return 64 if self.exact_keys else self._rounding_float_bits

    @cached_property
    def rejects_exponents(self) -> bool:
        """Whether text such as `1e+17` is rejected, because it must be a key rounded to a float."""
        vocabulary_values = self.vocabulary["value"]
        has_long_keys = (
            vocabulary_values.str.len_bytes() > EXACT_FLOAT_DIGITS
        ).any()  # a cheap first test
        if self.pattern or not has_long_keys or self._rounding_float_bits < 64:
            return False
        return not vocabulary_values.str.contains(f"^{EXPONENT_TEXT}$").any()

    @property
    def vocabulary_with_missing(self) -> pl.DataFrame:
        """The vocabulary with a prepended row that maps the empty string to MISSING."""
        missing_row = pl.DataFrame(
            [pl.Series("value", [""]), pl.Series("code", [MISSING], pl.Int32)]
        )
        return missing_row.vstack(self.vocabulary).rechunk()

    def list_labels(self) -> list[str]:
        value_labels = self.vocabulary.unique("code", keep="first").sort("code")["value"]
        return [*RESERVED_LABELS, *value_labels]

    def to_frame(self) -> pl.DataFrame:
        return self.vocabulary

    @classmethod
    def parse_frame(cls, frame: pl.DataFrame) -> pl.DataFrame:
        has_expected_columns = list(frame.schema.items()) == [
            ("value", pl.String),
            ("code", pl.Int32),
        ]
        require_condition(
            has_expected_columns,
            f"a vocabulary must have the columns `value` and `code`, got {frame.schema!r:.100}",
        )
        require_condition(
            not any(column.has_nulls() for column in frame),
            "a vocabulary has a null in `value` or `code`",
        )
        return frame

    def validate_data(self) -> None:
        vocabulary_values, codes = self.vocabulary["value"], self.vocabulary["code"].to_numpy()
        vocabulary_description = f"the vocabulary of {self.column!r}"
        require_condition(
            ((codes >= FIRST) & (codes <= MAX_CODE)).all(),
            f"{vocabulary_description} has a code out of range: expected {FIRST} to {MAX_CODE}",
        )
        require_condition(
            vocabulary_values.n_unique() == len(vocabulary_values),
            f"{vocabulary_description} has a duplicate value",
        )
        require_condition(
            (vocabulary_values != "").all(), f"{vocabulary_description} has an empty value"
        )

    def hash_table(self) -> bytes:
        vocabulary_values = self.vocabulary["value"]
        hasher = hashlib.sha256(compute_json_digest(len(vocabulary_values)).encode())
        for integer_column in (self.vocabulary["code"], vocabulary_values.str.len_bytes()):
            hasher.update(np.ascontiguousarray(integer_column.to_numpy(), "<i4").data)
        hasher.update(vocabulary_values.str.join("").cast(pl.Binary).item())
        return hasher.digest()


class CategorizeList(Categorize, ListParser):
    """An operator that maps each element of a list to its code in `vocabulary`."""

    name = "categorize_list"
    value_type: Literal["text"] = "text"
    pattern: None = None

    def infer_type(self) -> ValueType:
        return ValueType(Kind.CODE_LIST, super().infer_type().size)


class Buckets(Field):
    """A field whose code is FIRST plus the number of `edges` below the input."""

    edges: Edges

    @cached_property
    def edge_array(self) -> np.ndarray:
        return np.array(self.edges, float)

    def list_labels(self) -> list[str]:
        edge_labels = [format_edge(edge) for edge in self.edges]
        if not edge_labels:
            return [*RESERVED_LABELS, "any"]
        interval_labels = [
            f"({lower_edge}, {upper_edge}]" for lower_edge, upper_edge in pairwise(edge_labels)
        ]
        return [*RESERVED_LABELS, f"≤ {edge_labels[0]}", *interval_labels, f"> {edge_labels[-1]}"]


class Bucketize(Buckets):
    """An operator that maps a number to the code of its bucket."""

    name = "bucketize"
    number_name: str  # the column, or the name of a derived number

    @classmethod
    def from_column(cls, column: str, edges: tuple[float, ...]) -> Self:
        number_node = ParseNumber(inputs=create_inputs(column))
        return cls(inputs=(number_node,), number_name=column, edges=edges)

    def infer_type(self) -> ValueType:
        self.validate_inputs(Kind.NUMBER)
        return ValueType(Kind.CODE, FIRST + len(self.edges) + 1, ordered=True)

    @property
    def column(self) -> str:
        return self.number_name

    @property
    def is_derived(self) -> bool:
        """Whether the number is derived, rather than parsed from the column `number_name`."""
        return not isinstance(self.inputs[0], ParseNumber) or self.columns != (self.number_name,)


class BucketizeTime(Buckets):
    """An operator that maps a time to the code of its bucket.

    It has both UTC `edges` and `local_edges`, so that no backend needs time zone rules.
    """

    name = "bucketize_time"
    local_edges: Edges  # for a time without a zone; `edges` are in UTC

    @classmethod
    def from_column(
        cls,
        column: str,
        time_format: TimeFormat,
        edges: tuple[float, ...],
        local_edges: tuple[float, ...],
    ) -> Self:
        """Return a field for `column` whose parser rejects times far outside `edges`.

        Such times probably use a different unit than the training data.
        """
        earliest_time = EARLIEST_EPOCH if edges[0] > 2 * EARLIEST_EPOCH else -LATEST_TIME
        latest_time = LATEST_TIME
        if time_format.unit:
            latest_time = min(latest_time, 2 * abs(edges[-1]) + MAX_RELATIVE_YEARS * 365 * DAY)
        parser = ParseTime.from_column(column, time_format, earliest_time, latest_time)
        return cls(inputs=(parser,), edges=edges, local_edges=local_edges)

    @classmethod
    def from_days(
        cls, column: str, time_format: TimeFormat, edges: tuple[float, ...], days: tuple[int, ...]
    ) -> Self:
        """Return a field for `column` with one code for each of `days`.

        `edges` contains the last second of each day, in UTC epoch seconds.
        """
        return cls.from_column(
            column, time_format, edges, tuple((day + 1.0) * DAY - 1 for day in days)
        )

    def infer_type(self) -> ValueType:
        self.validate_inputs(Kind.TIME)
        require_condition(
            0 < len(self.edges) == len(self.local_edges),
            "edges and local_edges must have the same nonzero length, "
            f"got {len(self.edges)} and {len(self.local_edges)}",
        )
        return ValueType(Kind.CODE, FIRST + len(self.edges) + 1, ordered=True)

    @property
    def parser(self) -> ParseTime:
        assert isinstance(self.inputs[0], ParseTime)
        return self.inputs[0]

    @property
    def days(self) -> tuple[int, ...]:
        """The local date of each edge, in days since 1970."""
        return tuple(int(edge // DAY) for edge in self.local_edges)


def is_list(field: Field) -> bool:
    return field.kind is Kind.CODE_LIST


def is_derived(field: Field) -> bool:
    return isinstance(field, Bucketize) and field.is_derived


def format_edge(edge: float) -> str:
    """Return `edge` as text. An edge rounded up from a float32 is formatted as that float32."""
    with np.errstate(over="ignore"):
        float32_edge, float32_successor = np.array([edge, np.nextafter(edge, np.inf)]).astype(
            np.float32
        )
    return f"{edge if float32_edge == float32_successor else float(str(float32_edge)):.10g}"
