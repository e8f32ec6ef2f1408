"""Count the unseen values in transformed rows, and report the columns that have drifted."""

from collections import Counter
from dataclasses import dataclass, field

import polars as pl
import pyarrow as pa

from featurelab.io.locations import Location
from featurelab.io.partitions import parse_hive_values
from featurelab.io.table_formats import PINNED_VERSION_SUFFIX
from featurelab.spec.backends.polars import encode_values
from featurelab.spec.codes import MISSING, UNSEEN
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.frames import convert_arrow_column
from featurelab.spec.near_duplicates import describe_near_duplicates
from featurelab.spec.ops import Bucketize, Buckets, Categorize, Field, is_derived, is_list
from featurelab.spec.scalars import format_stale_warning
from featurelab.spec.values import convert_to_number, convert_to_text

EXAMPLE_COUNT = 3
MAX_COMPARED_VALUES = 1000  # of a batch's unseen values, which are compared with the vocabulary
MIN_FILE_ROWS = 20  # a smaller file is not checked separately
MAX_TIME_RATIO = 50  # a time this many times larger or smaller than those fitted has another unit
MAX_PERIOD_NUMBER = 10_000  # smaller times count periods, and may grow by any factor


@dataclass
class _ColumnCounts:
    """The unseen and missing value counts of an input column, computed from one field's codes."""

    index: int
    is_day: bool
    unseen_count: int = 0  # rows that are unseen or unreadable
    examples: list[str] = field(default_factory=list)
    near_duplicate_warning: str | None = None
    missing_counts: Counter[Location] = field(default_factory=Counter)


