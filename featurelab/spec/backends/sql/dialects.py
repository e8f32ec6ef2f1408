"""The syntax differences between DuckDB SQL and Spark SQL."""

from dataclasses import dataclass

ROW = "featurelab_row"


@dataclass(frozen=True)
class Dialect:
    name: str
    quote: str
    backslash: str  # one backslash, inside a string
    apostrophe: str
    first_group: str  # in regexp_replace
    match_function: str
    row_struct: str
    element: str  # of an array, counted from 1
    parquet_view: str
    preamble: str
    fraction: str  # a double that is no 64-bit integer, formatted as Python formats it
    zoned_text: str  # a timestamp as text with its offset, whatever the session's zone
    day_number: str  # of a date, since 1970
    error_function: str
    global_flag: str  # regexp_replace's last argument, to replace every match
    join_array: str  # an array of texts, joined by `|`
    as_array: str  # an array of texts, from a column of any type that contains a list
    transform: str  # an array, with an expression of `element` applied to each element
    json_string: str  # the value of a JSON string, from the text between its quotes
    # For a binary column, from its cast to text: its UTF-8 text or NULL, and its hex digits.
    utf8_text: str
    hex_digits: str
    epoch_now: str  # the current time, in seconds since 1970
    length: str  # of an array
    unnest: str
    # Columns that are computed once. Spark would copy their SQL into each filter on them.
    evaluate_once: str

    def quote_identifier(self, name: str) -> str:
        return self.quote + name.replace(self.quote, 2 * self.quote) + self.quote

    def quote_string(self, text: str) -> str:
        return "'" + text.replace("\\", self.backslash).replace("'", self.apostrophe) + "'"

    def quote_pattern(self, regex: str) -> str:
        # Java's $ also matches before a newline.
        return self.quote_string(regex.replace("$", r"\z"))

    def extract_first_group(self, text: str, regex: str) -> str:
        """Return SQL for the first group of `regex` if it matches, and otherwise for `text`."""
        group_reference = self.quote_string(self.first_group)
        return f"regexp_replace({text}, {self.quote_pattern(regex)}, {group_reference})"

    def replace_all_matches(self, text: str, regex: str, replacement_text: str) -> str:
        pattern, replacement = self.quote_pattern(regex), self.quote_string(replacement_text)
        return f"regexp_replace({text}, {pattern}, {replacement}{self.global_flag})"

    def raise_error(self, message: str) -> str:
        return f"{self.error_function}({self.quote_string(message)})"

    def match_full_text(self, text: str, regex: str) -> str:
        return f"{self.match_function}({text}, {self.quote_pattern(f'^(?:{regex})$')})"

    def create_view(self, name: str, path: str) -> str:
        source_clause = self.parquet_view.format(self.quote_string(path))
        return f"CREATE OR REPLACE TEMPORARY VIEW {name} {source_clause};"


DUCKDB = Dialect(
    name="duckdb",
    quote='"',
    backslash="\\",
    apostrophe="''",
    first_group=r"\1",
    match_function="regexp_matches",
    row_struct=ROW,
    element="{}[{}]",
    parquet_view="AS SELECT * FROM read_parquet({})",
    preamble="",
    fraction="CAST({0} AS STRING)",
    zoned_text="CAST({0} AS STRING)",
    day_number="({0} - DATE '1970-01-01')",
    error_function="error",
    global_flag=", 'g'",
    join_array="array_to_string({}, '|')",
    as_array="TRY_CAST({} AS VARCHAR[])",
    transform="list_transform({}, lambda element: {})",
    json_string="""json_extract_string(concat('"', {}, '"'), '$')""",
    utf8_text="TRY(decode(CAST({0} AS BLOB)))",
    hex_digits="hex(CAST({} AS BLOB))",
    epoch_now="epoch(current_timestamp)",
    length="len",
    unnest="unnest",
    evaluate_once="{}",
)
SPARK = Dialect(
    name="spark",
    quote="`",
    backslash="\\\\",
    apostrophe="\\'",
    first_group="$1",
    match_function="regexp_like",
    row_struct=f"struct({ROW}.*)",
    element="element_at({}, {})",
    parquet_view="USING parquet OPTIONS (path {})",
    preamble="SET spark.sql.variable.substitute = false;\n",  # or ${...} in a name is expanded
    fraction=(
        "CASE WHEN abs({0}) >= 1e-4 AND abs({0}) < 1e16"
        " THEN regexp_replace(CAST(CAST({0} AS DECIMAL(38, 21)) AS STRING), '0+$', '')"
        " ELSE replace(regexp_replace(regexp_replace(regexp_replace(CAST({0} AS STRING),"
        " '([.]0)?E', 'e'), 'e([0-9])', 'e+$1'), 'e-([0-9])$', 'e-0$1'), 'Infinity', 'inf') END"
    ),
    zoned_text="get_json_object(to_json(named_struct('time', {0})), '$.time')",
    day_number="unix_date({0})",
    error_function="raise_error",
    global_flag="",
    join_array="array_join({}, '|')",
    as_array="from_json(get_json_object(to_json(named_struct('v', {})), '$.v'), 'array<string>')",
    transform="transform({}, element -> {})",
    json_string="""get_json_object(concat('["', {}, '"]'), '$[0]')""",
    utf8_text=r"CASE WHEN NOT regexp_like({0}, '\\uFFFD') THEN {0} END",
    hex_digits="hex({})",
    epoch_now="unix_seconds(current_timestamp())",
    length="size",
    unnest="explode",
    evaluate_once="inline(array(struct({})))",
)
DIALECTS = {dialect.name: dialect for dialect in (DUCKDB, SPARK)}
