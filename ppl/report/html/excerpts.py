"""Excerpts of documents with their tokens' scores, and the passages that a page makes of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import dropwhile, pairwise

import numpy as np

from ppl.analysis.gaps import place_of
from ppl.core.intervals import BYTES_PER_ID
from ppl.core.utf8 import character_start, text_between, widened
from ppl.inputs.documents import Document
from ppl.report.characters import (
    BROKEN,
    find_clusters,
    make_printable,
    name_token,
    shorten,
    shorten_from_left,
)
from ppl.report.notation import LN2, name_document
from ppl.scoring.token_table import TokenTable
from ppl.tokenizing.tokenizer import TextTokenizer

# Documents are cut into stretches of this size. A passage is the tokens that start in one of them.
PASSAGE_BYTES = 512
# The text that is kept on both sides of a passage.
MARGIN_BYTES = 128
# Fewer tokens than this can be easy or costly by chance.
LEAST_TOKENS = 24
_LONGEST_DECODED_TOKEN = 64
_MOST_DECODED_TOGETHER = 16
_SCORES = {"position": np.int64, "nll": np.float64, "rank": np.int32, "argmax": np.int32, "kl": np.float32}
# The columns of a token table of which an excerpt is made.
COLUMNS = ("document", "offset", "bytes", "context", "window_offset", *_SCORES)
# The last position that counts as a document's start. Without a BOS, it is that of the first scored token.
LAST_AT_START = 1
# The characters that are shown before and after a token or a passage.
BEFORE, _AFTER = 44, 16
MOST_IN_TOKEN = 40
_MOST_IN_QUOTE = 80


@dataclass(frozen=True)
class Excerpt:
    """A stretch of a document. Each row's `start` and `stop` are bytes of it; a token id counts as four.

    The model read the bytes from `read_from` before a row.
    """

    document: int
    name: str
    text: bytes
    ids: np.ndarray | None
    rows: TokenTable
    # Whether the document goes on before it, and after it.
    is_cut: tuple[bool, bool]
    # The offset, as a token table counts them, at which it begins.
    origin: int = 0

    @classmethod
    def of(cls, document: Document, start: int, stop: int, bos: int | None) -> "Excerpt":
        """A copy of these bytes, so that the document can be freed. It has no rows yet."""
        start, stop = (character_start(document.text, at) for at in (max(start, 0), min(stop, document.size)))
        ids, origin = None, start
        if document.ids is not None:
            ids = document.ids[start // BYTES_PER_ID : stop // BYTES_PER_ID].copy()
            # The offsets do not count a leading BOS, which served as the prefix.
            origin -= BYTES_PER_ID * int(document.ids[0] == bos)
        name = name_document(document.index, document.id, place_of(document))
        is_cut = start > 0, stop < document.size
        return cls(document.index, name, document.text[start:stop], ids, TokenTable({}), is_cut, origin)

    def with_tokens(self, tokens: TokenTable) -> "Excerpt":
        """The excerpt with a copy of these rows of a token table, in narrow types, since a page keeps thousands."""
        size = len(self.text) if self.ids is None else BYTES_PER_ID * len(self.ids)
        stops = tokens["offset"] + (tokens["bytes"] if self.ids is None else BYTES_PER_ID)
        places = {"start": tokens["offset"], "stop": stops, "read_from": tokens["window_offset"]}
        columns = {name: (at - self.origin).clip(0, size).astype(np.int32) for name, at in places.items()}
        columns["read_from"] *= tokens["window_offset"] > 0
        columns["short_context"] = tokens.short_contexts().astype(np.int8)
        columns |= {name: tokens[name].astype(dtype) for name, dtype in _SCORES.items() if name in tokens}
        return replace(self, rows=TokenTable(columns))

    def take(self, rows: np.ndarray | slice) -> "Excerpt":
        return replace(self, rows=self.rows.take(rows))

    def join(self, other: "Excerpt") -> "Excerpt":
        """The same stretch, with the rows of both."""
        rows = TokenTable.concatenate([self.rows, other.rows])
        return replace(self, rows=rows.take(np.argsort(rows["position"])))


class Speller:
    """Gives token ids their text, or their number where there is no tokenizer."""

    def __init__(self, tokenizer: TextTokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._text = cache(
            lambda id: tokenizer.token_text(id)[:_LONGEST_DECODED_TOKEN] if tokenizer else f"⟨{id}⟩"
        )

    def spell(self, excerpt: Excerpt) -> Excerpt:
        """One model's excerpt with each row's `first_choice` by name, and with text in place of token ids."""
        names = [name_token(self._text(id)) for id in excerpt.rows["argmax"].tolist()]
        text, columns = excerpt.text, excerpt.rows.columns | {"first_choice": np.array(names, object)}
        if excerpt.ids is not None:
            texts = [text.encode(errors="replace") for text in self._decode(excerpt.ids.tolist())]
            text, edges = b"".join(texts), np.cumsum([0, *map(len, texts)])
            columns |= {name: edges[columns[name] // BYTES_PER_ID] for name in ("start", "stop", "read_from")}
        return replace(excerpt, text=text, ids=None, rows=TokenTable(columns))

    def _decode(self, ids: list[int]) -> list[str]:
        """Each token's text. Where several make one character, the last of them gets it and the others get none."""
        texts = [self._text(id) for id in ids]
        first = 0
        for stop, text in enumerate(texts.copy(), 1):
            if BROKEN in text and self._tokenizer is not None:
                together = self._tokenizer.hf.decode(ids[first:stop], clean_up_tokenization_spaces=False)
                if together.endswith(BROKEN) and stop - first < _MOST_DECODED_TOGETHER:
                    continue
                texts[first:stop] = [""] * (stop - first - 1) + [together]
            first = stop
        return texts


