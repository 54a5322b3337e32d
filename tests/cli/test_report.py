import base64
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jmmd._cli import main

HOSTILE = "<script>$x^$</script>"


def month(seed, moved):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "price": rng.permutation(np.linspace(-10, 10, 400) + (102 if moved else 84)),
            "plan": rng.permutation(
                np.where(np.arange(400) < (124 if moved else 48), HOSTILE, "Free")
            ),
            "age": rng.permutation(
                np.where(np.arange(400) < 36 * moved, np.nan, rng.normal(40, 5, 400))
            ),
            "noise": rng.normal(size=400),
        }
    )


@pytest.fixture(autouse=True)
def _files(_own_folder):
    month(0, False).to_csv("a.csv", index=False)
    month(1, True).to_csv("b.csv", index=False)


def printed(capsys, command, status=0):
    assert main(command.split()) == status
    found = capsys.readouterr()
    return found.err if status == 2 else found.out


def test_columns_are_ranked_and_told_in_their_own_terms(capsys):
    lines = printed(capsys, "test a.csv b.csv --report r.html --plot p.svg").splitlines()
    assert re.fullmatch(r"At least 8\d% of the rows changed, with 95% confidence.", lines[1])
    assert [re.split(r"\s{2,}", line)[2:] for line in lines[6:9]] == [
        ["price", "median from 84 to 102"],
        ["plan", f"'{HOSTILE}' from 12% to 31%"],
        ["age", "blanks from 0% to 9%; failed the check for blanks"],
    ]
    page = Path("r.html").read_text()
    assert "<script" not in page and "&lt;script&gt;$x^$" in page and "<td>price</td>" in page
    assert set(re.findall(r'(?:src|href)="(\w+:)', page)) == {"data:"}
    report = json.loads(printed(capsys, "test a.csv b.csv --json --report r.html"))
    assert report["changed"] == ["price", "plan", "age"] and 0.8 < report["changed_share"] <= 0.93
    (median,) = report["columns"][0]["changes"]
    assert (median["before"], median["after"]) == pytest.approx((84, 102))


def test_items_and_texts_among_numbers_are_told_by_name(capsys):
    for seed, (name, text) in enumerate([("a", "4+"), ("b", "studio")]):
        rng = np.random.default_rng(seed)
        rooms, vectors = (
            rng.choice(["1", "2", "3", text], 400),
            rng.normal([0, 3 * seed], size=(400, 2)),
        )
        pd.DataFrame({"rooms": rooms, "e": list(vectors)}).to_parquet(f"{name}.parquet")
    text = printed(capsys, "test a.parquet b.parquet --rows rows.csv")
    assert "in e[1], median from" in text and "'studio' from 0% to 2" in text
    assert len(json.loads(pd.read_csv("rows.csv").e[0])) == 2


@pytest.mark.filterwarnings("error")
def test_letters_that_no_font_has_draw_no_boxes(capsys):
    names = {"price": "価格\U00020000" * 9, "Free": "無料\U00020000"}
    for name in ("a.csv", "b.csv"):
        pd.read_csv(name).rename(columns=names).replace(names).to_csv(name, index=False)
    printed(capsys, "test a.csv b.csv --report r.html --plot p.png")
    page = Path("r.html").read_text("utf-8")
    pictures = b"".join(map(base64.b64decode, re.findall(r'base64,([^"]+)', page))).decode()
    assert f"<h3>{names['price']}</h3>" in page and names["Free"] in pictures


def test_a_tolerance_decides_the_verdict(capsys):
    month(1, True).assign(price=month(1, False).price).to_csv("b.csv", index=False)
    command = "test a.csv b.csv --fail-on-drift --tolerance"
    assert printed(capsys, f"{command} 5%", 1).startswith("The samples differ beyond")
    assert printed(capsys, f"{command} 0.3").startswith(
        "No difference shown beyond the tolerance of 30%"
    )
    with pytest.raises(SystemExit):
        main(f"{command} 5".split())


def test_the_changed_rows_keep_their_numbers_and_their_text(capsys):
    both = pd.concat([month(0, False), month(1, False)], ignore_index=True)
    both["side"], both["comment"] = np.arange(800) % 2, "=1+1 is not run"
    both.loc[1::20, "noise"] += 30
    both.to_csv("both.csv", index=False)
    text = printed(capsys, "test both.csv --split side --rows rows.csv")
    rows = pd.read_csv("rows.csv")
    assert sorted(rows["row"]) == list(range(2, 801, 20)) and set(rows["sample"]) == {"side=1"}
    np.testing.assert_allclose(rows.noise, both.noise[rows["row"] - 1])
    assert set(rows.comment) == {"'=1+1 is not run"} and re.search(
        r"values above \S+ from 0% to 10%", text
    )


def test_amounts_times_100_are_told_in_the_files_own_figures(capsys):
    month(0, False).assign(price=lambda f: f.price.round(2) + 0.25).to_csv("a.csv", index=False)
    month(1, False).assign(price=lambda f: (100 * f.price).round()).to_csv("b.csv", index=False)
    report = json.loads(printed(capsys, "test a.csv b.csv --json"))
    (median,) = report["columns"][0]["changes"]
    assert (median["before"], median["after"]) == pytest.approx((84.25, 8400))
    assert not report["cautions"] and not report["notes"] and not report["failures"]


@pytest.mark.parametrize(
    "target",
    [
        "--rows b.csv",
        "--rows link.csv",
        "--rows other.csv",
        "--report mine.html",
        "--plot folder.png",
        "--plot link.png",
    ],
)
def test_no_file_of_the_user_is_replaced(capsys, target):
    Path("link.csv").symlink_to("a.csv")
    Path("link.png").symlink_to("b.csv")
    Path("folder.png").mkdir()
    for name in ("other.csv", "mine.html"):
        Path(name).write_text("kept")
    before = {path: path.read_bytes() for path in Path().glob("*.*") if path.is_file()}
    assert "Choose another name" in printed(capsys, f"test a.csv b.csv {target}", 2)
    assert before == {path: path.read_bytes() for path in before}
