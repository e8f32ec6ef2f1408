"""The Python expression of each operator. It may use any name of `scalars.py`.

A number or a local time is a float, and NaN if it is missing. A fold is a pair of output columns:
`(fold_index, preferred_output_column)`.
"""

from collections.abc import Sequence

from featurelab.spec import ops, scalars
from featurelab.spec.aliases import ISO
from featurelab.spec.backends.hash_index import CompactVocabulary
from featurelab.spec.backends.row.builder import EXPRESSIONS, RowBuilder

MAX_DICTIONARY_KEYS = 2000  # a larger table takes too much time and memory as a dictionary
NORMALIZERS = {
    "text": "convert_to_text",
    "text_v1": "convert_to_text_v1",
    "numbers": "normalize_number",
}


@EXPRESSIONS.register(ops.Input)
def read_column(op: ops.Input, builder: RowBuilder) -> str:
    return f"row[{builder.add_constant(op.column)}]"


@EXPRESSIONS.register(ops.ParseNumber)
def parse_number(op: ops.ParseNumber, builder: RowBuilder, raw_value: str) -> str:
    return f"{raw_value} if type({raw_value}) is float else parse_number({raw_value})"


@EXPRESSIONS.register(ops.ParseTime)
def parse_time(op: ops.ParseTime, builder: RowBuilder, raw_value: str) -> str:
    patterns, time_unit = op.time_format.patterns, op.time_format.unit
    parser_arguments = builder.add_constants(op.column, patterns, time_unit, op.earliest, op.latest)
    return f"{builder.add_call(scalars.create_time_parser, parser_arguments)}({raw_value})"


@EXPRESSIONS.register(ops.LocalTime)
def convert_to_local_time(op: ops.LocalTime, builder: RowBuilder, time_variable: str) -> str:
    zone_arguments = builder.add_constants(op.zone_edges, op.zone_offsets)
    return f"convert_to_local_time({time_variable}, {zone_arguments})"


@EXPRESSIONS.register(ops.Hour)
def compute_hour(op: ops.Hour, builder: RowBuilder, time_variable: str) -> str:
    return f"{time_variable} % DAY // HOUR"


@EXPRESSIONS.register(ops.Weekday)
def compute_weekday(op: ops.Weekday, builder: RowBuilder, time_variable: str) -> str:
    return f"({time_variable} // DAY + FIRST_WEEKDAY) % 7"


@EXPRESSIONS.register(ops.Age)
def compute_age(op: ops.Age, builder: RowBuilder, start_variable: str, end_variable: str) -> str:
    return f"{end_variable} - {start_variable}"


def _parse_list(op: ops.ListParser, builder: RowBuilder, raw_value: str) -> str:
    parser_parameters = op.columns[0], op.separator, op.decodes_json, op.lossy_float_bits
    parser_variable = builder.add_call(
        scalars.create_list_parser, builder.add_constants(*parser_parameters)
    )
    return f"{parser_variable}({raw_value})"


@EXPRESSIONS.register(ops.ListLength)
def count_elements(op: ops.ListLength, builder: RowBuilder, raw_value: str) -> str:
    return f"len({_parse_list(op, builder, raw_value)})"


@EXPRESSIONS.register(ops.ListContains)
def compute_membership(
    op: ops.ListContains, builder: RowBuilder, raw_value: str, value: str
) -> str:
    key_expression = (
        f"parse_key({value}, {builder.add_constants(op.columns[-1], op.lossy_float_bits)})"
    )
    return f"int({key_expression} in {_parse_list(op, builder, raw_value)})"


def _create_encoder(op: ops.Categorize, builder: RowBuilder) -> str:
    if op.value_type == "times":
        iso_pattern = builder.add_constant(ISO.patterns[0])
        normalizer_name = builder.add_call(scalars.create_time_normalizer, iso_pattern)
    else:
        normalizer_name = NORMALIZERS[op.value_type]
    values, codes = op.vocabulary_with_missing
    is_compact = builder.key_index and len(op.vocabulary) > MAX_DICTIONARY_KEYS
    vocabulary = (
        CompactVocabulary(values, codes.to_numpy())
        if is_compact
        else dict(zip(values, codes, strict=True))
    )
    encoder_parameters = (
        vocabulary,
        op.column,
        op.pattern,
        op.lossy_float_bits,
        op.rejects_exponents,
    )
    encoder_arguments = builder.add_constants(*encoder_parameters)
    return builder.add_call(scalars.create_category_encoder, normalizer_name, encoder_arguments)


