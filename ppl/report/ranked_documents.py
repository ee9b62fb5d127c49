"""The documents that the page lists, each with the figures of its beginning, in bounded memory."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ppl.analysis.accumulators import Accumulator
from ppl.analysis.documents import DocumentTable
from ppl.analysis.gaps import gaps_between, place_of
from ppl.analysis.top import Top
from ppl.core.intervals import BYTES_PER_ID
from ppl.inputs.corpus import Chunk
from ppl.inputs.documents import Document
from ppl.report.excerpts import LEAST_TOKENS, MARGIN_BYTES, PASSAGE_BYTES, Excerpt
from ppl.results import exp
from ppl.scoring.token_table import TokenTable

_LISTED = 10


@dataclass(frozen=True)
class RankedDocument:
    """A document's sums under the last model, and its first scored tokens."""

    index: int
    id: str | None
    place: str | None
    nll: float
    tokens: int
    # One for each run, or None where this process scored none of them.
    openings: Sequence[Excerpt | None]

    @property
    def perplexity(self) -> float:
        return exp(self.nll / self.tokens)

    def joined(self, other: "RankedDocument") -> "RankedDocument":
        pairs = zip(self.openings, other.openings, strict=True)
        return replace(
            self, openings=[own.joined(theirs) if own and theirs else own or theirs for own, theirs in pairs]
        )


class Openings(Accumulator):
    """The first scored tokens of each document, until it is known which documents are listed."""

    def __init__(self, bos: int | None) -> None:
        self._bos, self._held = bos, list[TokenTable]()

    def update(self, chunk: Chunk, tokens: TokenTable) -> None:
        indices, owners = np.unique(tokens["document"], return_inverse=True)
        firsts = np.array([_first_scored_byte(chunk.document(index)) for index in indices.tolist()])
        self._held.append(tokens.take(tokens["offset"] < firsts[owners] + PASSAGE_BYTES))

    def take(self) -> Callable[[Document], Excerpt | None]:
        """The opening of any document that has been scored since the last call."""
        held, self._held = TokenTable.concatenate(self._held), []
        return partial(_opening, scores=held, bos=self._bos)


class RankedDocuments(Accumulator):
    """Both ends of a ranking: by one model's loss per token, or by the gap between two.

    Every process sees the same sums, so all keep the same documents, each with the tokens that it scored.
    """

    def __init__(self) -> None:
        # By the ranking's direction, and by the least count of tokens that it takes.
        self._tops: dict[tuple[int, int], Top[RankedDocument]] = defaultdict(
            partial(Top, _LISTED, RankedDocument.joined)
        )

    def add(self, sums: DocumentTable, openers: Sequence[Callable[[Document], Excerpt | None]]) -> None:
        indices, nll, tokens = (
            np.array([each.index for each in sums.documents]),
            sums.nll[:, -1],
            sums.tokens[:, -1],
        )

        def ranked(at: int) -> RankedDocument:
            document = sums.documents[at]
            openings = [opener(document) for opener in openers]
            return RankedDocument(
                document.index, document.id, place_of(document), float(nll[at]), int(tokens[at]), openings
            )

        is_pair = sums.nll.shape[1] > 1
        merits = gaps_between(sums.nll[:, 0], nll) if is_pair else nll / np.maximum(tokens, 1)
        for least in (1,) if is_pair else (1, LEAST_TOKENS):
            for sign in (1, -1):
                self._tops[sign, least].offer(
                    np.where(tokens >= least, sign * merits, np.nan), indices, 0 * indices, ranked
                )

    def merge(self, other: "RankedDocuments") -> None:
        for key, top in other._tops.items():
            self._tops[key].merge(top)

    @property
    def least_tokens(self) -> int:
        """Short documents would crowd both ends by chance, so they are left out if enough others remain."""
        return LEAST_TOKENS if len(self._both_ends(LEAST_TOKENS)) == 2 * _LISTED else 1

    def highest_first(self) -> list[RankedDocument]:
        return self._both_ends(self.least_tokens)

    def _both_ends(self, least: int) -> list[RankedDocument]:
        highest, lowest = (list(self._tops[sign, least].best_first().values()) for sign in (1, -1))
        return list({document.index: document for document in highest + lowest[::-1]}.values())


def _first_scored_byte(document: Document) -> int:
    if document.mask is not None:
        return BYTES_PER_ID * int(document.mask.argmax())
    return next((start for start, stop in document.spans if stop > start), 0)


def _opening(document: Document, scores: TokenTable, bos: int | None) -> Excerpt | None:
    rows = scores.take(scores["document"] == document.index)
    if not len(rows):
        return None
    first, rows = _first_scored_byte(document), rows.take(np.argsort(rows["position"]))
    return Excerpt.of(document, rows, first - MARGIN_BYTES, first + PASSAGE_BYTES + MARGIN_BYTES, bos)
