"""Tables of text, which the terminal, Markdown and a leaderboard's page all show."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from heapq import nlargest
from itertools import zip_longest

from rich.cells import cell_len

from ppl.report.characters import shortened_from_left

MOST_GROUPS = 50
_MOST_IN_GROUP_NAME = 48


@dataclass(frozen=True)
class Table:
    """Every cell is printable. The first `names` columns hold names, and the others figures."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    names: int = 1
    title: str = ""

    def aligned(self) -> Iterator[str]:
        """As lines that are never wrapped, and have no escape codes. A row may leave out its last cells."""
        rows = [self.header, *self.rows]
        widths = [max(map(cell_len, column)) for column in zip_longest(*rows, fillvalue="")]
        for row in rows:
            gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=False)]
            cells = (cell + gaps[at] if at < self.names else gaps[at] + cell for at, cell in enumerate(row))
            yield "  ".join(cells).rstrip()


def largest_groups(tokens: Mapping[str, int]) -> list[str]:
    """The groups that a table shows, in their own order."""
    shown = set(nlargest(MOST_GROUPS, tokens, key=tokens.__getitem__))
    return [name for name in tokens if name in shown]


def group_name(name: str) -> str:
    """The end of a long one is kept, since that is where paths differ."""
    return shortened_from_left(name, _MOST_IN_GROUP_NAME)
