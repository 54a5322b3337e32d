"""No change is hidden by the encoding, and none is invented by a type or a spelling."""

import datetime
from decimal import Decimal

import jax
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from jmmd import encode_tables, two_sample_test
from jmmd._tables.encode import encode_later, encode_quietly
from jmmd._tables.watched import lasting_features, watched_features

PRICES = [0.1, 0.2, 0.7, 19.99]
THIRDS = [0.01 / 3, 2 / 3, 400 / 3, 2e7 / 3]
COMMON = [f"common {i}" for i in range(19)] * 50
IDS = [f"N{i}A" for i in range(400)]
DAYS = [str(datetime.date(2020, 1, 1) + datetime.timedelta(i)) for i in range(400)]


def table(cells, name="c"):
    return {name: cells, "z": np.linspace(0.1, 0.9, len(cells))}


def encoded(a, b, columns=None, name="c"):
    return encode_quietly(table(a, name), table(b, name), columns, None)


def rare(start):
    return COMMON + [f"rare {i}" for i in range(start, start + 30)] * 35


@pytest.mark.parametrize(
    ("a", "b", "share"),
    [
        (["1", "2", "3", "4+", "4+"] * 40, ["1", "2", "3", "studio", "studio"] * 40, 0.4),
        ([*range(9), "<LOD"] * 20, [*range(9), ">ULOQ"] * 20, 0.1),
        (rare(0), rare(30), 0.525),
        ([0] * 120 + [np.inf] * 80, [0] * 120 + [-np.inf] * 80, 0.4),
        ([1e-30, 1e-20, 0.5, 1] * 10, [1e-30, 1e-25, 0.5, 1] * 10, 0.25),
        ([0, 1e15, 1e15 + 1, 5] * 10, [0, 1e15, 1e15 + 2, 5] * 10, 0.25),
        ([1, 1 + 1e-12] * 20, [1, 1 + 2e-12] * 20, 0.5),
        ([2**60, 2**60 + 1] * 20, [2**60, 2**60 + 2] * 20, 0.5),
        ([["a", "b"], ["c"]] * 20, [["a", "d"], ["c"]] * 20, 0.5),
        ([{"u": 1, "v": "x"}, {"u": 2}] * 20, [{"u": 1, "v": "y"}, {"u": 2}] * 20, 0.5),
    ],
)
def test_rows_that_moved_to_new_values_have_new_features(a, b, share):
    def new(rows, known):
        seen = set(map(bytes, known[:, :-1] + 0.0))
        return np.mean([bytes(row) not in seen for row in rows[:, :-1] + 0.0])

    both, first = encoded(a, b), encoded(a, a)
    assert new(both.y, both.x) == new(encode_later(first, table(b))[0], first.x) == share


def test_a_test_sees_rare_levels_move():
    tables = encode_tables({"c": rare(0)}, {"c": rare(30)})
    rows = tables.x[::5], tables.y[::5]
    assert two_sample_test(jax.random.key(0), *rows, num_permutations=99).pvalue < 0.02


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([Decimal(str(v)) for v in PRICES], np.float32(PRICES)),
        (list(map(str, PRICES)), np.float32(PRICES)),
        (PRICES, np.float16(PRICES)),
        (PRICES, np.array(PRICES, ml_dtypes.bfloat16)),
        (PRICES, np.float32(PRICES).tolist()),
        (PRICES, [f"{v:.15g}" for v in np.float32(PRICES).tolist()]),
        (THIRDS, [f"{v:.15g}" for v in THIRDS]),
        (THIRDS[:3], [round(v, 10) for v in THIRDS[:3]]),
        ([0.3, 1.5], [0.1 + 0.2, 1.5]),
        (["TRUE", "FALSE", "TRUE"], ["Yes", "No", "Yes"]),
        ([True, None, False], ["Y", "", "N"]),
        (["yes", "no", "maybe"], ["true", "false", "maybe"]),
        ([-5, 2], ["-$5", "$2"]),
        ([5, 93784.5], ["0 days 00:00:05", "1 days 02:03:04.500000"]),
        ([5, 93784.5], [datetime.timedelta(seconds=5), datetime.timedelta(seconds=93784.5)]),
        ([-5, 93784.5], ["-PT5S", "P1DT2H3M4.5S"]),
        ([5, 60], [np.timedelta64(5, "s"), np.timedelta64(1, "m")]),
        ([29700, 900, 45000], ["08:15 AM", "12:15 am", "12:30PM"]),
        (["08:15", "20:15"], ["8:15 AM", "8:15 PM"]),
        (["08:15", "20:15"], [datetime.time(8, 15), datetime.time(20, 15)]),
        (["2023-01-31 09:30", "2023-02-01"], [20230131093000, 20230201000000]),
        (["2023-01-30", "2023-04-01"], ["2023-W05", "2023Q2"]),
        ([10, None, 20, 30], pa.array([10, None, 20, 30]).dictionary_encode()),
        ([["a", "b"], ["c"]], ["['a' 'b']", '["c"]']),
        ([(1.5, -2), (3,)], ["(1.5, -2)", "(3,)"]),
        ([-1.5, 2], ["(1.5)", "2"]),
        ([[1.5, 2], [3, 4]], np.array([[1.5, 2], [3, 4]])),
        ([{"u": 0.5}, {"u": 2}], [str({"u": np.float64(0.5)}), '{"U": 2}']),
        (["é", "b"], ["é".encode(), b"b"]),
    ],
)
def test_one_value_in_two_forms(a, b):
    both = encoded(a, b, ["c"])
    assert_array_equal(both.x, both.y)
    assert not both.cautions
    for one, other in ((a, b), (b, a)):
        first = encoded(one, one, ["c"])
        rows, cautions = encode_later(first, table(other))
        assert_array_equal(rows, first.x)
        assert not cautions


