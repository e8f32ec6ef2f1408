"""Reader options, and the matching and validation of column names."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from featurelab.errors import FeaturelabError

UNNAMED_COLUMN_KEY = b"featurelab.unnamed"  # in the metadata of a column whose header cell is empty
SEMICOLON_DELIMITER_KEY = (
    b"featurelab.semicolons"  # in the schema metadata of a file with that delimiter
)


@dataclass(frozen=True)
class Layout:
    """Reader options that cannot be inferred from a file's content."""

    header: bool = True
    names: Sequence[str] = ()  # for a file with no header; column_0, column_1, ... otherwise
    optional_column: str | None = None  # the one of `names` that a file may lack
    # These identify the header row, match case-insensitively, and may be Hive partition keys.
    expected_columns: Sequence[str] = ()
    keep_blank_rows: bool = False  # ",,," is a row of missing values
    verbatim_columns: Sequence[str] = ()  # columns in which "1,5" is not parsed as a number
    keep_spaces: bool = False  # the space in "a, b" is part of the value
    charset: str | None = None  # of text files; None detects it
    decimal_comma: bool | None = None  # in files with semicolons; None detects it

    def __post_init__(self) -> None:
        try:
            "a".encode(self.charset or "utf-8")
        except (LookupError, ValueError):
            raise FeaturelabError(
                f"--charset {self.charset!r} is not a known character set; use a name such as "
                "utf-8, windows-1250, iso-8859-2 or shift_jis"
            ) from None


def match_name_case(names: Sequence[str], expected_names: Collection[str]) -> list[str]:
    """Return `names`, each replaced by its unique case-insensitive match in `expected_names`.

    A name without a unique match is unchanged.
    """
    missing_names = {name.casefold(): name for name in sorted(set(expected_names) - set(names))}
    match_counts, exact_names = Counter(name.casefold() for name in names), set(expected_names)
    return [
        missing_names.get(name.casefold(), name)
        if match_counts[name.casefold()] == 1 and name not in exact_names
        else name
        for name in names
    ]


def validate_unique_names(names: Sequence[str], source_name: str) -> None:
    if duplicate_names := [
        name for name, occurrence_count in Counter(names).items() if occurrence_count > 1
    ]:
        raise FeaturelabError(
            f"{source_name} has the column {duplicate_names[0]!r} twice; "
            "column names must be unique"
        )


def require_columns(
    required_columns: Sequence[str], names: Sequence[str], source_name: str
) -> None:
    if missing_columns := sorted(
        set(required_columns).difference(names), key=required_columns.index
    ):
        names_preview = ", ".join(repr(name[:60]) for name in names[:30])
        if len(names) > 30:
            names_preview += ", ..."
        raise FeaturelabError(
            f"{source_name} has no column {missing_columns[0]!r}; its columns are {names_preview}"
        )
