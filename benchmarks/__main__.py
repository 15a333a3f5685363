"""Print the table of docs/performance.md, and draw its chart. A regex picks some of the rows."""

import os
import platform
import re
import sys
from pathlib import Path

os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The fresh processes need the device too.

import jax

from benchmarks import report, scaling, table

wanted = re.compile(sys.argv[1] if sys.argv[1:] else "").search
print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores; ", end="")
print(f"Python {platform.python_version()}, JAX {jax.__version__}")

report.header("Work", "Beside", "varpath", "Peer", "Ratio", "Target")
for title, rows in (("Where users wait", table.HEADLINES), ("Other work", table.OTHERS)):
    chosen = [row for row in rows if wanted(row.work)]
    report.section(title)
    speedups = [report.compare(row, *row.measure()) for row in chosen]
    if chosen == table.HEADLINES:
        Path("output").mkdir(exist_ok=True)
        report.chart(chosen, speedups, "output/speed.png")
if platform.libc_ver()[0] == "glibc":
    scaling.main(wanted)
