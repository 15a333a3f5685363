"""The Markdown table and the chart."""

import matplotlib.pyplot as plt
import numpy as np


def line(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def header(*columns):
    print()
    line(*columns)
    print("|---" * len(columns) + "|")


def seconds(time):
    return f"{time:.3g} s" if time >= 0.9995 else f"{1000 * time:.3g} ms"


def duration(times):
    """Give the median, and half the range between the quartiles as a share of it."""
    low, median, high = np.percentile(times, [25, 50, 75])
    return f"{seconds(median)} ±{(high - low) / 2 / median:.0%}"


def compare(row, ours, theirs):
    """Print one row, and return the speed-up."""
    speedup = np.median(theirs) / np.median(ours)
    line(row.work, row.peer, duration(ours), duration(theirs), f"{speedup:.3g}×")
    return speedup


def chart(rows, speedups, file):
    figure, axes = plt.subplots(figsize=(9, 1 + 0.3 * len(rows)), layout="constrained")
    names = [f"{row.work}  |  {row.peer}".replace("`", "") for row in rows]
    axes.barh(names, np.array(speedups) - 1, left=1, color="#4c8cbf")
    axes.secondary_yaxis("right").set_yticks(range(len(rows)), [f"{x:.3g}×" for x in speedups])
    axes.axvline(1, color="gray", linewidth=0.8)
    axes.set(xscale="log", xlabel="speed beside the peer: right of 1× is faster")
    axes.set_xlim(min(*speedups, 1) / 2.5, max(*speedups, 1) * 2.5)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.tick_params(labelsize=9)
    axes.invert_yaxis()
    figure.savefig(file, dpi=100)
