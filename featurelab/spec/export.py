"""Export a spec for systems on which featurelab is not installed."""

import base64
import inspect
import json
import zlib
from collections.abc import Callable
from functools import partial
from urllib.parse import quote

import polars as pl

from featurelab.errors import FeaturelabError
from featurelab.io.locations import Location, open_file, write_atomically
from featurelab.spec import scalars
from featurelab.spec.backends.feature_store import TIMESTAMP_COLUMN, compile_tables
from featurelab.spec.backends.row.program import generate_source
from featurelab.spec.backends.sql.dialects import DIALECTS
from featurelab.spec.backends.sql.files import TITLE, create_statements, create_tables
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.frames import DIGEST_KEY
from featurelab.spec.status import describe_state

DIGEST_FILE = "spec_digest.txt"
STATUS_FILE = "status.json"
ONNX_FILE = "crosses.onnx"
Content = str | bytes | pl.DataFrame
Files = dict[Location, Content]
PYTHON_TAIL = '''

{row_function}

def _load_data() -> dict[str, Any]:
    import base64
    import json
    import zlib

    return json.loads(zlib.decompress(base64.b64decode(_DATA)))


def self_check() -> None:
    """Raise AssertionError unless each sample row produces its expected ids."""
    for sample in SAMPLES:
        row, expected_ids = sample["row"], sample["expected"]
        if (actual_ids := transform_row(row)) != expected_ids:
            raise AssertionError(
                f"id mismatch for the row {{row}}: expected {{expected_ids}}, got {{actual_ids}}"
            )


_DATA = """
{data}
"""
_spec = _load_data()
SPEC_DIGEST = "{digest}"
CUTOFF, STALE_FROM = {cutoff}, {stale_from}
COLUMNS, SAMPLES = _spec["columns"], _spec["samples"]
SIZES = _spec["sizes"]
transform_row = create_row_function(_spec["constants"])
del _spec, _DATA

if __name__ == "__main__":
    self_check()
    print(f"ok: {{len(SAMPLES)}} sample rows of spec {{SPEC_DIGEST}}")
'''


def export_spec(spec: CrossSpec, target: str, output_path: Location) -> list[Location]:
    """Write `spec` to `output_path` in the format `target`, and return the main files' paths.

    An existing file is overwritten only if it is an earlier export of the same spec.
    """
    main_files, auxiliary_files = WRITERS[target](spec, output_path)
    if target == "onnx" and output_path.name.endswith(".onnx"):
        main_files, auxiliary_files = {output_path: main_files[output_path / ONNX_FILE]}, {}
    else:
        auxiliary_files = {output_path / DIGEST_FILE: spec.digest + "\n"} | auxiliary_files
        if state_status := describe_state(spec):
            auxiliary_files[output_path / STATUS_FILE] = json.dumps(state_status, indent=1)
    for file, content in (output_files := auxiliary_files | main_files).items():
        if file.is_dir() or (
            file.is_file() and not _is_previous_export(file, content, spec.digest)
        ):
            if file.name == DIGEST_FILE:
                raise FeaturelabError(
                    f"{output_path} contains the export of a different spec; "
                    "set --out to a new directory"
                )
            raise FeaturelabError(
                f"{file} already exists and is not an export of this spec; set --out to a new path"
            )
    for file, content in output_files.items():
        with write_atomically(file) as temporary_path:
            if isinstance(content, pl.DataFrame):
                content.write_parquet(temporary_path)
            else:
                temporary_path.write_bytes(
                    content.encode() if isinstance(content, str) else content
                )
    return list(main_files)


def _create_python_files(spec: CrossSpec, directory: Location) -> tuple[Files, Files]:
    return {directory / "crosses.py": _generate_module(spec)}, {}


def _create_sql_files(
    dialect_name: str, spec: CrossSpec, directory: Location
) -> tuple[Files, Files]:
    tables = create_tables(spec, DIALECTS[dialect_name])
    table_paths = {name: directory / "tables" / f"{name}.parquet" for name in tables}
    statements = create_statements(spec, DIALECTS[dialect_name], table_paths)
    return (
        {directory / name: statement for name, statement in statements.items()},
        {table_paths[name]: table for name, table in tables.items()},
    )


def _create_onnx_files(spec: CrossSpec, directory: Location) -> tuple[Files, Files]:
    from featurelab.spec.backends.onnx.model import compile_model, run_self_check  # slow to import

    self_check_json = run_self_check(model_bytes := compile_model(spec).SerializeToString())
    return {directory / ONNX_FILE: model_bytes}, {directory / "self_check.json": self_check_json}


def _create_table_files(spec: CrossSpec, directory: Location) -> tuple[Files, Files]:
    tables, bin_definitions = compile_tables(spec)
    table_files: Files = {
        directory / f"{quote(name, safe='')}.parquet": table for name, table in tables.items()
    }
    return table_files, {directory / "bins.json": json.dumps(bin_definitions, indent=1)}


# By export target: a function that returns the main files and the auxiliary files.
WRITERS: dict[str, Callable[[CrossSpec, Location], tuple[Files, Files]]] = {
    "python": _create_python_files,
    "onnx": _create_onnx_files,
    "tables": _create_table_files,
    **{name: partial(_create_sql_files, name) for name in DIALECTS},
}


def _is_previous_export(file: Location, content: Content, digest: str) -> bool:
    """Return whether `file` is an earlier export of the spec with this `digest`.

    A table must have the rows of `content`. A text file must equal `content` or contain `digest`.
    """
    with open_file(file) as stream:
        file_bytes = stream.read()
    if isinstance(content, pl.DataFrame):
        try:
            stored_table, new_table = (
                table.drop(TIMESTAMP_COLUMN, strict=False)
                for table in (pl.read_parquet(file_bytes), content)
            )
            return stored_table.equals(new_table)
        except (pl.exceptions.PolarsError, OSError):
            return False
    if isinstance(content, bytes):
        return digest.encode() in file_bytes and DIGEST_KEY.encode() in file_bytes
    file_text = file_bytes.decode(errors="replace").replace("\r\n", "\n")
    is_module = (
        file_text.startswith(f'"""{scalars.__doc__}') and f'SPEC_DIGEST = "{digest}"' in file_text
    )
    return is_module or file_text == content or file_text.startswith(TITLE.format(digest))


def _generate_module(spec: CrossSpec) -> str:
    """Return the source code of crosses.py for `spec`.

    It consists of `scalars.py`, the generated row function and the embedded spec data.
    """
    row_function, constants = generate_source(spec)
    document = {"columns": spec.feature_columns, "sizes": spec.sizes, "samples": spec.samples}
    json_text = json.dumps(document | {"constants": constants}, separators=(",", ":"))
    compressed_json = zlib.compress(json_text.encode())
    base64_data = base64.encodebytes(compressed_json).decode().strip()
    state_status = describe_state(spec)
    time_literals = {
        name: f'datetime.datetime.fromisoformat("{state_status[name]}")' if state_status else None
        for name in ("cutoff", "stale_from")
    }
    module_suffix = PYTHON_TAIL.format(
        row_function=row_function, data=base64_data, digest=spec.digest, **time_literals
    )
    return inspect.getsource(scalars) + module_suffix
