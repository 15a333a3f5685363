"""Print the tables and draw the chart. A regex picks rows, by "section: work"."""

import os
import platform
import re
import sys
from pathlib import Path

os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The fresh processes need the device too.

import jax

from benchmarks import fast_paths, report, scaling, table

wanted = re.compile(sys.argv[1] if sys.argv[1:] else "").search
print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores; ", end="")
print(f"Python {platform.python_version()}, JAX {jax.__version__}")

for title, rows in (
    ("Headlines", table.HEADLINES),
    ("Other work", table.OTHERS),
    ("Fast paths", fast_paths.FAST_PATHS),
):
    chosen = [row for row in rows if wanted(f"{title}: {row.work}")]
    if chosen:
        report.header(title, "Beside", "varpath", "Peer", "Speed")
    speedups = [report.compare(row, *row.measure()) for row in chosen]
    if chosen == table.HEADLINES:
        Path("output").mkdir(exist_ok=True)
        report.chart(chosen, speedups, "output/speed.png")
if platform.libc_ver()[0] == "glibc":
    scaling.main(wanted)