@pytest.mark.parametrize("counts", [[44957.5, 44958], [1675166400000, 1675209600000]])
def test_dates_beside_counts_of_days_or_milliseconds(counts):
    dates = ["2023-01-31 12:00", "2023-02-01"]
    both = encoded(dates, counts, ["c"])
    assert_array_equal(both.x, both.y)
    assert_array_equal(encoded(dates, dates, ["c"]).encode(table(counts)), both.x)
    assert "holds dates" in encode_later(encoded(counts, counts, ["c"]), table(dates))[1][0]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("c", [20230131093000 + 10**6 * i for i in (0, -3, -9, -20)]),
        ("c", ["2023-W05", "2023-W06"] * 2),
        ("OrderDate", [1.7e9, 1.72e9, 1.71e9, 1.7e9]),
    ],
)
def test_dates_are_no_measurements(name, cells):
    assert encoded(cells, cells, name=name).left_out == {name: "dates"}


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (["15%", "20%"] * 5, [0.15, 0.2] * 5, "15% is read as 15"),
        (["$15", "$20"] * 5, ["€15", "€20"] * 5, "one unit"),
        (["3 days", "5 days"] * 5, [3, 5] * 5, "in seconds"),
        (["M", "F"] * 10, ["male", "female"] * 10, "share no value"),
        (IDS[:200], IDS[200:380] + [None] * 20, "is blank in 20 of 200"),
        (IDS[:200], IDS[200:380] + ["unknown"] * 20, "cell is 'unknown'"),
        (IDS[:200], [f"N{i}-{i}A" for i in range(200)], "has an unusual form"),
        (
            *([f"{low + i % 30}/{60 + i // 50}" for i in range(200)] for low in (100, 130)),
            "is left out, but has '13'",
        ),
        (DAYS[:200], DAYS[200:380] + ["1970-01-01"] * 20, "far from the rest in 20 of 200"),
        (DAYS[:200], DAYS[200:380] + ["#VALUE!"] * 20, "is no date in 20 of 200"),
        ([f"{i} g" for i in range(99)], [f"{i} kg" for i in range(99)], "is left out, but has"),
        ([f"{i} was good" for i in IDS], [f"{i} was bad" for i in IDS], "is left out, but has"),
    ],
)
def test_cautions(a, b, words):
    assert words in " ".join(encoded(a, b).cautions)


def test_a_later_table_gets_the_same_cautions():
    first = encoded(IDS[:100], IDS[100:200])
    assert not encode_later(first, table(IDS[200:]))[1]
    with pytest.warns(UserWarning, match="'c' is blank in 20 of 200"):
        first.encode(table(IDS[200:380] + [None] * 20))


def test_halves_of_one_table_get_no_caution():
    rng, cautions = np.random.default_rng(0), []
    for size in (30, 100, 1000) * 5:
        columns = {
            "city": [f"c{i}" for i in rng.zipf(1.3, 2 * size)],
            "token": [rng.bytes(8).hex() for _ in range(2 * size)],
            "comment": [" ".join(rng.choice([*"abcdefg"], 5)) for _ in range(2 * size)],
            "day": np.where(rng.random(2 * size) < 0.2, "", rng.choice(DAYS, 2 * size)),
            "level": rng.choice(["1", "2", "3", "4", "low", "high"], 2 * size),
        }
        a, b = ({k: v[part] for k, v in columns.items()} for part in np.s_[:size, size:])
        cautions += encode_quietly(a, b, None, None).cautions
    assert cautions == []


def test_levels_that_were_common_by_luck_do_not_drift_in_later_tables():
    rng = np.random.default_rng(0)
    a, b, later = (
        {"c": rng.integers(50, size=n).astype(str) + "th street"} for n in (300, 300, 9000)
    )
    tables = encode_quietly(a, b, None, None)
    x, y, after = (watched_features(tables, lasting_features(tables), own) for own in (a, b, later))
    rows = np.r_[x, y]
    assert rows.std(axis=0).any()
    assert (abs(after.mean(axis=0) - rows.mean(axis=0)) <= 3 * rows.std(axis=0) / 600**0.5).all()


def test_vectors_are_features_of_their_column():
    rows = np.random.default_rng(0).normal(size=(30, 8))
    tables = encode_tables(pa.table({"e": rows.tolist()}), pd.DataFrame({"e": list(rows + 3)}))
    assert tables.names == tuple(f"e[{i}]" for i in range(8)) and tables.columns == ("e",) * 8
    assert_array_equal(np.r_[tables.x, tables.y], np.r_[rows, rows + 3])
    assert not tables.left_out


@pytest.mark.parametrize("ignore", [None, ["pair", "point", "wide"]])
def test_polars_types_that_numpy_lacks(ignore):
    cells = {"pair": [[1, 5], None, [4, 2]], "point": [{"u": 1}, {"u": 7}, None], "wide": [3, 9, 3]}
    cells |= {"z": [0.5, 1.5, 1.0]}
    frame = pl.DataFrame(cells, schema_overrides={"pair": pl.Array(int, 2), "wide": pl.Int128})
    tables = encode_tables(frame, cells, ignore=ignore)
    assert_array_equal(tables.x, tables.y)
    assert set(tables.columns) == cells.keys() - set(ignore or ())


@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_few_new_ids_need_no_caution(size):
    later = table([f"N{i}A" for i in range(500, 500 + size)])
    assert not encode_later(encoded(IDS[:200], IDS[200:]), later)[1]
