"""The tokens and documents that make most of the gap between two models, in fixed memory."""

from collections.abc import Callable
from typing import Generic

import numpy as np

from ppl.analysis.accumulators import Accumulator
from ppl.analysis.documents import DocumentTable
from ppl.analysis.top import Item, Top
from ppl.core.utf8 import text_between, widened
from ppl.inputs.corpus import Chunk
from ppl.inputs.documents import Document
from ppl.results.comparison import DocumentGap, TokenGap
from ppl.scoring.token_table import TokenTable

_KEPT = 10
_CONTEXT_BYTES = 48
# A document's id and its place.
Name = tuple[str | None, str | None]


def gaps_between(base_nll: np.ndarray, nll: np.ndarray) -> np.ndarray:
    """What the other model loses against the base. It is 0 where both give probability 0."""
    return np.subtract(nll, base_nll, out=np.zeros(len(nll)), where=nll != base_nll)


def place_of(document: Document) -> str | None:
    """Where a document came from, such as "reviews.csv, line 3". A Python object has no place."""
    return None if document.file is None else str(document.origin.place)


def keep_first(first: Item, second: Item) -> Item:
    """Joins two items of a `Top` that are the same, such as a document that two processes have seen whole."""
    return first


class LargestGaps(Accumulator, Generic[Item]):
    """The largest gaps of both signs, since which model loses is known only at the end."""

    def __init__(self) -> None:
        self._by_sign: dict[float, Top[Item]] = {sign: Top(_KEPT, keep_first) for sign in (1, -1)}

    def offer(
        self, gaps: np.ndarray, documents: np.ndarray, places: np.ndarray, make: Callable[[int], Item]
    ) -> None:
        for sign, top in self._by_sign.items():
            top.offer(sign * gaps, documents, places, make)

    def merge(self, other: "LargestGaps[Item]") -> None:
        for sign, top in self._by_sign.items():
            top.merge(other._by_sign[sign])

    def toward(self, total_gap: float) -> tuple[Item, ...]:
        """The gaps that have the sign of the total, largest first."""
        top = self._by_sign.get(np.sign(total_gap), Top(0))
        return tuple(item for (merit, _, _), item in top.best_first().items() if merit > 0)


class DocumentGaps(LargestGaps[DocumentGap]):
    """The documents on which two models differ most."""

    def add(
        self, indices: np.ndarray, name: Callable[[int], Name], base_nll: np.ndarray, nll: np.ndarray
    ) -> None:
        gaps = gaps_between(base_nll, nll)

        def gap(row: int) -> DocumentGap:
            id, place = name(row)
            return DocumentGap(
                int(indices[row]), id, float(base_nll[row]), float(nll[row]), float(gaps[row]), place
            )

        self.offer(gaps, indices, np.zeros_like(indices), gap)

    def add_table(self, table: DocumentTable) -> None:
        documents = table.documents
        indices = np.array([document.index for document in documents], np.int64)
        self.add(indices, lambda at: (documents[at].id, place_of(documents[at])), *table.nll.T)


class TokenGaps(LargestGaps[TokenGap]):
    """The tokens on which two models differ most."""

    def add(self, chunk: Chunk, base: TokenTable, other: TokenTable) -> None:
        gaps = gaps_between(base["nll"], other["nll"])
        offsets, contexts = base["window_offset"], base.short_contexts()

        def gap(row: int) -> TokenGap:
            index, position, token, start, size = (
                int(base[name][row]) for name in ("document", "position", "token", "offset", "bytes")
            )
            document = chunk.document(index)
            text, read_from = document.text, int(offsets[row])
            context = text_between(text, start - _CONTEXT_BYTES, start)
            shown = text_between(text, *widened(text, start, start + size)) if text else f"⟨{token}⟩"
            base_logprob, logprob = (0.0 - float(side["nll"][row]) for side in (base, other))
            unread = len(text_between(text, start - _CONTEXT_BYTES, read_from))
            reading = place_of(document), unread, int(contexts[row])
            return TokenGap(
                index, position, context, shown, base_logprob, logprob, float(gaps[row]), *reading
            )

        self.offer(gaps, base["document"], base["position"], gap)
