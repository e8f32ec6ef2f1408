import bz2
import csv
import gzip
import io
import lzma
import random
import tracemalloc
import zipfile

import polars as pl
import pytest

from featurelab import FeaturelabError
from featurelab.io import text
from featurelab.io.files import Layout, list_data_files, read_batches

ROWS = [("007", "a b", "1"), ("1e5", None, "0"), ("NA", 'say "hi",\nthen; go', "1")] * 40
TABLE = pl.DataFrame(ROWS, ["id", "text", "y"], orient="row")
CSV_TEXT = TABLE.write_csv()


def read_table(path, **layout):
    batches = read_batches(list_data_files(path), Layout(**layout))
    return pl.concat([pl.DataFrame(batch) for batch in batches])


@pytest.mark.parametrize(
    "content",
    [
        CSV_TEXT,
        TABLE.write_csv(separator=";"),
        TABLE.write_csv(separator="\t"),
        TABLE.write_csv(quote_style="always"),
        TABLE.write_csv(line_terminator="\r\n"),
        "\ufeff" + CSV_TEXT,
        "Clicks in March\n\n" + CSV_TEXT,
        "Clicks in March,,\n,,\n" + CSV_TEXT + ",,\n\n",
        "\n\n" + CSV_TEXT.rstrip(),
        CSV_TEXT.replace("y\n", "y\r\n  \n", 1),
        TABLE.write_csv(separator="\x01"),
        TABLE.write_csv(separator="|"),
        TABLE.write_csv(line_terminator="\r"),
        TABLE.write_ndjson(),
        CSV_TEXT.replace('""', '\\"'),
        "Clicks, March 2024\n" + CSV_TEXT,
        "Exported,today,by\nlabel,y\n\n" + CSV_TEXT,
        "sep=;\n" + TABLE.write_csv(separator=";"),
        CSV_TEXT.replace("id,text,y", "ID,Text,Y"),
        TABLE.write_csv(separator="|").replace("|", ", "),
    ],
    ids=range(20),
)
def test_text_dialects_give_the_same_table(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content.encode())
    assert read_table(tmp_path / "a.csv", expected_columns=TABLE.columns).equals(TABLE)


@pytest.fixture
def small_chunks(monkeypatch):
    """Use 256-byte chunks, so that a small file spans chunks and exceeds the sniffed prefix."""
    monkeypatch.setattr(text, "FIRST_CHUNK_BYTES", 256)
    monkeypatch.setattr(text, "CHUNK_BYTES", 256)


def compress_zip(content, names=("a.csv", "__MACOSX/._a.csv")):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return buffer.getvalue()


COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress, compress_zip]


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_compression_is_detected_from_content(tmp_path, compress):
    (tmp_path / "a").write_bytes(compress(CSV_TEXT.encode()))
    assert read_table(tmp_path / "a").equals(TABLE)


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_truncated_compressed_file_raises(tmp_path, compress):
    csv_text = "a,b\n" + "".join(
        f"{row_index},{row_index * row_index}\n" for row_index in range(20_000)
    )
    (tmp_path / "truncated.csv").write_bytes(compress(csv_text.encode())[:-2000])
    with pytest.raises(FeaturelabError, match=r"cannot read .*truncated\.csv"):
        read_table(tmp_path / "truncated.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("value", ["é", "€5", "Müller’s café"])  # noqa: RUF001
def test_non_ascii_text_is_decoded_at_any_offset(tmp_path, small_chunks, encoding, value):
    for preceding_row_count in (0, 62, 3000):
        (tmp_path / "a").write_bytes(
            ("a,bcd\n" + "1,2\n" * preceding_row_count + f"3,{value}\n").encode(encoding)
        )
        assert read_table(tmp_path / "a").rows() == [("1", "2")] * preceding_row_count + [
            ("3", value)
        ]


def generate_random_rows(rng, alphabet):
    """Return 1 or 80 rows without special characters, then 60 random rows over `alphabet`.

    With 80 leading rows, the sniffed prefix does not reveal the quoting style.
    """
    column_count = rng.randint(2, 5)
    random_rows = [
        tuple(
            "w" + "".join(rng.choices(alphabet, k=rng.randint(0, 5))) for _ in range(column_count)
        )
        for _ in range(60)
    ]
    return [tuple("abcde"[:column_count])] * rng.choice([1, 80]) + random_rows


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_csv_writer_output_round_trips(tmp_path, small_chunks, delimiter):
    for seed in range(25):
        rows = generate_random_rows(rng := random.Random(seed), 'ab ,;|"\\é' + "\n" * (seed % 2))
        # The reader rejects a field that is indistinguishable from complete rows.
        rows = [row for row in rows if not any("\n" in cell and delimiter in cell for cell in row)]
        with (tmp_path / "a").open("w", encoding="utf-8", newline="") as file:
            quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
            csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(rows)
        assert read_table(tmp_path / "a").rows() == rows[1:], seed


def test_backslash_escapes_apply_only_inside_quotes(tmp_path, small_chunks):
    def quote_like_spark(cell):
        escaped_cell = cell.replace("\\", "\\\\").replace('"', '\\"')
        return f'"{escaped_cell}"' if set(cell) & set('",') else cell

    for seed in range(25):
        rows = generate_random_rows(random.Random(seed), 'aN ,"\\')
        (tmp_path / "a").write_text(
            "".join(",".join(map(quote_like_spark, row)) + "\n" for row in rows)
        )
        assert read_table(tmp_path / "a").rows() == rows[1:], seed


@pytest.mark.parametrize("delimiter", "\t|\x01")
def test_quotes_in_an_unquoted_file_are_literal(tmp_path, small_chunks, delimiter):
    cells = ['"red shoes', 'tv 55"', '"big" hat', "\\N", "a,b,c,d", '{"a":1,"b":"x"}', "hat"]
    for seed in range(15):
        rng = random.Random(seed)
        rows = [("1", "2", "3")] * rng.choice([0, 80])
        rows += [tuple(rng.choices(cells, k=3)) for _ in range(60)]
        (tmp_path / "a").write_text("\n".join(map(delimiter.join, [("a", "b", "c"), *rows])))
        assert read_table(tmp_path / "a").rows() == rows, seed


def test_decimal_commas_are_converted_with_semicolon_delimiter(tmp_path):
    (tmp_path / "a").write_text(
        "n;big;list;verbatim\n6,5;1.234;1,2,3;1,2\nNA;5;1,2;3\n-1.234,5;7;4;4\n"
    )
    assert read_table(tmp_path / "a", verbatim_columns=["verbatim"]).rows() == [
        ("6.5", "1234", "1,2,3", "1,2"),
        ("NA", "5", "1,2", "3"),
        ("-1234.5", "7", "4", "4"),
    ]


def test_ambiguous_decimal_separators_are_not_converted(tmp_path):
    (tmp_path / "ambiguous").write_text("a;b\n1,234;1.234\n")
    assert read_table(tmp_path / "ambiguous").rows() == [("1,234", "1.234")]


def test_json_lines_preserve_large_ids_and_keys_of_later_rows(tmp_path):
    (tmp_path / "a").write_text(f'{{"id": {2**64 + 1}}}\n{{"id": "0870", "new": true}}\n')
    assert read_table(tmp_path / "a").rows() == [(str(2**64 + 1), None), ("0870", "true")]


@pytest.mark.parametrize("prefix", [b"", b"a,b\n1,2\n", b"a,b\n" * 99 + b'1,"', b'{"a": "'])
def test_oversized_line_raises_with_bounded_memory(tmp_path, prefix):
    (tmp_path / "a.gz").write_bytes(gzip.compress(prefix) + gzip.compress(b"x" * 2**22) * 1024)
    tracemalloc.start()
    try:
        with pytest.raises(FeaturelabError, match=r"line \d+ of .*a\.gz is over 32 MB"):
            read_table(tmp_path / "a.gz")
        assert tracemalloc.get_traced_memory()[1] < 256 << 20
    finally:
        tracemalloc.stop()


def test_directory_is_read_in_name_order_without_marker_files(tmp_path):
    TABLE[50:].select("y", "id", "text").write_parquet(tmp_path / "part-1.parquet")
    TABLE[:50].write_parquet(tmp_path / "part-0.parquet")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / ".part-0.crc").write_text("x")
    assert read_table(tmp_path).equals(TABLE)


def test_file_name_is_not_expanded_as_a_glob(tmp_path):
    (tmp_path / "a[1]*.csv").write_text(TABLE.write_csv(separator=";"))
    (tmp_path / "a1b.csv").write_text(CSV_TEXT)
    assert read_table(tmp_path / "a[1]*.csv").equals(TABLE)