@EXPRESSIONS.register(ops.Categorize)
def categorize_value(op: ops.Categorize, builder: RowBuilder, raw_value: str) -> str:
    return f"{_create_encoder(op, builder)}({raw_value})"


@EXPRESSIONS.register(ops.CategorizeList)
def categorize_list(op: ops.CategorizeList, builder: RowBuilder, raw_value: str) -> str:
    return f"list(map({_create_encoder(op, builder)}, {_parse_list(op, builder, raw_value)}))"


@EXPRESSIONS.register(ops.Bucketize)
def bucketize_number(op: ops.Bucketize, builder: RowBuilder, number: str) -> str:
    bucket_expression = f"FIRST + bisect_left({builder.add_constant(op.edges)}, {number})"
    return (
        f"{bucket_expression} if {number} == {number}"
        f" else UNSEEN if {number} is UNPARSABLE else MISSING"
    )


@EXPRESSIONS.register(ops.BucketizeTime)
def bucketize_time(op: ops.BucketizeTime, builder: RowBuilder, time_variable: str) -> str:
    return f"bucketize_time({time_variable}, {builder.add_constants(op.edges, op.local_edges)})"


@EXPRESSIONS.register(ops.HashList)
def hash_list(op: ops.HashList, builder: RowBuilder, codes: str) -> str:
    return f"hash_list({codes})"


@EXPRESSIONS.register(ops.FoldByRow)
def assign_row_fold(op: ops.FoldByRow, builder: RowBuilder, *codes: str) -> str:
    bitmap = None
    if op.bitmap is not None:
        bitmap = op.bitmap.data if builder.key_index else op.bitmap.tolist()
    return f"assign_row_fold(({', '.join(codes)},), {builder.add_constant(bitmap)})"


@EXPRESSIONS.register(ops.FoldByCode)
def assign_code_fold(op: ops.FoldByCode, builder: RowBuilder, code: str) -> str:
    return f"({builder.add_constant(op.folds)}[{code}],) * 2"


@EXPRESSIONS.register(ops.IdLookup, ops.BucketLookup, ops.WindowLookup)
def look_up_key(op: ops.Lookup, builder: RowBuilder, *keys: str) -> str:
    find_index, output_columns = _load_table(op, builder)
    return _generate_lookup(
        op, find_index, keys, f"{builder.add_constant(output_columns[0])}[index]"
    )


@EXPRESSIONS.register(ops.FoldLookup)
def look_up_key_by_fold(op: ops.FoldLookup, builder: RowBuilder, *inputs: str) -> str:
    (*key_variables, fold_variable), (find_index, output_columns) = inputs, _load_table(op, builder)
    outputs_variable = builder.add_constant(output_columns)
    return _generate_lookup(
        op,
        find_index,
        key_variables,
        f"{outputs_variable}[{fold_variable}[1]][index]"
        f" or {outputs_variable}[{fold_variable}[0]][index]",
    )


def _load_table(op: ops.Lookup, builder: RowBuilder) -> tuple[str, list[Sequence[int]]]:
    """Return the name of a key-to-index function for `op.table`, and the output columns."""
    if builder.key_index and len(op.table) > MAX_DICTIONARY_KEYS:
        find_index = builder.add_constant(builder.key_index.create_lookup_function(op))
        return find_index, [column.data for column in op.table.output_columns]
    key_columns = builder.add_constant(op.table.keys.T.tolist())
    return builder.add_call(scalars.create_key_finder, key_columns), op.table.outputs.T.tolist()


def _generate_lookup(op: ops.Lookup, find_index: str, keys: Sequence[str], output: str) -> str:
    """Return the Python expression that looks up `keys` with the function named `find_index`.

    `output` is an expression of the variable `index`, which is the key's row index in `op.table`.
    """
    is_list = op.kind is ops.Kind.CODE_LIST
    key_expression = ", ".join(["element", *keys[1:]] if is_list else keys)
    expression = f"UNSEEN if (index := {find_index}(({key_expression},))) is None else {output}"
    return f"[{expression} for element in {keys[0]}]" if is_list else expression


@EXPRESSIONS.register(ops.Pool)
def pool_codes(op: ops.Pool, builder: RowBuilder, codes: str) -> str:
    return f"pool_codes({codes}, {builder.add_constants(op.function, op.levels, op.edges)})"
