"""Tables of paths, as plain text and as HTML."""

import dataclasses
import html
import itertools
from collections.abc import Sequence

from varpath._core.errors.messages import printable
from varpath._core.tree.paths import prefix

Row = Sequence[str]

MAX_PROMPT_ROWS = 50
MAX_HTML_ROWS = 5000
OPEN_UP_TO = 30  # Sub-trees start folded in a longer table.

# No colour of its own: text inherits the theme's, and lines are a grey that shows on any.
_STYLE = """<style>
.varpath{font:13px/1.6 ui-monospace,Menlo,Consolas,monospace;overflow-x:auto;white-space:pre}
.varpath>div{width:max-content}
.varpath summary{cursor:pointer}
.varpath .row:hover,.varpath summary:hover{background:#8882}
.varpath .head,.varpath .foot{font-weight:bold}
.varpath .head{border-bottom:1px solid #888}
.varpath .foot{border-top:1px solid #888}
.varpath .count{opacity:.7}
</style>"""


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows whose first cell is a path. The last `numeric` columns align to the right."""

    header: Row
    rows: Sequence[Row]
    footer: Sequence[Row] = ()
    numeric: int = 0

    def text(self) -> str:
        """Return the whole table."""
        return "\n".join(self._align([self.header, *self.rows, *self.footer]))

    def short_text(self) -> str:
        """Return the table for a prompt: its first rows, and a count of the others."""
        shown = self.rows[:MAX_PROMPT_ROWS]
        lines = self._align([self.header, *shown, *self.footer])
        if len(shown) < len(self.rows):
            lines.insert(len(shown) + 1, self._more(len(shown)))
        return "\n".join(lines)

    def html(self) -> str:
        """Return the table for a notebook, with a fold for each sub-tree."""
        shown = self.rows[:MAX_HTML_ROWS]
        indented = [["  " * max(row[0].count("/") - 1, 0) + row[0], *row[1:]] for row in shown]
        head, *lines = self._align([self.header, *indented, *self.footer])
        body = self._folds([(row[0], line) for row, line in zip(shown, lines, strict=False)], 1)
        if len(shown) < len(self.rows):
            body += _line("row", self._more(len(shown)))
        foot = "".join(_line("foot", line) for line in lines[len(shown) :])
        return f'{_STYLE}<div class="varpath"><div>{_line("head", head)}{body}{foot}</div></div>'

    def _folds(self, lines: list[tuple[str, str]], depth: int) -> str:
        """Nest `(path, line)` pairs by their path's first `depth` segments."""
        pieces = []
        for subtree, group in itertools.groupby(lines, lambda pair: prefix(pair[0], depth)):
            inside = list(group)
            if len(inside) == 1 or depth > 32 or all(path == subtree for path, _ in inside):
                pieces += [_line("row", line) for _, line in inside]
                continue
            is_open = len(self.rows) <= OPEN_UP_TO or len(inside) == len(self.rows)
            title = html.escape(printable(subtree))
            tag = '<details open="open">' if is_open else "<details>"
            pieces.append(
                f"{tag}"
                f'<summary style="padding-left:{2 * (depth - 1)}ch">{title} '
                f'<span class="count">({len(inside):,} rows)</span></summary>'
                f"{self._folds(inside, depth + 1)}</details>"
            )
        return "".join(pieces)

    def _more(self, shown: int) -> str:
        return f"... and {len(self.rows) - shown:,} more rows; print() shows them all"

    def _align(self, rows: Sequence[Row]) -> list[str]:
        rows = [list(map(printable, row)) for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligns = "<" * (len(widths) - self.numeric) + ">" * self.numeric
        formats = [f"{align}{width}" for align, width in zip(aligns, widths, strict=True)]
        return ["  ".join(map(format, row, formats)).rstrip() for row in rows]


def _line(kind: str, text: str) -> str:
    return f'<div class="{kind}">{html.escape(text)}</div>'
