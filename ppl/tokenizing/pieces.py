"""Put a text's ids together from overlapping pieces. They are those of one call on the whole text.

So a long text is tokenized on every core and in little memory, and a header that many texts share only once.
"""

import os
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import pairwise
from threading import Event

import numpy as np

from ppl.core.utf8 import character_start, shared_bytes

# Tokenizers slow down on longer texts, which outgrow the CPU's cache.
PIECE_BYTES = 1 << 13
_PIECES_PER_CORE = 8
# Nearly every tokenizer cuts at a lone space, so a seam there needs only a narrow margin. Others need a wide one.
_NARROW_MARGIN, _WIDE_MARGIN = 32, 512
_LAST_LONE_SPACE = re.compile(rb".*\S(\s)\S", re.DOTALL)
_LEAST_HEADER_BYTES = 256
# Set once nobody waits for the ids any more, as after Ctrl-C.
abandoned: ContextVar[Event | None] = ContextVar("abandoned", default=None)


@dataclass(slots=True)
class Encoded:
    """Token ids, and the byte before which each ends. The last ends with the text."""

    ids: np.ndarray
    ends: np.ndarray

    def moved(self, by: int) -> "Encoded":
        return Encoded(self.ids, self.ends + np.int64(by))

    def between(self, start: int, stop: int) -> "Encoded":
        """The tokens that end after byte `start`, and by byte `stop`."""
        first, last = self.ends.searchsorted((start, stop), side="right")
        return Encoded(self.ids[first:last], self.ends[first:last])


Encode = Callable[[Sequence[bytes]], list[Encoded]]


@dataclass(frozen=True)
class Reach:
    """How far back the text after a place can change a tokenizer's tokens."""

    # The bytes of its longest added token.
    added: int
    # Whether it can do so through a whole word, however long. Two pieces might then agree, and both be wrong.
    spans_words: bool

    @property
    def margin(self) -> int:
        return max(self.added, _NARROW_MARGIN)


@dataclass(frozen=True, slots=True)
class _Seam:
    """Where one piece hands over to the next. The later one starts at `start`, and both read a margin past `stop`."""

    start: int
    at: int
    stop: int

    @classmethod
    def before(cls, text: bytes, end: int, reach: Reach) -> "_Seam":
        """The last seam before byte `end`. One that has no room between `at` and `stop` never holds."""
        margin = reach.margin
        space = _LAST_LONE_SPACE.match(text, max(end - 2 * margin - _WIDE_MARGIN, 0), end - 2 * margin)
        margin = margin if space else max(margin, _WIDE_MARGIN)
        at = space.start(1) if space else end - 2 * margin
        stop = at if reach.spans_words and not space else at + margin
        return cls(character_start(text, max(at - margin, 0)), at, stop)

    def holds(self, earlier: Encoded, later: Encoded) -> bool:
        """Whether both pieces agree at the seam. If so, neither needed the text that only the other has."""
        first, second = earlier.between(self.at, self.stop), later.between(self.at, self.stop)
        return len(first.ids) > 0 and (first.ids.tolist(), first.ends.tolist()) == (
            second.ids.tolist(),
            second.ends.tolist(),
        )


def encode_overlapping(encode: Encode, text: bytes, reach: Reach) -> Iterator[Encoded]:
    """The tokens of a long text, one stretch after another."""
    size = max(PIECE_BYTES, 8 * reach.margin)
    stops = [*(character_start(text, at) for at in range(size, len(text), size)), len(text)]
    seams = [_Seam.before(text, stop, reach) for stop in stops[:-1]]

    def encoded(spans: Sequence[tuple[int, int]]) -> list[Encoded]:
        if (event := abandoned.get()) and event.is_set():
            raise CancelledError
        pieces = encode([text[start:stop] for start, stop in spans])
        return [piece.moved(start) for piece, (start, _) in zip(pieces, spans, strict=True)]

    spans = list(zip([0, *(seam.start for seam in seams)], stops, strict=True))
    count = _PIECES_PER_CORE * (os.cpu_count() or 1)
    pieces = (piece for at in range(0, len(spans), count) for piece in encoded(spans[at : at + count]))
    current, start, stop, done = next(pieces), 0, stops[0], -1
    for seam, following, (earlier_stop, later_stop) in zip(seams, pieces, pairwise(stops), strict=True):
        if later_stop <= stop:
            continue
        later_start = seam.start
        if not seam.holds(current, following) and len(lead := current.between(done, seam.start).ends):
            # Starting on a token's edge keeps a long run of one character in step.
            later_start = character_start(text, int(lead[-1]))
            (following,) = encoded([(later_start, later_stop)])
        if seam.holds(current, following):
            yield current.between(done, seam.at)
            current, start, stop, done = following, later_start, later_stop, seam.at
        else:
            stop = stops[min(bisect_left(stops, 2 * earlier_stop - start), len(stops) - 1)]
            (current,) = encoded([(start, stop)])
    yield current.between(done, len(text))


def encode_sharing_headers(encode: Encode, texts: Sequence[bytes], reach: Reach) -> list[Encoded]:
    """Encode texts. One that begins like another takes that one's first tokens, and only its rest is encoded."""
    # In sorted order, a text has most in common with its neighbour.
    order = sorted(
        (at for at, text in enumerate(texts) if len(text) > _LEAST_HEADER_BYTES), key=texts.__getitem__
    )
    rests, links = list(texts), []
    for earlier, later in pairwise(order):
        if texts[later].startswith(texts[earlier][:_LEAST_HEADER_BYTES]):
            seam = _Seam.before(texts[later], shared_bytes(texts[earlier], texts[later]), reach)
            if seam.start and seam.at < seam.stop:
                rests[later] = texts[later][seam.start :]
                links.append((earlier, later, seam))
    encoded = encode(rests)
    for earlier, later, seam in links:
        rest = encoded[later].moved(seam.start)
        if seam.holds(encoded[earlier], rest):
            head, rest = encoded[earlier].between(-1, seam.at), rest.between(seam.at, len(texts[later]))
            encoded[later] = Encoded(
                np.concatenate([head.ids, rest.ids]), np.concatenate([head.ends, rest.ends])
            )
        else:
            (encoded[later],) = encode([texts[later]])
    return encoded
