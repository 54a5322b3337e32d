"""Each way in which a feed breaks fails a check, and sound tables pass them all."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jmmd._tables import checks
from jmmd._tables.arrivals import new_rows
from jmmd._tables.frames import as_columns
from jmmd._tables.rates import Allowances, Failure, Rate, risen

RULES = Allowances(("a", "b"), 0.01)
SOME = np.arange(300) % 16 == 0  # 6% of the rows


def orders(seed, size=300):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": 10_000 * seed + np.arange(size),
            "code": [f"C{seed}-{i}" for i in range(size)],
            "day": (np.datetime64("2024-01-01") + 40 * seed + rng.integers(30, size=size)).astype(
                str
            ),
            "created_at": 1_700_000_000 + 10**7 * seed + rng.integers(10**6, size=size),
            "amount": rng.lognormal(5, 1, size).round(2),
            "plan": rng.choice(["a", "b", None], size),
        }
    )


def failed(a, b, rules=RULES):
    tables = (as_columns({name: frame[name].tolist() for name in frame}) for frame in (a, b))
    return [failure[:2] for failure in checks.failures(*tables, {*a, *b}, rules)]


@pytest.mark.parametrize("rows", [SOME, SOME | True], ids=["some", "all"])
@pytest.mark.parametrize(
    ("column", "cell", "check"),
    [
        ("id", None, "blanks"),
        ("id", 0, "repeated values"),
        ("id", "n.n", "unreadable values"),
        ("code", "", "blanks"),
        ("code", "unknown", "unreadable values"),
        ("code", "C0-0", "repeated values"),
        ("day", "1970-01-01", "far dates"),
        ("day", "01/02/1900", "far dates"),
        ("day", "9999-12-31", "far dates"),
        ("day", "0000-00-00", "unreadable values"),
        ("created_at", 0, "unreadable values"),
        ("amount", "749.25 DR", "unreadable values"),
        ("amount", np.nan, "blanks"),
    ],
)
def test_cells_that_break(column, cell, check, rows):
    broken = orders(1).astype(object)
    broken.loc[rows, column] = cell
    failures = failed(orders(0), broken)
    assert (check, column) in failures and {name for _, name in failures} == {column}


@pytest.mark.parametrize(
    "change",
    [
        lambda f: f.assign(id=f.id.where(f.index > 0)),
        lambda f: f.assign(day=pd.to_datetime(f.day).dt.strftime("%d/%m/%Y")),
        lambda f: f.assign(day=pd.to_datetime(f.day) + pd.Timedelta(days=7000)),
        lambda f: f.assign(amount="$" + f.amount.astype(str)),
        lambda f: f.assign(amount=100.0, created_at=1_800_000_000),
        lambda f: f.rename(columns=str.upper).iloc[:, ::-1],
    ],
    ids=["one blank", "spelling", "dates move on", "a sign", "few values", "order and case"],
)
def test_what_is_no_fault(change):
    assert failed(orders(0, 3000), change(orders(1, 100))) == []


@pytest.mark.parametrize("size", [100, 1000])
@pytest.mark.parametrize("share", [0.2, 1])
def test_a_double_load(size, share):
    once = orders(1, size)
    twice = pd.concat([once, once[: int(share * size)]]).sample(frac=1, random_state=0)
    assert failed(orders(0), twice) == [("copies", None)]
    renumbered = twice.assign(id=np.arange(len(twice)) + 5000)
    assert failed(orders(0), renumbered) == [("relabelled copies", None)]


def test_rows_that_are_equal_by_nature_are_judged_against_the_reference():
    rng = np.random.default_rng(0)
    pool = pd.DataFrame(rng.normal(size=(800, 3)), columns=list("uvw"))
    sizes = [(300, 300), (100, 3000), (3000, 100)] * 5
    draws = [[pool.sample(n, replace=True, random_state=rng) for n in pair] for pair in sizes]
    assert not any(failed(a, b) for a, b in draws)
    assert failed(draws[0][0], pd.concat([draws[0][1]] * 2)) == [("copies", None)]


def test_a_tolerance_and_units_spare_a_rate():
    broken = orders(1).assign(id=lambda f: f.id.where(f.index >= 30))
    assert failed(orders(0), broken, RULES._replace(tolerance=0.02))
    assert not failed(orders(0), broken, RULES._replace(tolerance=0.1))
    assert not failed(orders(0), broken, RULES._replace(units=[np.arange(300) // 30] * 2))


@pytest.mark.parametrize(
    ("rows", "was_sound", "new"),
    [
        (np.r_[0:130], False, np.r_[100:130]),
        (np.r_[40:130], False, np.r_[100:130]),
        (np.r_[130:50:-1, 0:51], True, np.r_[100:131]),
        (np.r_[130:50:-1, 0:51], False, np.r_[0:131]),
        (np.r_[0:70, 200:230], True, np.r_[0:70, 200:230]),
    ],
    ids=["grown", "moved on", "grown and sorted", "filled in after an alarm", "mended"],
)
def test_the_new_rows_of_a_file_that_changed(rows, was_sound, new):
    places = new_rows("log", rows, {"log": np.arange(100)}, was_sound)
    assert sorted(rows[places]) == new.tolist()


def test_rates_are_judged_by_fishers_exact_test():
    rng = np.random.default_rng(0)
    for _ in range(100):
        before, after = (rng.random(rng.integers(20, 300)) < rng.random() / 2 for _ in "ab")
        table = [[hits.sum(), np.sum(~hits)] for hits in (after, before)]
        exact, rate = (
            stats.fisher_exact(table, "greater").pvalue,
            Rate(Failure("", "", ""), before, after, swing=0),
        )
        verdicts = [bool(risen([rate], RULES._replace(level=exact * f))) for f in (0.999, 1.001)]
        assert verdicts == [False, after.sum() > 1]
