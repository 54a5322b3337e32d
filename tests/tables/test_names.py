"""A column's name alone never takes it out of the test."""

import numpy as np
import pandas as pd
import pytest

from jmmd._tables.encode import encode_quietly
from jmmd._tables.files import read_table


def left_out(name, a, b):
    tables = ({name: own, "z": np.linspace(0.1, 0.9, len(own))} for own in (a, b))
    return encode_quietly(*tables, None, None).left_out.get(name)


@pytest.mark.parametrize("size", [40, 300, 2000])
@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("spend_to_date", 2e4, 9e4),
        ("rows_created", 15_000, 28_000),
        ("cpu_time", 1.1e9, 1.3e9),
        *((name, 20, 120) for name in ("NO", "index", "key", "line_number")),
    ],
)
def test_measurements_that_doubled_stay(name, low, high, size):
    a, b = np.random.default_rng(size).integers(low, high, (2, size))
    assert left_out(name, a, 2 * b) is None


@pytest.mark.parametrize(
    ("name", "middle"),
    [("sales_to_date", 4e4), ("bytes_to_date", 1.5e9), ("lap_time", 4e4), ("Index", 4e4)],
)
def test_measurements_in_the_range_of_dates_or_labels_stay(name, middle):
    a, b = np.random.default_rng(0).normal(middle, middle / 30, (2, 40)).round()
    assert left_out(name, a, b) is None


@pytest.mark.parametrize("spell", [int, "S{}".format, "a shop called {}".format])
@pytest.mark.parametrize("name", ["store_id", "description"])
def test_categories_stay(name, spell):
    rng = np.random.default_rng(0)
    a, b = ([spell(v) for v in rng.integers(count, size=2000)] for count in (60, 30))
    assert left_out(name, a, b) is None


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("patient_id", np.repeat(np.arange(200), 5), "identifiers"),
        ("patient_id", np.repeat(np.random.default_rng(0).choice(10**6, 200), 5), "identifiers"),
        ("patient_id", [f"P{i // 5}" for i in range(1000)], "identifiers"),
        ("created_at", 1.7e12 + 1e7 * np.arange(1000) ** 1.1, "dates"),
    ],
)
def test_values_that_look_the_part_are_left_out(name, values, reason):
    assert left_out(name, values[:500], values[500:]) == reason
    assert left_out("amount", values[:500], values[500:]) is None


def test_a_named_index_is_a_column_as_in_its_parquet_file(tmp_path):
    frames = [
        pd.DataFrame({"v": [1.5, 2, 3, 4]}, pd.Index(list(regions), name="region"))
        for regions in ("abab", "cdcd")
    ]
    for i, frame in enumerate(frames):
        frame.to_parquet(tmp_path / f"{i}.parquet")
    files = (read_table(tmp_path / f"{i}.parquet") for i in (0, 1))
    found, stored = (encode_quietly(*pair, None, None) for pair in (frames, files))
    assert found.names == stored.names == (*(f"region={v}" for v in "abcd"), "v")
    np.testing.assert_array_equal(found.y, stored.y)


@pytest.mark.parametrize("frequency", ["M", "Q", "Y", "W", "D", "h", "min"])
def test_periods_in_parquet_are_dates(frequency, tmp_path):
    periods = pd.period_range("2023-01-01", periods=4, freq=frequency)
    pd.DataFrame({"p": [*periods, None], "v": np.arange(5) / 3}).to_parquet(tmp_path / "a.parquet")
    table = read_table(tmp_path / "a.parquet")
    assert encode_quietly(table, table, None, None).left_out == {"p": "dates"}
    assert (table["p"][:4] == periods.start_time.to_numpy()).all()
    assert np.isnat(table["p"][4])
