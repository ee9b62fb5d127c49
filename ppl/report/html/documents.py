"""What a page keeps of whole documents: all of a small corpus, and the beginnings of those that it ranks."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import numpy as np

from ppl.analysis.accumulators import Accumulator
from ppl.analysis.documents import DocumentTable
from ppl.analysis.gaps import gaps_between, keep_first
from ppl.analysis.top import Top
from ppl.core.intervals import BYTES_PER_ID
from ppl.inputs.corpus import Chunk
from ppl.inputs.documents import Document
from ppl.report.html.excerpts import COLUMNS, LEAST_TOKENS, MARGIN_BYTES, PASSAGE_BYTES, Excerpt
from ppl.results.values import exp
from ppl.scoring.token_table import TokenTable

# A corpus of up to this size is shown whole.
WHOLE_BYTES = 1 << 16
_LISTED = 10


class _HeldTokens(Accumulator):
    """Rows of token tables, with the columns that an excerpt needs."""

    def __init__(self) -> None:
        self._held: list[TokenTable] = []

    def _hold(self, tokens: TokenTable, rows: np.ndarray | slice) -> None:
        self._held.append(TokenTable({name: tokens[name][rows] for name in COLUMNS if name in tokens}))

    def split_by_document(self) -> dict[int, TokenTable]:
        """Each document's rows, in the text's order."""
        rows = TokenTable.concatenate(self._held)
        if not len(rows):
            return {}
        order = np.lexsort((rows["position"], rows["document"]))
        indices, starts = np.unique(rows["document"][order], return_index=True)
        return dict(zip(indices.tolist(), map(rows.take, np.split(order, starts[1:])), strict=True))


class WholeText(_HeldTokens):
    """Every document that has a scored token, with all its tokens, until they turn out to be too large."""

    def __init__(self, bos: int | None) -> None:
        super().__init__()
        self._bos, self._documents, self.fits = bos, dict[int, Document](), True

    def update(self, chunk: Chunk, tokens: TokenTable) -> None:
        if self.fits:
            self._hold(tokens, slice(None))
            self._add({index: chunk.document(index) for index in np.unique(tokens["document"]).tolist()})

    def merge(self, other: "WholeText") -> None:
        self.fits &= other.fits
        self._held += other._held
        self._add(other._documents)

    def cut(self) -> dict[int, Excerpt]:
        return {
            index: Excerpt.of(self._documents[index], 0, WHOLE_BYTES, self._bos).with_tokens(rows)
            for index, rows in self.split_by_document().items()
        }

    def _add(self, documents: dict[int, Document]) -> None:
        self._documents |= documents
        self.fits &= sum(document.size for document in self._documents.values()) <= WHOLE_BYTES
        if not self.fits:
            self._documents, self._held = {}, []


class Openings(_HeldTokens):
    """The first scored tokens of each document that may still be listed.

    They stay until the end if another process finishes the document, since only that one knows whether it is listed.
    """

    def update(self, chunk: Chunk, tokens: TokenTable) -> None:
        indices, owners = np.unique(tokens["document"], return_inverse=True)
        firsts = np.array([_find_first_scored_byte(chunk.document(index)) for index in indices.tolist()])
        self._hold(tokens, tokens["offset"] < firsts[owners] + PASSAGE_BYTES)

    def drop(self, documents: Collection[int]) -> None:
        rows = TokenTable.concatenate(self._held)
        self._held = [rows.take(~np.isin(rows["document"], np.fromiter(documents, np.int64)))]

    def merge(self, other: "Openings") -> None:
        self._held += other._held


@dataclass(frozen=True)
class RankedDocument:
    """A document's beginning, its loss under the first model and under the last, and the last one's tokens."""

    opening: Excerpt
    base_nll: float
    nll: float
    tokens: int

    @property
    def index(self) -> int:
        return self.opening.document

    @property
    def name(self) -> str:
        return self.opening.name

    @property
    def perplexity(self) -> float:
        return exp(self.nll / self.tokens)

    @property
    def gap(self) -> float:
        return 0.0 if self.nll == self.base_nll else self.nll - self.base_nll


class RankedDocuments:
    """Both ends of a ranking: by one model's loss per token, or by the gap between two."""

    def __init__(self, bos: int | None) -> None:
        self._bos = bos
        # By the ranking's direction, and by the least count of tokens that it takes.
        self._tops: dict[tuple[int, int], Top[RankedDocument]] = defaultdict(
            partial(Top, _LISTED, keep_first)
        )

    @property
    def indices(self) -> set[int]:
        return {document.index for key in self._tops for document in self._list(*key)}

    def add(self, sums: DocumentTable) -> None:
        indices = np.array([each.index for each in sums.documents], np.int64)
        base_nll, nll, tokens = sums.nll[:, 0], sums.nll[:, -1], sums.tokens[:, -1]

        def make_entry(at: int) -> RankedDocument:
            document = sums.documents[at]
            first = _find_first_scored_byte(document)
            opening = Excerpt.of(
                document, first - MARGIN_BYTES, first + PASSAGE_BYTES + MARGIN_BYTES, self._bos
            )
            return RankedDocument(opening, float(base_nll[at]), float(nll[at]), int(tokens[at]))

        rankings = [(1, 1), (-1, 1)]
        if sums.nll.shape[1] > 1:
            merits = gaps_between(base_nll, nll)
        else:
            merits = nll / np.maximum(tokens, 1)
            rankings.append((1, LEAST_TOKENS))
        for sign, least in rankings:
            fitting = np.where(tokens >= least, sign * merits, np.nan)
            self._tops[sign, least].offer(fitting, indices, 0 * indices, make_entry)

    def merge(self, other: "RankedDocuments") -> None:
        for key, top in other._tops.items():
            self._tops[key].merge(top)

    def list_by_loss(self) -> tuple[list[RankedDocument], list[RankedDocument], list[RankedDocument]]:
        """The costliest, the costliest long ones that short ones crowded out, and the easiest. None is in two."""
        both_ends = {each.index: each for each in self._list(1) + self._list(-1)[::-1]}
        ranked, half = list(both_ends.values()), (len(both_ends) + 1) // 2
        long = [each for each in self._list(1, LEAST_TOKENS) if each.index not in both_ends]
        return ranked[:half], long, ranked[half:][::-1]

    def list_by_gap(self, total_gap: float) -> list[RankedDocument]:
        """Those whose gap has the sign of the total, largest first."""
        return [each for each in self._list(1 if total_gap > 0 else -1) if each.gap * total_gap > 0]

    def _list(self, sign: int, least: int = 1) -> list[RankedDocument]:
        return list(self._tops[sign, least].best_first().values())


def _find_first_scored_byte(document: Document) -> int:
    if document.mask is not None:
        return BYTES_PER_ID * int(document.mask.argmax())
    return next((start for start, stop in document.spans if stop > start), 0)
