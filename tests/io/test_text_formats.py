"""Test the character sets, number formats and delimiters of text files."""

import json

import polars as pl
import pytest
from fitting import fit_crosses
from support import generate_click_log, prepare_table

from featurelab import FeaturelabError
from featurelab.cli import main
from featurelab.data.inference import is_numeric
from featurelab.io.files import Layout, read_batches

WESTERN_VALUES = [
    "München,Köln,Düsseldorf,Gießen",
    "Besançon,Orléans,Nîmes,Sète",
    "São Paulo,Brasília,Maceió,Belém",
    "København,Århus,Næstved",
]
VALUES_BY_CHARSET = [
    ("cp1250", "Łódź,Gdańsk,Poznań,Wrocław,Białystok"),
    ("cp1250", "Plzeň,České Budějovice,Přerov"),
    ("cp1251", "Пушки,Москва,Казань"),
    ("cp1253", "Αθήνα,Πάτρα"),
    ("cp1254", "İstanbul,Şanlıurfa,Muğla,Eskişehir,Diyarbakır,Kahramanmaraş,Balıkesir,Aydın"),  # noqa: RUF001
    ("gbk", "北京,上海"),
    *(("cp1252", values) for values in WESTERN_VALUES),
    *(("utf-8", values) for values in ("é", "Łódź", "北京,上海", "😀")),
]


def read_content(tmp_path, content, **layout):
    (tmp_path / "input").write_bytes(content)
    return pl.concat(map(pl.DataFrame, read_batches([tmp_path / "input"], Layout(**layout))))


@pytest.mark.parametrize(("charset", "values"), VALUES_BY_CHARSET)
def test_charset_is_detected(tmp_path, charset, values):
    expected_table = pl.DataFrame({"city": values.split(",") * 20, "y": "1"})
    assert read_content(tmp_path, expected_table.write_csv().encode(charset)).equals(expected_table)


@pytest.mark.parametrize("charset", ["windows-1250", "iso-8859-2", "utf-16-le", "cp852"])
def test_explicit_charset_overrides_detection(tmp_path, charset):
    expected_table = pl.DataFrame({"city": ["Łeba"], "y": ["1"]})
    for text in (
        expected_table.write_csv(),
        json.dumps(expected_table.row(0, named=True), ensure_ascii=False),
    ):
        assert read_content(tmp_path, text.encode(charset), charset=charset).equals(expected_table)


@pytest.mark.parametrize("charset", ["utf-8", "utf-16-le"])
def test_explicit_charset_skips_byte_order_mark(tmp_path, charset):
    content = "\ufeffa,b\n1,2\n".encode(charset)
    assert read_content(tmp_path, content, charset=charset).columns == ["a", "b"]


def test_wrong_charset_is_named_in_error(tmp_path):
    with pytest.raises(FeaturelabError, match="nor valid text in utf-8"):
        read_content(tmp_path, "a,b\né,1\n".encode("cp1252"), charset="utf-8")


@pytest.mark.parametrize("charset", ["windows-1299", "base64"])
def test_unknown_charset_fails_before_run_directory_is_created(tmp_path, capsys, charset):
    (tmp_path / "log.csv").write_text("a,b,y\n1,2,0\n")
    cli_flags = [
        "--data",
        str(tmp_path / "log.csv"),
        "--label",
        "y",
        "--out",
        str(tmp_path / "run"),
    ]
    assert main(["run", *cli_flags, "--charset", charset]) == 1
    assert f"--charset {charset!r} is not a known character set" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("separator", [".", " ", "\u00a0", "\u202f", "'"])
def test_decimal_comma_accepts_group_separator(tmp_path, separator):
    content = f"ad;price\na;12,59\nb;1{separator}234,5\nc;−2{separator}000\n".encode()
    assert read_content(tmp_path, content)["price"].to_list() == ["12.59", "1234.5", "-2000"]


@pytest.mark.parametrize("invalid_cells", [["7,5 €"], ["3.5"], ["1,234.5"], ["unknown", "#REF!"]])
def test_invalid_cells_do_not_affect_other_decimal_commas(tmp_path, invalid_cells):
    content = "ad;price\n" + "".join(
        f"a;{cell}\n" for cell in [*invalid_cells, "1,5", "2,25", "3,1"]
    )
    prices = read_content(tmp_path, content.encode())["price"].to_list()
    assert prices == [*invalid_cells, "1.5", "2.25", "3.1"]


def test_decimal_comma_is_detected_across_files_and_stored_in_spec(tmp_path):
    (log_directory := tmp_path / "log").mkdir()
    for file_index, prices in enumerate([["1.234", "1.500"], ["12,5", "1,5"]]):
        table = generate_click_log(600, seed=file_index).select(
            "site", "y", price=pl.Series(prices * 300)
        )
        table.write_csv(log_directory / f"{file_index}.csv", separator=";")
    dataset = prepare_table(log_directory, tmp_path)
    assert set(dataset.load_column("price").values) == {None, "1234", "1500", "12.5", "1.5"}
    (spec := fit_crosses(dataset, [(0, 1)], "id")).save(tmp_path / "spec")
    apply_paths = tmp_path / "spec", log_directory / "0.csv", tmp_path / "out.parquet"
    assert main(["apply", *map(str, apply_paths)]) == 0
    output_table = pl.read_parquet(apply_paths[2])
    expected_columns = spec.cross_columns(
        output_table.select("site", price=pl.Series([1234, 1500] * 300))
    )
    assert output_table.select(expected_columns.columns).equals(expected_columns)


@pytest.mark.parametrize("delimiter", ["::", " ", "~"])
@pytest.mark.parametrize(
    "layout",
    [
        {"expected_columns": ["y"]},
        {"header": False, "expected_columns": ["column_2"]},
        {"header": False, "names": "aby"},
    ],
)
def test_single_column_error_shows_first_line_and_delimiter(tmp_path, delimiter, layout):
    content = "a,b,y\n1,2,3\n".replace(",", delimiter)
    with pytest.raises(FeaturelabError) as exception_info:
        read_content(tmp_path, content.encode(), **layout)
    assert repr(content.splitlines()[0]) in str(exception_info.value)
    assert f"delimiter is probably {delimiter!r}" in str(exception_info.value)


def test_single_column_error_names_quoted_lines(tmp_path):
    with pytest.raises(FeaturelabError, match="quotes may enclose each entire line"):
        read_content(tmp_path, b'"a,b,y"\n"1,2,3"\n', expected_columns=["y"])


def test_expected_single_column_is_read(tmp_path):
    assert read_content(tmp_path, b"Site\na b\n", expected_columns=["site", "y"]).rows() == [
        ("a b",)
    ]


def test_typed_headers_keep_ids_categorical():
    value_counts = pl.DataFrame({"value": list(map(str, range(1, 200))), "count": 5})
    id_names = ["user_id:token", "zip:token", "tags:token_seq", "user_id:int", "itemId (int64)"]
    numeric_names = ["rating:float", "bid:float", "age:int", "price (EUR)", "tokens"]
    assert [
        column_name
        for column_name in id_names + numeric_names
        if is_numeric(column_name, value_counts)
    ] == numeric_names


def test_verbatim_column_matches_in_any_letter_case(tmp_path):
    rows = read_content(
        tmp_path, b"SIZE;price\n1,5;2,5\n", expected_columns=["size"], verbatim_columns=["size"]
    )
    assert rows.to_dicts() == [{"size": "1,5", "price": "2.5"}]
