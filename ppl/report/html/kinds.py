"""The loss on each kind of text. It goes by the byte, so that two tokenizers divide a text alike."""

import string
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ppl.analysis.accumulators import Accumulator
from ppl.inputs.corpus import Chunk
from ppl.scoring.token_table import TokenTable, run_starts

_KINDS = (
    "punctuation and symbols",
    "letters",
    "digits",
    "line breaks and spacing",
    "characters outside ASCII",
    "special tokens",
)
_SYMBOL, _LETTER, _DIGIT, _SPACING, _NOT_ASCII, _SPECIAL = range(len(_KINDS))
_KIND_OF_BYTE = np.full(256, _SYMBOL, np.int8)
_KIND_OF_BYTE[list(string.ascii_letters.encode())] = _LETTER
_KIND_OF_BYTE[list(string.digits.encode())] = _DIGIT
_KIND_OF_BYTE[list(string.whitespace.encode())] = _SPACING
_KIND_OF_BYTE[128:] = _NOT_ASCII


@dataclass(frozen=True)
class Part:
    """A part of the text, such as a kind or a group: its share of the scored text, and each model's loss on it."""

    name: str
    share: float
    base_nll: float
    nll: float

    @property
    def gap(self) -> float:
        return self.nll - self.base_nll


class LossByKind(Accumulator):
    """Spreads each token's loss evenly over its bytes. A space counts with what follows it, as in a token."""

    needs = frozenset({"offset", "token"})

    def __init__(self, models: int, special_ids: Collection[int]) -> None:
        self._special_ids = np.fromiter(special_ids, np.int64)
        self.bytes, self.nll = np.zeros(len(_KINDS)), np.zeros((models, len(_KINDS)))
        # Token ids have no bytes, and so no kinds.
        self.has_ids = False

    def update(self, chunk: Chunk, tokens: TokenTable) -> None:
        # A token of no bytes takes the kind of the next byte.
        offsets, sizes = tokens["offset"], np.maximum(tokens["bytes"], 1)
        firsts = run_starts(tokens["window"], tokens["document"])
        documents = [chunk.document(index) for index in tokens["document"][firsts].tolist()]
        self.has_ids |= any(document.ids is not None for document in documents)
        if self.has_ids:
            return
        # Each window's text and one byte more, since a document may be far larger than these windows.
        starts, stops = offsets[firsts], np.maximum.reduceat(offsets + sizes, firsts) + 1
        pieces = zip(documents, starts.tolist(), stops.tolist(), strict=True)
        joined = b"".join(document.text[start:stop].ljust(stop - start) for document, start, stop in pieces)
        text = np.frombuffer(joined, np.uint8)
        # Where each token starts in `text`, and then each of its bytes.
        places = offsets + np.repeat((stops - starts).cumsum() - stops, np.diff(firsts, append=len(tokens)))
        owners = np.repeat(np.arange(len(tokens)), sizes)
        at = (places + sizes - sizes.cumsum())[owners] + np.arange(len(owners))
        kinds = _KIND_OF_BYTE[text[at + (text[at] == ord(" "))]]
        kinds[np.isin(tokens["token"], self._special_ids)[owners]] = _SPECIAL
        self.bytes += np.bincount(kinds, (tokens["bytes"] > 0)[owners], len(_KINDS))
        self.nll += [np.bincount(kinds, (nll / sizes)[owners], len(_KINDS)) for nll in tokens["nll"].T]

    def merge(self, other: "LossByKind") -> None:
        self.bytes += other.bytes
        self.nll += other.nll
        self.has_ids |= other.has_ids


def list_kinds(by_run: Sequence[LossByKind]) -> list[Part]:
    """The kinds that the text has, from one run with both models or from a run for each."""
    base, other = by_run[0], by_run[-1]
    if base.has_ids:
        return []
    columns = base.bytes / max(base.bytes.sum(), 1), base.nll[0], other.nll[-1]
    rows = zip(_KINDS, np.stack(columns, 1).tolist(), strict=True)
    return [Part(name, *figures) for name, figures in rows if any(figures)]
