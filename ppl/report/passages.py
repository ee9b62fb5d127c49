"""From excerpts to the text that the page shows: cells of whole characters, each with its tokens' figures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, pairwise

import numpy as np

from ppl.core.utf8 import text_between, widened
from ppl.report.characters import clusters, printable, shortened, shortened_from_left, token_name
from ppl.report.excerpts import Excerpt
from ppl.report.notation import LN2
from ppl.scoring.token_table import TokenTable

BEFORE, _AFTER = 44, 16
MOST_IN_TOKEN = 40
_MOST_IN_QUOTE = 80


@dataclass(frozen=True, slots=True)
class Token:
    """One model's figures for one token, as its tooltip gives them."""

    name: str
    position: int
    nll: float
    rank: int
    first_choice: str
    # Its tokens of context if it is at a window's start, and otherwise 0.
    short_context: int
    kl: float | None


@dataclass(frozen=True, slots=True)
class Cell:
    """Whole characters, with each model's tokens for them. There are none where the text is not scored."""

    text: str
    tokens: tuple[Sequence[Token], ...] = ()

    @property
    def is_scored(self) -> bool:
        return any(self.tokens)

    @property
    def nll(self) -> float:
        """One model's loss. With two models, what the other loses against the base."""
        losses = [sum(token.nll for token in tokens) for tokens in self.tokens]
        if len(losses) == 1:
            return losses[0]
        return 0.0 if losses[0] == losses[1] else losses[1] - losses[0]

    @property
    def bits(self) -> float:
        return self.nll / LN2

    @property
    def short_context(self) -> int:
        """The least context of its tokens that are at a window's start, or 0 if none is."""
        return min(
            (token.short_context for tokens in self.tokens for token in tokens if token.short_context),
            default=0,
        )


@dataclass(frozen=True)
class Passage:
    """A stretch of a document, as the page shows it."""

    document: int
    name: str
    cells: list[Cell]

    @property
    def quote(self) -> str:
        """The beginning of what is scored, on one line."""
        text = "".join(cell.text for cell in dropwhile(lambda cell: not cell.is_scored, self.cells))
        # A text's first token is seldom scored, and belongs to the quote all the same.
        before = self.cells[0].text if self.tokens[0].position == 1 else ""
        return shortened(" ".join((before + text).split()), _MOST_IN_QUOTE)

    @property
    def has_window_start(self) -> bool:
        return any(cell.short_context for cell in self.cells)

    @property
    def nll(self) -> float:
        return sum(cell.nll for cell in self.cells if cell.is_scored)

    @property
    def tokens(self) -> list[Token]:
        """The first model's tokens."""
        return [token for cell in self.cells if cell.is_scored for token in cell.tokens[0]]


@dataclass(frozen=True)
class Surprise:
    """A costly token, with the text around it. The model read all of `before`."""

    document: str
    before: str
    text: str
    after: str
    token: Token


def surprise(excerpt: Excerpt) -> Surprise:
    """For a spelled excerpt that has a single row."""
    text, rows = excerpt.text, excerpt.rows
    start, stop = widened(text, int(rows["start"][0]), int(rows["stop"][0]))
    read_from = int(rows["read_from"][0])
    return Surprise(
        excerpt.name,
        shortened_from_left(
            "…" * (excerpt.is_cut[0] or read_from > 0) + text_between(text, read_from, start), BEFORE
        ),
        shortened(text[start:stop].decode(), MOST_IN_TOKEN),
        shortened(text[stop:].decode() + "…" * excerpt.is_cut[1], _AFTER),
        _tokens(excerpt)[0],
    )


def passage(by_model: Sequence[Excerpt], with_margins: bool = True) -> Passage:
    """From each model's spelled excerpt of one stretch. Without margins, little of the text around the rows stays."""
    excerpt = by_model[0]
    text, all_rows = excerpt.text, [own.rows for own in by_model]
    edges = _common_edges(all_rows, len(text))
    texts = [text_between(text, start, stop) for start, stop in pairwise(edges.tolist())]
    tokens = [_tokens(own) for own in by_model]
    # Each model's first row in each stretch. A token of no bytes at the very end joins the last.
    firsts = [[*np.searchsorted(rows["start"], edges[:-1]).tolist(), len(rows)] for rows in all_rows]
    cells = [
        Cell(
            "".join(texts[run]),
            tuple(own[first[run.start] : first[run.stop]] for own, first in zip(tokens, firsts, strict=True)),
        )
        for run in clusters(texts)
    ]
    if not with_margins:
        read_from = max(int(rows["read_from"][0]) for rows in all_rows)
        cells = _with_short_margins(cells, excerpt.is_cut, len(text_between(text, 0, read_from)))
    return Passage(
        excerpt.document,
        excerpt.name,
        [replace(cell, text=printable(cell.text, keep="\n\t")) for cell in cells],
    )


def aligned(base: Excerpt, other: Excerpt) -> tuple[Excerpt, Excerpt] | None:
    """Two tokenizations of a passage, trimmed to the same bytes. None if they have no two edges in common."""
    starts, stops = (np.intersect1d(base.rows[name], other.rows[name]) for name in ("start", "stop"))
    if not len(starts) or not len(stops) or starts[0] >= stops[-1]:
        return None
    inside = [(side.rows["start"] >= starts[0]) & (side.rows["stop"] <= stops[-1]) for side in (base, other)]
    return base.take(inside[0]), other.take(inside[1])


def total_gap(base: Excerpt, other: Excerpt) -> float:
    gap = float(other.rows["nll"].sum()) - float(base.rows["nll"].sum())
    return 0.0 if math.isnan(gap) else gap


def _tokens(excerpt: Excerpt) -> list[Token]:
    rows = excerpt.rows
    kls = rows["kl"].tolist() if "kl" in rows else [None] * len(rows)
    columns = (
        rows[name].tolist()
        for name in ("start", "stop", "position", "nll", "rank", "first_choice", "short_context")
    )
    return [
        Token(_name(excerpt.text, start, stop), *figures)
        for start, stop, *figures in zip(*columns, kls, strict=True)
    ]


def _name(text: bytes, start: int, stop: int) -> str:
    whole = widened(text, start, stop)
    name = token_name(text[slice(*whole)].decode())
    return name if whole == (start, stop) or not name.startswith('"') else f"part of {name}"


def _common_edges(all_rows: Sequence[TokenTable], size: int) -> np.ndarray:
    """The bytes at which a token starts or stops, and that lie inside no token of either model."""
    edges = np.unique(
        np.concatenate([[0, size], *(rows[end] for rows in all_rows for end in ("start", "stop"))])
    )
    for rows in all_rows:
        before = np.searchsorted(rows["start"], edges) - 1
        edges = edges[(before < 0) | (rows["stop"][before] <= edges)]
    return edges


def _with_short_margins(cells: list[Cell], is_cut: tuple[bool, bool], unread: int) -> list[Cell]:
    """The first `unread` characters lie before the window, so they are no context."""
    scored = [at for at, cell in enumerate(cells) if cell.is_scored]
    before, after = (
        "".join(cell.text for cell in part) for part in (cells[: scored[0]], cells[scored[-1] + 1 :])
    )
    before = "…" * (is_cut[0] or unread > 0 or len(before) > BEFORE) + before[unread:][-BEFORE:]
    after = after[:_AFTER] + "…" * (is_cut[1] or len(after) > _AFTER)
    return [Cell(before), *cells[scored[0] : scored[-1] + 1], Cell(after)]
