import datetime
import gzip
import sys

import ml_dtypes
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal, assert_equal

from jmmd._cli.inputs import read_matrix, split_table
from jmmd._tables import layout
from jmmd._tables.encode import encode_tables
from jmmd._tables.files import read_table

CLEAN = "mass,kind,n\n1.5,é,1200\nNA,b,3\n-2.25,b,4\n"
TABLE = {"mass": [1.5, np.nan, -2.25], "kind": ["é", "b", "b"], "n": [1200, 3, 4]}


@pytest.fixture
def save(tmp_path):
    def save(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def check(table, expected):
    assert list(table) == list(expected)
    assert_equal({name: values.tolist() for name, values in table.items()}, expected)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN, {}),
        (CLEAN.replace(",", "\t"), {}),
        (CLEAN.replace(",", ", "), {}),
        (CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"), {}),
        (CLEAN.replace("1200", '"1,200"'), {}),
        (CLEAN.replace("\n", ",\r\n"), {}),
        (CLEAN.replace("NA", "\n  \n,,\nNA"), {}),
        ("\ufeff" + CLEAN, {}),
        (CLEAN.replace(",b,3", ',  "b"  ,3'), {}),
        ("Penguins, by mass and kind, 2024, final\n" + CLEAN, {"skip": 1}),
        ("Penguins\n\n" + CLEAN, {}),
        ("Penguins,,\n,,\n" + CLEAN, {}),
        (CLEAN.replace(",", ":"), {"delimiter": ":"}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_text_as_people_save_it(save, content, options):
    check(read_table(save(content), **options), TABLE)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("a,1.5\nb,2\n", {}, {"1": ["a", "b"], "2": [1.5, 2]}),
        ("1,5;2,5\n3,5;4\n", {}, {"1": [1.5, 3.5], "2": [2.5, 4]}),
        ("1 2\n3 4\n", {}, {"1": [1, 3], "2": [2, 4]}),
        (",0,1\nr,0.5,1.5\n", {}, {"unnamed 1": ["r"], "0": [0.5], "1": [1.5]}),
        (",a\nr,x\ns,y\n", {}, {"unnamed 1": ["r", "s"], "a": ["x", "y"]}),
        (",a\n0,x\n1,y\n", {}, {"unnamed 1": [0, 1], "a": ["x", "y"]}),
        ('a,b\n"" ,1\n"x""" ,2\n', {}, {"a": ["", 'x"'], "b": [1, 2]}),
        ("7,9\n1,2\n", {"header": True}, {"7": [1], "9": [2]}),
        ("a\nb\n", {"header": False}, {"1": ["a", "b"]}),
        ('a\n1\n\n""\n2\n', {}, {"a": [1, np.nan, 2]}),
        ("a;b\n1,234;1\n", {"decimal": ","}, {"a": [1.234], "b": [1]}),
        ('"x""); --",b\n1,2_0\n', {}, {'x"); --': [1], "b": ["2_0"]}),
    ],
)
def test_headers_and_options(save, content, options, expected):
    check(read_table(save(content), **options), expected)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "t.csv", "no rows"),
        ("a,b\n", "t.csv", "no rows"),
        ("Title\na,b\n1,2\n\n3,4\n5,6,7\n", "t.csv", "Line 6 has more cells"),
        ("a,b,c\n1,2,3\n1,2\n4,5,6\n", "t.csv", "Line 3 has fewer cells"),
        ('a,b\n1,2\n3,"4\n', "t.csv", "unclosed quote"),
        ('a,b\n1,"x\ny\nz"\n2,u\n3,v,w\n4,u\n', "t.csv", "Line 6 has more cells"),
        ('a,b\n1,"x\ny\nz"\n2,"u\n3,"v"\n', "t.csv", "Line 5 has a stray"),
        ('{"a": 1}\n\n[2]\n', "t.jsonl", "Line 3 is not one JSON object"),
        (b"\x93NUMPY\1\0\x0a\0{'descr':(", "t.npy", "not a whole .npy"),
        ("a;b\n1,234;1\n", "t.csv", "--decimal"),
        ("2019,2020,2021\n5,3,8\n", "t.csv", "--header or --no-header"),
        ("a,b\nmm,kg\n1,2\n3,4\n", "t.csv", "Line 2 has text above"),
        ("a,b\nx,2\ny,4\nTotal,6\n", "t.csv", "totals"),
        ("1,#REF!,3\n4,5,6\n", "t.csv", "--header or --no-header"),
        ("Title,,\n1,2,3\n4,5,6\n", "t.csv", "--skip 1"),
        ("a,b\n-,-\n1,2\n3,4\n", "t.csv", "if units, delete it"),
        ("a,A\n1,2\n", "t.csv", "same name"),
        (CLEAN.encode("cp1252"), "t.csv", "--encoding"),
        (bytes(range(128)), "t.csv", "binary"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "t.csv.gz", "gzip"),
        (CLEAN, "t.parquet", "not what its suffix says"),
        ('[{"a": 1}]', "t.json", ".json are not read"),
        (b"PK\3\4", "t.XLSX", "Save it as CSV"),
        ("", "t.npy", "not a whole .npy"),
    ],
)
def test_errors_name_the_file_and_the_cause(save, content, name, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_table(save(content, name))


def test_currency_signs_reach_the_notes(save):
    a = read_table(save("v;w\n$1.234,5;1\n$2,5;2\n"))
    b = read_table(save("v;w\n3,5\xa0€;1\n4 000,5 €;2\n"))
    with pytest.warns(UserWarning, match="one unit"):
        encoded = encode_tables(a, b, columns=["v"])
    assert_array_equal(np.r_[encoded.x, encoded.y].ravel(), [1234.5, 2.5, 3.5, 4000.5])
    assert "'$', '€'" in encoded.notes[0]


def test_the_size_limit_counts_uncompressed_bytes(save, monkeypatch):
    path = save(gzip.compress(CLEAN.encode() + b"\n" * 2000), "T.CSV.GZ")
    check(read_table(path), TABLE)
    monkeypatch.setattr(layout, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="too large"):
        read_table(path)


def test_a_name_is_never_a_pattern_or_a_partition(save, tmp_path):
    (tmp_path / "k=1").mkdir()
    save("other\n1\n", "k=1/it's1.csv")
    check(read_table(save(CLEAN, "k=1/it's[1].csv")), TABLE)
    with pytest.raises(FileNotFoundError):
        read_table(tmp_path / "k=1" / "*.csv")


def test_parquet(tmp_path):
    noon = datetime.datetime(2024, 1, 31, 12)
    columns = {
        "n": [1, None],
        'a"b': ["x", None],
        "ok": [True, False],
        "day": [noon.date(), None],
        "at": [noon.replace(tzinfo=datetime.UTC), None],
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    times = {"day": [noon.date(), None], "at": [noon, None]}
    check(
        read_table(tmp_path / "t.parquet"), columns | {"n": [1, np.nan], 'a"b': ["x", None]} | times
    )


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_times_in_parquet(tmp_path, unit):
    at = pd.to_datetime(["2024-01-31 13:00"]).tz_localize("Europe/Paris").as_unit(unit)
    frame = pd.DataFrame({"took": pd.to_timedelta([5], "s").as_unit(unit), "at": at})
    frame.to_parquet(tmp_path / "t.parquet")
    table = read_table(tmp_path / "t.parquet")
    assert table["took"] == np.timedelta64(5, "s") and table["at"] == np.datetime64("2024-01-31T12")


@pytest.mark.parametrize("names", [["a", "A"], ["a", "a"]])
def test_parquet_columns_with_one_name(tmp_path, names):
    pq.write_table(pa.table([[1], [2]], names), tmp_path / "t.parquet")
    with pytest.raises(ValueError, match=r"same name.*Rename"):
        read_table(tmp_path / "t.parquet")


def test_json_lines(save):
    lines = '{"mass": 1.5, "kind": "é", "n": 1200}\n\n{"n": 3, "kind": "b"}\n'
    check(read_table(save(lines + '{"mass": -2.25, "kind": "b", "n": 4}', "t.jsonl")), TABLE)


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Penguins"], [], list(TABLE), [1.5, "é", 1200], [None, "b", 3], [-2.25, "b", 4]):
        book.active.append(row)
    other = book.create_sheet()
    book.save(path := tmp_path / "t.xlsx")
    check(read_table(path, decimal=",", delimiter=";"), TABLE)
    other.append([1])
    book.save(path)
    with pytest.warns(UserWarning, match="--sheet chooses another"):
        check(read_table(path), TABLE)


def test_long_cells_and_wide_records(save, tmp_path):
    assert len(read_table(save(f"a,b\n1,{'x' * 200_000}\n2,y\n"))["b"][0]) == 200_000
    np.save(tmp_path / "t.npy", np.ones(3, [(f"field number {i}", "f4") for i in range(600)]))
    assert_array_equal(read_matrix(tmp_path / "t.npy")[0], np.ones((3, 600)))


def test_a_code_in_most_rows_leaves_the_other_numbers_their_digits(save):
    values = [-99999999.0] * 6 + np.random.default_rng(0).normal(size=4).tolist()
    table = read_table(save("\n".join(["v", *map(repr, values)])))
    encoded = encode_tables(table, table)
    assert encoded.x.ravel().tolist() == encoded.encode(table).ravel().tolist() == values


def test_embeddings_in_one_column(tmp_path):
    pq.write_table(pa.table({"e": [[1.5, 2], [3, 4.5]]}), tmp_path / "t.parquet")
    assert_array_equal(read_matrix(tmp_path / "t.parquet")[0], [[1.5, 2], [3, 4.5]])


def test_npy_needs_no_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.setitem(sys.modules, "narwhals", None)
    array = np.random.default_rng(0).normal(size=(4, 12)).astype(np.float32)
    np.save(path := tmp_path / "t.npy", array)
    assert_array_equal(read_matrix(path)[0], array, strict=True)
    assert_array_equal(encode_tables(read_table(path), read_table(path)).x, array)
    np.save(path, [1, 2])
    check(read_table(path), {"1": [1, 2]})


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([{}]), "pickled"),
        (np.zeros((2, 2, 2)), "shape"),
        (np.ones((2, 2), ml_dtypes.bfloat16), "raw bytes.*float32"),
        (np.array([[1, 2], [3, np.nan]]), "Row 2 of column '2' is missing"),
    ],
)
def test_bad_npy(tmp_path, array, message):
    np.save(tmp_path / "t.npy", array)
    with pytest.raises(ValueError, match=message):
        read_matrix(tmp_path / "t.npy")


