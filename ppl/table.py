"""The one table printer. It lies below the results, so that they can print themselves."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

# The layout of a summary: a label, and its value.
LABELLED = ("<17", "<0")


@dataclass(frozen=True)
class Table:
    """Rows of text cells, which are shown as they are. A row may leave out its last cells."""

    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()
    title: str = ""
    # How many of the first columns hold names, which are aligned left. Numbers are aligned right.
    names: int = 1
    # Each column's alignment and width, as in ">8". A wider cell shifts only its own row.
    # Without a layout, each column is as wide as its widest cell.
    layout: Sequence[str] = ()

    def format_rows(self) -> Iterator[str]:
        """The header and the rows, as lines that are never wrapped."""
        # Imported late, since rich would slow `import ppl`.
        from rich.cells import cell_len

        rows = [self.header, *self.rows] if self.header else self.rows
        if self.layout:
            gap, columns = " ", [(spec[0] == "<", int(spec[1:])) for spec in self.layout]
        else:
            widths = (max(map(cell_len, column)) for column in zip_longest(*rows, fillvalue=""))
            gap, columns = "  ", [(at < self.names, width) for at, width in enumerate(widths)]
        for row in rows:
            cells = []
            for cell, (is_left, width) in zip(row, columns, strict=False):
                padding = " " * (width - cell_len(cell))
                cells.append(cell + padding if is_left else padding + cell)
            yield gap.join(cells).rstrip()

    def __str__(self) -> str:
        lines = self.format_rows()
        return "\n".join([self.title, *lines] if self.title else lines)
