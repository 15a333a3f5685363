"""Plain-text tables."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]], *, numeric: int = 0) -> str:
    """Align rows in columns, the last `numeric` of them to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = "<" * (len(widths) - numeric) + ">" * numeric
    formats = [f"{align}{width}" for align, width in zip(aligns, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)