def test_matrix_from_text(save):
    assert_array_equal(read_matrix(save("b,a\n1,2\n3,4\n"))[0], [[1, 2], [3, 4]])
    with pytest.raises(ValueError, match="Row 3 of column 'a' holds 'x'"):
        read_matrix(save("b,a\n1,2\n3,4\n5,x\n"))


def test_split_table():
    table = {"Sex": np.array(["m", "F", "NA", "f"]), "v": np.arange(4)}
    _, groups, note = split_table(table, "sex")
    assert {label: rows.tolist() for label, rows in groups.items()} == {
        "Sex=F": [1, 3],
        "Sex=m": [0],
    }
    assert "2 rows with 'F' against 1 with 'm'. Dropped 1 row" in note
    with pytest.raises(ValueError, match="has 4 values"):
        split_table(table, "v")


def test_a_workbook_s_typed_numbers_keep_their_value_beside_decimal_commas(tmp_path):
    book = openpyxl.Workbook()
    for row in (["typed", "text"], [1.234, "1,5"], [2, "2,25"]):
        book.active.append(row)
    book.save(path := tmp_path / "t.xlsx")
    with pytest.raises(ValueError, match="--decimal"):
        read_table(path)
    check(read_table(path, decimal=","), {"typed": [1.234, 2], "text": [1.5, 2.25]})


def test_evenly_spaced_whole_numbers_above_fractions_are_names(save):
    assert list(read_table(save("400,410,420\n0.1,0.2,0.3\n"))) == ["400", "410", "420"]
    assert list(read_table(save("400,410,420\n7,8,5\n"))) == ["1", "2", "3"]
