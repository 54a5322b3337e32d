"""Files as people and programs save them, through `jmmd test`."""

import csv
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jmmd._cli import main
from jmmd._tables.files import read_table

VALUES = np.random.default_rng(0).normal(size=60).round(4)


def report(capsys, *arguments):
    status = main(["test", *arguments, "--json", "--permutations", "199"])
    return status, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("change", "share"),
    [(lambda v: v.round(3), 0), (lambda v: v + 1e-5, 0), (lambda v: v.round(3) + 0.2, 0.3)],
)
def test_a_last_digit_does_not_defeat_the_tolerance(change, share, capsys):
    a, b = np.random.default_rng(0).choice([0.12345, 0.45678, 0.78912, 1.23456], (2, 200))
    for name, values in (("a.csv", a), ("b.csv", change(b))):
        pd.DataFrame({"rate": values.round(5)}).to_csv(name, index=False)
    status, found = report(capsys, "a.csv", "b.csv", "--tolerance", "5%", "--fail-on-drift")
    assert found["pvalue"] <= 0.05 and ("in precision" in " ".join(found["cautions"])) != bool(
        share
    )
    assert status == found["drift"] == bool(share) and found["changed_share"] >= share


def test_rows_are_saved_as_typed_under_distinct_names(capsys):
    for name, shift in (("a.csv", 0), ("b.csv", 9)):
        lines = (f'{i % 3:05},{v + shift:.5f},1.50,"a;=1+1"\n' for i, v in enumerate(VALUES))
        Path(name).write_text("zip,Score,score_,note\n" + "".join(lines))
    report(capsys, "a.csv", "b.csv", "--rows", "rows.csv")
    header, *rows = csv.reader(Path("rows.csv").read_text().splitlines())
    assert header == ["sample", "row", "score", "zip", "Score__", "score_", "note"] and rows
    for sample, row, _, *cells in rows:
        typed = Path(sample).read_text().splitlines()[int(row)].split(",")
        assert cells == [*typed[:3], "a;'=1+1"]


def test_damaged_parquet_is_refused():
    options = {"compression": None, "use_dictionary": False, "write_page_checksum": True}
    pq.write_table(pa.table({"v": VALUES}), "a.parquet", **options)
    whole = bytearray(Path("a.parquet").read_bytes())
    whole[200] ^= 1
    Path("a.parquet").write_bytes(whole)
    with pytest.raises(ValueError, match="damaged"):
        read_table("a.parquet")


def test_an_error_after_parquet_leaves_with_its_own_status():
    """In a fresh process, where pandas has not told Arrow of its periods."""
    pd.DataFrame({"p": pd.period_range("2023", periods=60, freq="M")}).to_parquet("a.parquet")
    command = [sys.executable, "-m", "jmmd", "test", "a.parquet", "a.parquet"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 2 and "'p': dates" in done.stderr


def test_a_folder_of_parquet_parts():
    for year, table in ((2023, {"v": VALUES[:20]}), (2024, {"v": VALUES[20:], "w": VALUES[20:]})):
        Path(f"parts/year={year}").mkdir(parents=True)
        pq.write_table(pa.table(table), f"parts/year={year}/part-0.parquet")
    Path("parts/_SUCCESS").touch()
    found = read_table("parts")
    assert found["v"].tolist() == VALUES.tolist() and np.isnan(found["w"]).sum() == 20
    assert found["year"].tolist() == ["2023"] * 20 + ["2024"] * 40
    Path("parts/notes.txt").write_text("no table")
    with pytest.raises(ValueError, match="not the parts of one Parquet table"):
        read_table("parts")


def test_partitions_as_polars_writes_them_come_in_the_order_of_their_numbers():
    frame = pl.DataFrame({"day": np.arange(60) // 5, "shop": "a/b", "v": VALUES})
    frame.write_parquet("parts", partition_by=["day", "shop"])
    table = read_table("parts")
    assert {name: cells.tolist() for name, cells in table.items()} == frame.to_dict(as_series=False)


@pytest.mark.parametrize(
    ("name", "log"),
    [
        ("Delta Lake", "_delta_log/0.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
        ("Iceberg", "metadata/v1.metadata.json"),
    ],
)
def test_tables_that_keep_deleted_rows_are_refused_by_name(name, log):
    for path in (Path("lake/table", log), Path("lake/table/data/part-0.parquet")):
        path.parent.mkdir(parents=True)
        pq.write_table(pa.table({"v": VALUES}), path)
    for folder in ("lake", "lake/table", "lake/table/data"):
        with pytest.raises(ValueError, match=f"in the {name} format"):
            read_table(folder)


def test_int96_timestamps_keep_distant_dates():
    days = np.array(["9999-12-31", "0001-01-01", "2024-01-31"], "M8[us]")
    pq.write_table(pa.table({"day": days}), "a.parquet", use_deprecated_int96_timestamps=True)
    assert read_table("a.parquet")["day"].tolist() == days.tolist()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        sheet["XFD1"].font = openpyxl.styles.Font(bold=True)
    book.save("a.xlsx")


def test_workbooks_with_several_sheets_and_stray_formats(capsys):
    rows = [["v"], *([v] for v in VALUES)]
    workbook(Notes=[["from the lab"]], Data=rows)
    assert main(["test", "a.xlsx", "a.xlsx", "--columns", "w"]) == 2
    assert "Read the sheet 'Data'" in (said := capsys.readouterr().err) and "from 'v'" in said
    workbook(May=rows[:31], June=rows[:1] + rows[31:])
    with pytest.raises(ValueError, match=r"'May', 'June'. Pass --sheet"):
        read_table("a.xlsx")
    for sheet in ("june", "3"):  # the first tab is empty
        assert read_table("a.xlsx", sheet=sheet)["v"].tolist() == VALUES[30:].tolist()


def test_a_strict_workbook_is_named():
    workbook(Data=[["v"], [1]])
    usual = b"http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    strict = b"http://purl.oclc.org/ooxml/officeDocument/relationships"
    with zipfile.ZipFile("a.xlsx") as old, zipfile.ZipFile("b.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(usual, strict))
    with pytest.raises(ValueError, match="Strict Open XML"):
        read_table("b.xlsx")


def test_quotes_between_tabs():
    Path("a.tsv").write_text('item\tv\n"big" box\t1\n"a\tb"\t2\n6" nail\t3\n')
    assert read_table("a.tsv")["item"].tolist() == ['"big" box', "a\tb", '6" nail']
