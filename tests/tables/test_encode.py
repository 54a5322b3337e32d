import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jmmd._extras import import_extra
from jmmd._tables.encode import encode_tables
from jmmd._tables.recipes import MARKS, MAX_LEVELS


def pooled(encoded):
    return dict(zip(encoded.names, np.vstack([encoded.x, encoded.y]).T.tolist(), strict=True))


def encode_column(values, name="c", **options):
    """Encode one column, cut in two, beside a column that always stays."""
    table = {name: np.asarray(values), "z": np.linspace(0.1, 0.9, len(values))}
    half = len(values) // 2
    a, b = ({k: v[part] for k, v in table.items()} for part in (slice(half), slice(half, None)))
    return encode_tables(a, b, **options)


@pytest.mark.parametrize("make", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_every_kind_of_table_gives_the_same_features(make):
    day = datetime.date(2024, 1, 31)
    a = {"Mass": [1, None, 4], "sex": ["m", "f", None], "ok": [True, None, False], "on": [day] * 3}
    b = {" SEX": ["F ", "NA"], "mass": [2.0, 9.0], "ok": ["TRUE", "true"], "on": ["1/2/24"] * 2}
    encoded = encode_tables(make(a), make(b | {"new": [1, 2]}))
    assert pooled(encoded) == {
        "Mass": [1, 3, 4, 2, 9],
        "Mass is missing": [0, 1, 0, 0, 0],
        "ok": [1, 1, 0, 1, 1],
        "ok is missing": [0, 1, 0, 0, 0],
        "sex=f": [0, 1, 0, 1, 0],
        "sex=m": [1, 0, 0, 0, 0],
        "sex is missing": [0, 0, 1, 0, 1],
    }
    assert encoded.x.shape == (3, 7) and encoded.x.dtype == np.float64
    assert encoded.left_out == {"new": "only in the second table", "on": "dates"}
    assert encoded.by_column([3, 1, 2, 5, 7, 6, 8]) == {"Mass": 1, "ok": 2, "sex": 6}
    assert "'sex' has 2 missing cells" in " ".join(encoded.notes)


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"c": pd.Categorical(["a", None, "b"])}),
        pl.DataFrame({"c": ["a", None, "b"]}, schema={"c": pl.Categorical}),
        pa.table({"c": pa.array(["a", None, "b"]).dictionary_encode()}),
        {"c": np.ma.array(["a", "a", "b"], mask=[0, 1, 0])},
    ],
)
def test_nulls_in_categorical_types(table):
    assert_array_equal(encode_tables(table, table).x, [[1, 0, 0], [0, 0, 1], [0, 1, 0]])


def test_encoding_ignores_labels_and_the_order_of_rows_and_columns():
    rng = np.random.default_rng(0)
    table = {
        "b": rng.choice(["1", "2.5", "7", "inf", "oops", ""], 200),
        "A": "kind " + rng.integers(40, size=200).astype(str),
        "row": np.arange(200),
    }
    order = rng.permutation(200)
    one = encode_tables(*({k: v[s] for k, v in table.items()} for s in np.s_[:100, 100:]))
    other = encode_tables(
        *({k.swapcase(): table[k][s] for k in reversed(table)} for s in (order[:7], order[7:]))
    )
    assert_array_equal(np.vstack([other.x, other.y]), np.vstack([one.x, one.y])[order])
    assert one.columns.count("A") == MAX_LEVELS + len(MARKS)


@pytest.mark.parametrize("b", [[1, 2], [1.0, 2.0], ["1", " 2.0"]])
def test_values_encode_alike_in_any_type(b):
    assert pooled(encode_tables({"c": [5, 2]}, {"c": b})) == {"c": [5, 2, 1, 2]}
    mixed = pooled(encode_tables({"c": ["x", "x", "x", "x", "1"]}, {"c": b}))
    assert mixed["c=1"] == [0, 0, 0, 0, 1, 1, 0]


def test_odd_cells_stay_in_a_numeric_column():
    encoded = encode_column(["1", "2", "$6", "inf", "#DIV/0!", "n/a"])
    assert pooled(encoded)["c"] == [1, 2, 6, 6, 2, 2]
    assert encoded.names[1:4] == ("c is infinite", "c is not a number", "c is missing")
    assert "'$'" in encoded.notes[0] and "#DIV/0!" in encoded.notes[2]


def test_negatives_as_accounts_write_them():
    assert pooled(encode_column(["(1.5)", "2-", "\N{MINUS SIGN}3"]))["c"] == [-1.5, -2, -3]


@pytest.mark.parametrize(
    ("spell", "note"),
    [
        ("{} mm".format, "'mm'"),
        ("USD {:,.2f}".format, "'usd'"),
        ("R${}".format, "'r$'"),
        ("₹ {}".format, "'₹'"),
        ("{}%".format, "'%'"),
        (lambda v: f"{v // 60}:{v % 60:02}", "durations"),
        (lambda v: str(datetime.timedelta(seconds=v)), "durations"),
    ],
)
@pytest.mark.filterwarnings("ignore:'c' is marked")
def test_numbers_with_a_unit(spell, note):
    values = [7 * v**2 for v in range(30)]
    encoded = encode_tables({"c": values}, {"c": [spell(v) for v in values]})
    assert pooled(encoded) == {"c": values * 2}
    assert note in encoded.notes[0]