@dataclass(frozen=True, slots=True)
class Token:
    """One model's scores for one token, as its tooltip gives them."""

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
        return min(filter(None, (token.short_context for own in self.tokens for token in own)), default=0)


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
        return shorten(" ".join((before + text).split()), _MOST_IN_QUOTE)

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


def make_surprise(excerpt: Excerpt) -> Surprise:
    """The surprise of a spelled excerpt that has a single row."""
    text, rows = excerpt.text, excerpt.rows
    start, stop = widened(text, int(rows["start"][0]), int(rows["stop"][0]))
    read_from = int(rows["read_from"][0])
    before = "…" * (excerpt.is_cut[0] or read_from > 0) + text_between(text, read_from, start)
    return Surprise(
        excerpt.name,
        shorten_from_left(before, BEFORE),
        shorten(text[start:stop].decode(), MOST_IN_TOKEN),
        shorten(text[stop:].decode() + "…" * excerpt.is_cut[1], _AFTER),
        _list_tokens(excerpt)[0],
    )


def make_passage(by_model: Sequence[Excerpt], with_margins: bool = True) -> Passage:
    """A passage from each model's spelled excerpt of one stretch. Without margins, little text stays around it."""
    excerpt = by_model[0]
    text, all_rows = excerpt.text, [own.rows for own in by_model]
    edges = _find_common_edges(all_rows, len(text))
    texts = [text_between(text, start, stop) for start, stop in pairwise(edges.tolist())]
    tokens = [_list_tokens(own) for own in by_model]
    # Each model's first row in each stretch. A token of no bytes at the very end joins the last.
    firsts = [[*np.searchsorted(rows["start"], edges[:-1]).tolist(), len(rows)] for rows in all_rows]
    cells = [
        Cell(
            "".join(texts[run]),
            tuple(own[first[run.start] : first[run.stop]] for own, first in zip(tokens, firsts, strict=True)),
        )
        for run in find_clusters(texts)
    ]
    if not with_margins:
        read_from = max(int(rows["read_from"][0]) for rows in all_rows)
        cells = _shorten_margins(cells, excerpt.is_cut, len(text_between(text, 0, read_from)))
    cells = [replace(cell, text=make_printable(cell.text, keep="\n\t")) for cell in cells]
    return Passage(excerpt.document, excerpt.name, cells)


def align_excerpts(base: Excerpt, other: Excerpt) -> tuple[Excerpt, Excerpt] | None:
    """Two tokenizations of a passage, trimmed to the same bytes. None if they have no two edges in common."""
    starts, stops = (np.intersect1d(base.rows[name], other.rows[name]) for name in ("start", "stop"))
    if not len(starts) or not len(stops) or starts[0] >= stops[-1]:
        return None
    inside = [(side.rows["start"] >= starts[0]) & (side.rows["stop"] <= stops[-1]) for side in (base, other)]
    return base.take(inside[0]), other.take(inside[1])


def sum_gap(base: Excerpt, other: Excerpt) -> float:
    gap = float(other.rows["nll"].sum()) - float(base.rows["nll"].sum())
    return 0.0 if math.isnan(gap) else gap


def _list_tokens(excerpt: Excerpt) -> list[Token]:
    rows = excerpt.rows
    kls = rows["kl"].tolist() if "kl" in rows else [None] * len(rows)
    names = "start", "stop", "position", "nll", "rank", "first_choice", "short_context"
    columns = (rows[name].tolist() for name in names)
    return [
        Token(_name_bytes(excerpt.text, start, stop), *scores)
        for start, stop, *scores in zip(*columns, kls, strict=True)
    ]


def _name_bytes(text: bytes, start: int, stop: int) -> str:
    whole = widened(text, start, stop)
    name = name_token(text[slice(*whole)].decode())
    return name if whole == (start, stop) or not name.startswith('"') else f"part of {name}"


def _find_common_edges(all_rows: Sequence[TokenTable], size: int) -> np.ndarray:
    """The bytes at which a token starts or stops, and that lie inside no token of either model."""
    edges = np.unique(
        np.concatenate([[0, size], *(rows[end] for rows in all_rows for end in ("start", "stop"))])
    )
    for rows in all_rows:
        before = np.searchsorted(rows["start"], edges) - 1
        edges = edges[(before < 0) | (rows["stop"][before] <= edges)]
    return edges


def _shorten_margins(cells: list[Cell], is_cut: tuple[bool, bool], unread: int) -> list[Cell]:
    """Cut the unscored text at both ends. The first `unread` characters lie before the window, and are no context."""
    scored = [at for at, cell in enumerate(cells) if cell.is_scored]
    before, after = (
        "".join(cell.text for cell in part) for part in (cells[: scored[0]], cells[scored[-1] + 1 :])
    )
    before = "…" * (is_cut[0] or unread > 0 or len(before) > BEFORE) + before[unread:][-BEFORE:]
    after = after[:_AFTER] + "…" * (is_cut[1] or len(after) > _AFTER)
    return [Cell(before), *cells[scored[0] : scored[-1] + 1], Cell(after)]