def test_first_row_is_data_without_header(tmp_path):
    (tmp_path / "a.csv").write_text("1,,\n2,b,c\n")
    assert read_table(tmp_path / "a.csv", header=False)["column_0"].to_list() == ["1", "2"]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"a,b,y\n1,2,3\n1,2\n1,2,3\n", "Row #3: Expected 3 columns, got 2"),
        (b"a,b,y\n1,2,3\n1,2,3,4\n", "Row #3: Expected 3 columns, got 4"),
        (b"a,b,y\n" + b"1,2,3\n" * 5000 + b"1,", "Row #5002"),
        (b'a,b,y\n1,2,3\n1,2,"3\n4,5,6\n7,8,9\n', "quote"),
        (b"", "is empty"),
        (b"\n\n", "is empty"),
        (b"a,b,a\n1,2,3\n", "'a' twice"),
        ("id,y\n1,2\n".encode("utf-16")[:-1], "UTF-8"),
        (b"a,b\n" + "é,1\n".encode() * 50_000 + b"\xe9,2\n", "UTF-8"),
        (b"ORC\0\0\x01\n", "not Parquet"),
        (b'a,b,y\n1,2,"red\n4,5,6\n7,8,55"\n', "quote in line 2 that merges"),
        (b'a,b,y\n1,2,3\n1,2,"cut o', "never closed, in line 3"),
        (b'{"a": 1}\n\n{"a": ', "line 3 .* JSON"),
        (b'[{"a": 1}, {"a": 2}]', "one per line"),
        (b'// clicks\n{"a": 1}\n', "line 1 .* JSON"),
        (b"a,b,y\nx,p,1\nz,q,1\nTotal,,2\n", "row of totals"),
        (b"PAR1 and then nothing", "cannot read"),
    ],
    ids=range(17),
)
def test_malformed_file_raises_with_name_and_cause(tmp_path, content, expected_message):
    (tmp_path / "bad.csv").write_bytes(content)
    with pytest.raises(FeaturelabError, match=expected_message) as exception_info:
        read_table(tmp_path / "bad.csv")
    assert "bad.csv" in str(exception_info.value)


def test_error_row_number_accumulates_across_chunks(tmp_path, small_chunks):
    (tmp_path / "a").write_text("a,b\n" + "1,2\n" * 500 + "1\n")
    with pytest.raises(FeaturelabError, match="Row #502"):
        read_table(tmp_path / "a")


@pytest.mark.parametrize(
    ("member_names", "expected_message"),
    [(["a.csv", "b.csv"], "unpack"), (["[Content_Types].xml"], "Excel")],
)
def test_zip_archive_must_contain_one_table(tmp_path, member_names, expected_message):
    (tmp_path / "a.zip").write_bytes(compress_zip(CSV_TEXT, member_names))
    with pytest.raises(FeaturelabError, match=expected_message):
        read_table(tmp_path / "a.zip")


def test_parts_may_be_empty_or_add_a_column(tmp_path):
    TABLE.drop("text").write_csv(tmp_path / "a.csv")
    TABLE.rename({"id": "ID"}).write_csv(tmp_path / "b.csv")
    (tmp_path / "0.csv").touch()
    (tmp_path / "c.gz").write_bytes(gzip.compress(b""))
    assert read_table(tmp_path).equals(pl.concat([TABLE.drop("text"), TABLE], how="diagonal"))


def test_part_of_another_table_raises(tmp_path):
    TABLE.drop("text").write_csv(tmp_path / "a.csv")
    TABLE.rename({"id": "ID"}).write_csv(tmp_path / "b.csv")
    (tmp_path / "sites.csv").write_text("id,name\n1,news\n")
    with pytest.raises(FeaturelabError, match=r"sites\.csv .* different columns"):
        read_table(tmp_path)


@pytest.mark.parametrize("delimiter", ",;\t|\x01")
@pytest.mark.parametrize("cell", ["1,2,3,4", "a|b|c|d", "Mozilla (X; Y; Z; W)", "Hi\nthere, you"])
def test_delimiter_detection_ignores_separators_inside_fields(tmp_path, delimiter, cell):
    table = pl.DataFrame({"y": ["1"] * 60, "tags": cell})
    (tmp_path / "a").write_text("Clicks, March\n" + table.write_csv(separator=delimiter))
    assert read_table(tmp_path / "a", expected_columns=["y"]).equals(table)
