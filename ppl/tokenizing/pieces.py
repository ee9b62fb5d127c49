"""Tokenize a huge text in overlapping pieces, to the ids of one call, in a fraction of its memory."""

import re
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextvars import ContextVar
from dataclasses import dataclass
from threading import Event

import numpy as np
from tokenizers import Encoding, Tokenizer

PIECE_CHARACTERS = 1 << 17
# Two pieces must agree on a seam of this many characters, with as many again on each side of it.
_MARGIN = 256
_LONE_SPACE = re.compile(r"(?<=\w) (?=\w)")
# Set once nobody waits for the ids any more, as after Ctrl-C.
abandoned: ContextVar[Event | None] = ContextVar("abandoned", default=None)


@dataclass(frozen=True)
class Piece:
    """Token ids, and the character of the whole text before which each ends."""

    ids: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, encoding: Encoding, start: int = 0) -> "Piece":
        ends = np.fromiter((end for _, end in encoding.offsets), np.int64, len(encoding))
        return cls(np.array(encoding.ids, np.int32), start + np.maximum.accumulate(ends))

    def between(self, start: int, stop: int) -> "Piece":
        first, last = np.searchsorted(self.ends, [start, stop], side="right")
        return Piece(self.ids[first:last], self.ends[first:last])

    def agrees(self, other: "Piece") -> bool:
        same = np.array_equal(self.ids, other.ids) and np.array_equal(self.ends, other.ends)
        return same and len(self.ids) > 0


def pieces(tokenizer: Tokenizer, text: str, size: int = PIECE_CHARACTERS) -> Iterator[Piece]:
    def encode(start: int, stop: int) -> Piece:
        if (event := abandoned.get()) and event.is_set():
            raise CancelledError
        # Unlike encode, encode_batch lets other threads run.
        return Piece.of(tokenizer.encode_batch([text[start:stop]], add_special_tokens=False)[0], start)

    start, stop, done = 0, size, -1
    current = encode(start, stop)
    while stop < len(text):
        seam = _seam(text, max(done + _MARGIN, stop - size // 2), stop - 2 * _MARGIN)
        # Starting on a token's edge keeps a long run of one character in step.
        lead = current.between(start, seam - _MARGIN)
        next_start = int(lead.ends[-1]) if len(lead.ends) else start
        following = encode(next_start, stop + size)
        if current.between(seam, seam + _MARGIN).agrees(following.between(seam, seam + _MARGIN)):
            yield current.between(done, seam)
            current, start, stop, done = following, next_start, stop + size, seam
        else:
            stop += stop - start
            current = encode(start, stop)
    yield current.between(done, len(text))


def _seam(text: str, earliest: int, latest: int) -> int:
    """Before a lone space, where nearly every tokenizer cuts, if the text has one there."""
    space = _LONE_SPACE.search(text, max(earliest, latest - 16 * _MARGIN), latest)
    return space.start() if space else latest
