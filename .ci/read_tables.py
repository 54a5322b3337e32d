"""Read one table from each kind of file and frame, and learn a bandwidth on it."""

import datetime
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

import jmmd
import jmmd.plot
from jmmd._tables.files import read_table

folder, seconds = Path(sys.argv[1]), [5, 93_784, 7, 300]
table = {"kind": list("abab"), "took": [datetime.timedelta(seconds=v) for v in seconds]}
pq.write_table(pa.table(table), folder / "table.parquet")
(folder / "parts").mkdir()
pq.write_table(pa.table(table), folder / "parts" / "0.parquet")
book = openpyxl.Workbook()
for row in (list(table), *zip(*table.values(), strict=True)):
    book.active.append(row)
book.save(folder / "table.xlsx")

for name in ("table.parquet", "parts", "table.xlsx"):
    found = jmmd.encode_tables(pa.table(table), read_table(folder / name))
    np.testing.assert_array_equal([found.x, found.y], [np.c_[[0, 1, 0, 1], seconds]] * 2)
assert jmmd.optimize_bandwidth(found.x, found.y + 1, num_steps=1).kernel.sigma > 0
print("Read each table at the lower bounds.")
