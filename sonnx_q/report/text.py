"""Findings as plain text, in which a name from a model cannot act on the terminal."""

import io
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def printable(text: str) -> str:
    """Control characters, line breaks and changes of direction are spelled as in Python."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(
    labels: Sequence[str], figures: Sequence[str], rows: Sequence[Sequence[object]], most: int | None = None
) -> str:
    """Columns of labels, then columns of figures. Rows after the first `most` are only counted."""
    columns = [*map(Column, labels), *(Column(name, justify="right") for name in figures)]
    grid = Table(*columns, box=box.ASCII, show_edge=False, pad_edge=False)
    for row in rows[:most]:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(file=(text := io.StringIO()), width=1000, color_system=None, force_jupyter=False).print(grid)
    rest = [f"and {len(rows) - grid.row_count} more"] if len(rows) > grid.row_count else []
    return "\n".join([*map(str.rstrip, text.getvalue().splitlines()), *rest])