def test_fractions_with_a_unit():
    values = [v / 4 for v in range(30)]
    encoded = encode_tables({"c": values}, {"c": [f"{v} mm" for v in values]})
    assert pooled(encoded) == {"c": values * 2}
    assert "'mm'" in encoded.notes[0]


def test_a_closing_period_makes_no_new_level():
    assert pooled(encode_tables({"c": ["a", "b"]}, {"c": ["A.", "b."]})) == {"c=b": [0, 1, 0, 1]}


def test_text_that_hardly_repeats_is_not_passed_off_as_compared():
    names = [f"N{i % 99}A" for i in range(100)]
    assert encode_column(names, columns=["c", "z"]).left_out == {"c": "hardly any value repeats"}


def test_measurements_outnumbered_by_a_marker_stay_numbers():
    encoded = encode_column(["<LOD"] * 20 + [str(v / 7) for v in range(10)])
    assert encoded.names == ("c", "c is not a number", "z")


@pytest.mark.parametrize("values", [[1.5, 2.5], ["a", "a"]])
def test_a_column_that_went_blank_has_changed(values):
    assert pooled(encode_tables({"c": values}, {"c": [None, None]}))["c is missing"] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("c", np.arange(20), "row numbers"),
        ("c", np.r_[1:11, 1:15], "row numbers"),
        ("c", np.random.default_rng(0).permutation(2000)[:400] + 10**6, "identifiers"),
        ("customerId", np.arange(30) ** 3 + 17, "identifiers"),
        ("Sample Number", np.r_[1:30, 1:30, 1:30], "identifiers"),
        ("c", [f"N{i}A" for i in range(30)], "identifiers"),
        ("c", [f"seen by {i} people" for i in range(30)], "free text"),
        ("c", [f"{i} {'k' * (i % 2)}g" for i in range(30)], "numbers in several units ('g', 'kg')"),
        ("job", [f"head of unit {i % 20}" for i in range(30)], "too many distinct values"),
        ("c", [3, 3, 3, 3], "the same in every row"),
        ("c", ["", "NA", "", ""], "no values"),
    ],
)
def test_columns_left_out(name, values, reason):
    assert encode_column(values, name).left_out == {name: reason}


@pytest.mark.parametrize("size", [10, 100, 5000])
@pytest.mark.parametrize("spread", [3, 100, 10**4, 10**8])
def test_integer_measurements_stay(size, spread):
    values = np.random.default_rng(size).normal(0, spread, size).astype(int)
    assert encode_column(values, "amount paid").left_out == {}


def test_columns_and_ignore():
    assert pooled(encode_column(np.arange(6), columns=["C"])) == {"c": [0, 1, 2, 3, 4, 5]}
    assert encode_column([1, 5, 5, 2], ignore="Z").left_out == {"z": "ignored on request"}


@pytest.mark.parametrize(
    "dates",
    [
        np.array(["2024-01-31", "2024-02-01"], dtype="datetime64[ns]"),
        ["2024-01-31", "2024-02-01T01:00:00+01:00"],
        ["31/01/2024", "01/02/2024"],
        ["1/31/24", "2/1/24 12:00 AM"],
        ["31.01.2024", "2024/02/01"],
        ["31 Jan 2024", "February 1, 2024"],
        [20240131, 20240201],
    ],
)
def test_dates_are_left_out_or_become_days(dates):
    assert encode_column(dates).left_out == {"c": "dates"}
    assert_allclose(pooled(encode_column(dates, columns=["c"]))["c"], [19753, 19754], rtol=1e-12)


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        ({"a": [1]}, {"b": [1]}, {}, "no column in common"),
        ({"a": [1]}, {"a": []}, {}, "second table has no rows"),
        ({"a": [1], "A ": [1]}, {"a": [1]}, {}, "same name"),
        ({"a": [1], "b": [1, 2]}, {"a": [1]}, {}, "equally long"),
        ({"a": [1]}, {"a": [2]}, {"ignore": ["b"]}, "no column 'b'. Choose from 'a'"),
        ({"a": [1], "b": [1]}, {"a": [2]}, {"columns": ["b"]}, "only in the first"),
        ({"a": [1]}, {"a": [1]}, {}, "No column is left"),
        ({"a": ["1,5"]}, {"a": ["2,5"]}, {}, "decimal mark"),
        ({"a": ["1/2/2024"]}, {"a": ["3/2/2024"]}, {"columns": ["a"]}, "day or the month"),
    ],
)
def test_errors_name_the_cause(a, b, options, message):
    with pytest.raises(ValueError, match=message):
        encode_tables(a, b, **options)


def test_arrays_are_not_tables():
    with pytest.raises(TypeError, match="dict of columns"):
        encode_tables(np.eye(2), np.eye(2))


def test_a_missing_extra_gives_the_install_command():
    with pytest.raises(ImportError, match=r"pip install .*narwhals.*\.\[tables\]"):
        import_extra("not_installed", "tables")


@pytest.mark.parametrize("record", [{}, "{}", {"inner": {}}])
def test_a_column_of_empty_records_has_no_values(record):
    a, b = {"size": [1.5, 2.5], "extra": [record] * 2}, {"size": [3.5, 1.0], "extra": [record] * 2}
    tables = encode_tables(a, b)
    assert tables.names == ("size",) and tables.left_out == {"extra": "no values"}
    assert tables.encode(b).tolist() == [[3.5], [1.0]]