class DriftCounter:
    def __init__(self, spec: CrossSpec) -> None:
        self.spec = spec
        self.is_stale = False  # some rows are from long after the history's cutoff
        self.blank_row_count = 0  # with no value in any column
        self._row_counts: Counter[Location] = Counter()
        self._unseen_counts: Counter[str] = Counter()
        # A refresh freezes the fields that assign the fold, so prefer a column's crossed field.
        crossed_indices = {
            field_index
            for feature in spec.crosses
            for field_index in spec.get_field_indices(feature.node)
        }
        day_indices = (
            spec.get_field_indices(spec.folds) if spec.folds and spec.folds.by == "day" else ()
        )
        self._columns = {
            spec.fields[field_index].column: _ColumnCounts(field_index, field_index in day_indices)
            for field_index in sorted(range(len(spec.fields)), key=crossed_indices.__contains__)
            if not (is_list(spec.fields[field_index]) or is_derived(spec.fields[field_index]))
        }

    @property
    def row_count(self) -> int:
        return self._row_counts.total()

    def add_batch(
        self, file: Location, batch: pa.Table, codes: list[pl.Series], features: pl.DataFrame
    ) -> None:
        self._row_counts[file] += len(batch)
        self._unseen_counts.update(
            {output.name: int((output == UNSEEN).sum()) for output in features}
        )
        for column, column_counts in self._columns.items():
            column_values, is_unseen = (
                convert_arrow_column(batch[column], "values"),
                codes[column_counts.index] == UNSEEN,
            )
            if column_counts.is_day:
                is_unseen = _compute_unparsed_time_mask(
                    self.spec.fields[column_counts.index], column_values, is_unseen
                )
            column_counts.unseen_count += int(is_unseen.sum())
            column_counts.missing_counts[file] += int((codes[column_counts.index] == MISSING).sum())
            if (
                not (column_counts.is_day or column_counts.near_duplicate_warning)
                and is_unseen.any()
            ):
                unseen_texts = convert_to_text(
                    column_values.filter(is_unseen).head(MAX_COMPARED_VALUES)
                )
                column_counts.near_duplicate_warning = describe_near_duplicates(
                    self.spec.fields[column_counts.index], unseen_texts
                )
            if column_counts.unseen_count and not column_counts.examples:
                distinct_values = column_values.filter(is_unseen).unique(maintain_order=True)
                column_counts.examples = [
                    str(value)[:60] for value in distinct_values.head(EXAMPLE_COUNT)
                ]

    def to_table(self) -> list[dict[str, str]]:
        fitted_fractions = self.spec.unseen_shares["crosses"]
        return [
            {
                "feature": feature_name,
                "unseen": f"{self._unseen_counts[feature_name] / max(self.row_count, 1):.1%}",
                "when fitted": f"{fitted_fractions[feature_name]:.1%}",
            }
            for feature_name in self.spec.sizes
        ]

    def list_warnings(self) -> list[str]:
        """Return a warning for each column that has become empty, unparsable or mostly unseen."""
        check_messages = (
            check_function(column, column_counts)
            for column, column_counts in self._columns.items()
            for check_function in (self._check_missing_fraction, self._check_unseen_fraction)
        )
        warnings = list(filter(None, check_messages))
        if self.blank_row_count:
            warnings.append(f"Wrote {self.blank_row_count:,} rows in which every value is empty.")
        if self.is_stale:
            warnings.append(format_stale_warning(str(self.spec.cutoff)))
        return warnings

    def _check_missing_fraction(self, column: str, column_counts: _ColumnCounts) -> str | None:
        """Return a warning if the non-null fraction of `column` is below half of its fitted value.

        The fraction is checked over all rows and for each file.
        """
        fitted_missing_fraction = self.spec.unseen_shares.get("missing", {}).get(column)
        fitted_present_fraction = (
            self._estimate_min_present_fraction(column, column_counts)
            if fitted_missing_fraction is None
            else 1 - fitted_missing_fraction
        )
        scopes = [("", column_counts.missing_counts.total(), self.row_count)] + [
            (
                f" in {PINNED_VERSION_SUFFIX.sub('', str(file))}",
                column_counts.missing_counts[file],
                row_count,
            )
            for file, row_count in self._row_counts.items()
            if row_count * fitted_present_fraction >= MIN_FILE_ROWS
            and column not in parse_hive_values(file)
        ]
        fitted_text = (
            ""
            if fitted_missing_fraction is None
            else f", and was {fitted_missing_fraction:.0%} when fitted"
        )
        for scope_text, missing_count, row_count in scopes:
            if row_count - missing_count < row_count * fitted_present_fraction / 2:
                return (
                    f"Column {column!r} is {missing_count / row_count:.0%} empty{scope_text}"
                    f"{fitted_text}. Check that the source still populates it."
                )
        return None

    def _estimate_min_present_fraction(self, column: str, column_counts: _ColumnCounts) -> float:
        """Return a lower bound on the fitted non-missing fraction of `column`.

        The bound is estimated from the sample rows of a spec in format version 1.
        """
        sample_values = [
            sample["row"][column] for sample in self.spec.samples[:-1]
        ]  # the last is blank
        codes = encode_values(
            self.spec.fields[column_counts.index], pl.Series(sample_values, dtype=pl.String)
        )
        sample_count = max(len(sample_values), 1)
        present_fraction = int((codes != MISSING).sum()) / sample_count
        return max(
            present_fraction
            - 2 * (present_fraction * (1 - present_fraction) / sample_count) ** 0.5,
            1e-9,
        )

    def _check_unseen_fraction(self, column: str, column_counts: _ColumnCounts) -> str | None:
        if not column_counts.unseen_count:
            return None
        unseen_fraction = column_counts.unseen_count / self.row_count
        fitted_fraction = self.spec.unseen_shares["columns"].get(column, 0)
        hint = (
            f"Check for a format change. Examples: {', '.join(map(repr, column_counts.examples))}"
        )
        if column_counts.is_day or isinstance(self.spec.fields[column_counts.index], Buckets):
            rows_text = f"{column_counts.unseen_count:,} rows ({unseen_fraction:.0%})"
            return f"Column {column!r} is unreadable in {rows_text}. {hint}"
        # Warn if the fraction of its values that are in the vocabulary has halved.
        present_fraction = 1 - column_counts.missing_counts.total() / self.row_count
        fitted_present_fraction = 1 - self.spec.unseen_shares.get("missing", {}).get(
            column, 1 - present_fraction
        )
        if (
            self.is_stale and column_counts.index in self.spec.history_fields
        ):  # reported as staleness
            return None
        if (
            1 - unseen_fraction / present_fraction
            < (1 - fitted_fraction / max(fitted_present_fraction, 1e-9)) / 2
        ):
            return (
                f"Column {column!r} is {unseen_fraction:.0%} unseen, and was "
                f"{fitted_fraction:.0%} when fitted. {hint}"
            )
        return column_counts.near_duplicate_warning


def _compute_unparsed_time_mask(
    day_field: Field, values: pl.Series, is_unseen: pl.Series
) -> pl.Series:
    """Return a mask of the `values` whose time format or unit differs from that of `day_field`.

    Days after the fitted range are not counted as drift.
    """
    if isinstance(day_field, Categorize):
        if not is_unseen.any():
            return is_unseen
        fitted_patterns = day_field.vocabulary["value"].str.replace_all("[0-9]+", "0").unique()
        date_patterns = (
            convert_to_text(values)
            .str.extract(day_field.pattern or "(.*)")
            .str.replace_all("[0-9]+", "0")
        )
        return is_unseen & ~date_patterns.is_in(fitted_patterns.implode()).fill_null(False)
    if type(day_field) is Bucketize and day_field.edges and day_field.edges[0] > MAX_PERIOD_NUMBER:
        is_in_range = convert_to_number(values).is_between(
            day_field.edges[0] / MAX_TIME_RATIO, day_field.edges[-1] * MAX_TIME_RATIO
        )
        return is_unseen | ~is_in_range.fill_null(True)
    return is_unseen
