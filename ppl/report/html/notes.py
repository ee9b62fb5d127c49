"""The accumulators that gather what a page shows during a run, in bounded memory."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

import numpy as np

from ppl.analysis.accumulators import Accumulator
from ppl.analysis.documents import DocumentTable
from ppl.analysis.gaps import LargestGaps, gaps_between, place_of
from ppl.analysis.top import Top
from ppl.core.intervals import BYTES_PER_ID
from ppl.inputs.chunks import Chunk
from ppl.inputs.documents import Document
from ppl.report.html.excerpts import LEAST_TOKENS, MARGIN_BYTES, PASSAGE_BYTES, Excerpt
from ppl.report.notation import LN2
from ppl.results.values import exp
from ppl.scoring.run import Run
from ppl.scoring.token_table import STATISTICS, TokenTable, run_starts

# The page gives each score again without this many of its worst tokens.
LEFT_OUT = (1, 10, 100, 1000)
MOST_BITS = 20
_SURPRISES = 10
_DOUBLINGS = 40
_LISTED = 10
# A corpus of up to this size is shown whole.
WHOLE_BYTES = 1 << 16
PASSAGES = 4
SAMPLED_PASSAGES = 1024


@dataclass(frozen=True)
class ContextBin:
    """The tokens that had from `least` to `most` tokens of context, and their mean loss in bits."""

    least: int
    most: int
    tokens: int
    mean_context: float
    bits: float


class ModelNotes:
    """One model's histograms, and the tokens that cost it most."""

    def __init__(self) -> None:
        self.first_choices = self.infinite_losses = self._longest_context = 0
        # How many tokens cost 0 to 1 bit, 1 to 2, and so on. The last bin holds all above, infinity included.
        self.spread = np.zeros(MOST_BITS + 1, np.int64)
        # Sums over contexts of 1 token, 2, 3 to 4, 5 to 8, and so on. They leave out infinite losses.
        self._by_context = np.zeros((4, _DOUBLINGS))
        self.losses: Top[int] = Top(max(LEFT_OUT))
        self.surprises: Top[Excerpt] = Top(_SURPRISES)

    def add(self, scores: TokenTable, cut: Callable[[int, int], Excerpt]) -> None:
        """Count these tokens. `cut` makes an excerpt of a range of the rows."""
        nll, context, finite = scores["nll"], scores["context"], np.isfinite(scores["nll"])
        self.first_choices += int(np.count_nonzero(scores["argmax"] == scores["token"]))
        self.infinite_losses += int(np.count_nonzero(~finite))
        self._longest_context = max(self._longest_context, int(context.max()))
        self.spread += np.bincount((nll / LN2).clip(0, MOST_BITS).astype(np.int64), minlength=MOST_BITS + 1)
        _, doublings = np.frexp(context[finite] - 1.0)
        summed = np.ones_like(nll), scores["bytes"], nll, context
        self._by_context += [np.bincount(doublings, column[finite], _DOUBLINGS) for column in summed]
        self.losses.offer(nll, scores["document"], scores["position"], int)
        self.surprises.offer(nll, scores["document"], scores["position"], lambda row: cut(row, row + 1))

    def merge(self, other: "ModelNotes") -> None:
        self.first_choices += other.first_choices
        self.infinite_losses += other.infinite_losses
        self._longest_context = max(self._longest_context, other._longest_context)
        self.spread += other.spread
        self._by_context += other._by_context
        self.losses.merge(other.losses)
        self.surprises.merge(other.surprises)

    def trim_perplexity(self) -> dict[int, float]:
        """The perplexity without the costliest tokens, by how many are left out."""
        return {count: exp(mean) for count, mean in self.losses.means_without_best(LEFT_OUT).items()}

    def bin_by_context(self, per: str) -> list[ContextBin]:
        """The bins that hold a token. Their loss is `per` "token" or "byte"."""
        bins = []
        for at, (tokens, size, nll, context) in enumerate(self._by_context.T.tolist()):
            if tokens:
                least, most = 2**at // 2 + 1, min(2**at, self._longest_context)
                bits = nll / LN2 / (max(size, 1) if per == "byte" else tokens)
                bins.append(ContextBin(least, most, int(tokens), context / tokens, bits))
        return bins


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

    def join(self, other: "RankedDocument") -> "RankedDocument":
        pairs = zip(self.openings, other.openings, strict=True)
        return replace(
            self, openings=[own.join(theirs) if own and theirs else own or theirs for own, theirs in pairs]
        )


class Openings(Accumulator):
    """The first scored tokens of each document, until it is known which documents are listed."""

    def __init__(self, bos: int | None) -> None:
        self._bos, self._held = bos, list[TokenTable]()

    def update(self, chunk: Chunk, tokens: TokenTable) -> None:
        indices, owners = np.unique(tokens["document"], return_inverse=True)
        firsts = np.array([_find_first_scored_byte(chunk.document(index)) for index in indices.tolist()])
        self._held.append(tokens.take(tokens["offset"] < firsts[owners] + PASSAGE_BYTES))

    def take(self) -> Callable[[Document], Excerpt | None]:
        """The opening of any document that has been scored since the last call."""
        held, self._held = TokenTable.concatenate(self._held), []
        return partial(_cut_opening, scores=held, bos=self._bos)


class RankedDocuments(Accumulator):
    """Both ends of a ranking: by one model's loss per token, or by the gap between two.

    Every process sees the same sums, so all keep the same documents, each with the tokens that it scored.
    """

    def __init__(self) -> None:
        # By the ranking's direction, and by the least count of tokens that it takes.
        self._tops: dict[tuple[int, int], Top[RankedDocument]] = defaultdict(
            partial(Top, _LISTED, RankedDocument.join)
        )

    def add(self, sums: DocumentTable, openers: Sequence[Callable[[Document], Excerpt | None]]) -> None:
        indices = np.array([each.index for each in sums.documents])
        nll, tokens = sums.nll[:, -1], sums.tokens[:, -1]

        def make_entry(at: int) -> RankedDocument:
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
                    np.where(tokens >= least, sign * merits, np.nan), indices, 0 * indices, make_entry
                )

    def merge(self, other: "RankedDocuments") -> None:
        for key, top in other._tops.items():
            self._tops[key].merge(top)

    @property
    def least_tokens(self) -> int:
        """The fewest tokens of a listed document. Short ones would crowd both ends by chance, if there are others."""
        return LEAST_TOKENS if len(self._list_both_ends(LEAST_TOKENS)) == 2 * _LISTED else 1

    def list_highest_first(self) -> list[RankedDocument]:
        return self._list_both_ends(self.least_tokens)

    def _list_both_ends(self, least: int) -> list[RankedDocument]:
        highest, lowest = (list(self._tops[sign, least].best_first().values()) for sign in (1, -1))
        return list({document.index: document for document in highest + lowest[::-1]}.values())


def _find_first_scored_byte(document: Document) -> int:
    if document.mask is not None:
        return BYTES_PER_ID * int(document.mask.argmax())
    return next((start for start, stop in document.spans if stop > start), 0)


def _cut_opening(document: Document, scores: TokenTable, bos: int | None) -> Excerpt | None:
    rows = scores.take(scores["document"] == document.index)
    if not len(rows):
        return None
    first, rows = _find_first_scored_byte(document), rows.take(np.argsort(rows["position"]))
    return Excerpt.of(document, rows, first - MARGIN_BYTES, first + PASSAGE_BYTES + MARGIN_BYTES, bos)


class Reason(Enum):
    """Why a passage is kept."""

    WHOLE = auto()
    COSTLY = auto()
    EASY = auto()
    BASE_BETTER = auto()
    OTHER_BETTER = auto()
    # Two runs may score a passage on different processes, so they keep the same sample to compare later.
    SAMPLED = auto()


class RunNotes(Accumulator):
    """The text that the page may show of one run, and the notes on its models."""

    needs = STATISTICS

    def __init__(self, models: int, is_only_run: bool, bos: int | None) -> None:
        """Start empty notes. `bos` is the id that is not scored where a document of ids begins with it."""
        self._is_only_run, self._bos = is_only_run, bos
        self.models = [ModelNotes() for _ in range(models)]
        self.gaps: LargestGaps[int] = LargestGaps(max(LEFT_OUT))
        kept = PASSAGES if is_only_run else SAMPLED_PASSAGES
        self.passages: dict[Reason, Top[Excerpt]] = defaultdict(partial(Top, kept, Excerpt.join))
        # All scores are kept, until the corpus turns out to be large.
        self.is_whole = True
        self._whole: list[tuple[Chunk, TokenTable]] = []

    def update(self, chunk: Chunk, scores: TokenTable) -> None:
        self.is_whole &= chunk.whole.table[0, 2] + chunk.size <= WHOLE_BYTES
        if self.is_whole:
            self._whole.append((chunk, scores))
        for at, notes in enumerate(self.models):
            own = scores.of_model(at)
            notes.add(own, partial(self._cut, chunk, own))
        if len(self.models) > 1:
            self.gaps.offer(gaps_between(*scores["nll"].T), scores["document"], scores["position"], int)

        # A passage also ends with its window, since the next window may come later.
        stretches = scores["offset"] // PASSAGE_BYTES
        starts = run_starts(scores["window"], stretches)
        stops, documents = np.append(starts[1:], len(scores)), scores["document"][starts]
        if self._is_only_run:
            places, merits = scores["position"][starts], _rate_passages(scores, starts)
        else:
            places, merits = stretches[starts], {Reason.SAMPLED: _draw_lots(documents, stretches[starts])}
        cut = partial(self._cut, chunk, scores)
        for reason, merit in merits.items():
            self.passages[reason].offer(merit, documents, places, lambda at: cut(starts[at], stops[at]))

    def merge(self, other: "RunNotes") -> None:
        self.is_whole &= other.is_whole
        self._whole += other._whole
        self.gaps.merge(other.gaps)
        for notes, theirs in zip(self.models, other.models, strict=True):
            notes.merge(theirs)
        for reason, top in other.passages.items():
            self.passages[reason].merge(top)

    def cut_whole_documents(self) -> dict[int, Excerpt]:
        """Each document that has a scored token, by its index."""
        documents = {document.index: document for chunk, _ in self._whole for document in chunk.documents}
        rows = TokenTable.concatenate([scores for _, scores in self._whole])
        order = np.lexsort((rows["position"], rows["document"]))
        indices, starts = np.unique(rows["document"][order], return_index=True)
        return {
            index: Excerpt.of(documents[index], rows.take(own), 0, WHOLE_BYTES, self._bos)
            for index, own in zip(indices.tolist(), np.split(order, starts[1:]), strict=True)
        }

    def _cut(self, chunk: Chunk, scores: TokenTable, first: int, stop: int) -> Excerpt:
        """Rows of one passage, with the text of their whole stretch."""
        rows = scores.take(slice(first, stop))
        start = int(rows["offset"][0]) // PASSAGE_BYTES * PASSAGE_BYTES
        span = start - MARGIN_BYTES, start + PASSAGE_BYTES + MARGIN_BYTES
        return Excerpt.of(chunk.document(rows["document"][0]), rows, *span, self._bos)


class PageNotes:
    """All that the page keeps of one run or two: notes on each, and the documents that it lists."""

    def __init__(self, runs: Sequence[Run]) -> None:
        bos_by_run = [None if run.rules.bos == "never" else run.tokenizer.bos for run in runs]
        self.runs = [
            RunNotes(len(run.models), len(runs) == 1, bos) for run, bos in zip(runs, bos_by_run, strict=True)
        ]
        self._openings = [Openings(bos) for bos in bos_by_run]
        self.documents = RankedDocuments()

    def accumulators(self, run: int) -> list[Accumulator]:
        return [self.runs[run], self._openings[run], *([] if run else [self.documents])]

    def add_documents(self, table: DocumentTable) -> None:
        self.documents.add(table, [openings.take() for openings in self._openings])


def _rate_passages(scores: TokenTable, starts: np.ndarray) -> dict[Reason, np.ndarray]:
    """How well each passage fits each reason, or NaN if not at all."""
    # The tokens at a window's start do not count, or those passages would win for lack of context.
    counts = scores.short_contexts() == 0
    nll = np.where(counts[:, None], scores["nll"], 0.0)
    if nll.shape[1] == 1:
        cost, tokens = np.add.reduceat(nll[:, 0], starts), np.add.reduceat(counts.astype(int), starts)
        # A short passage counts as if it were longer, so that it is the costliest only where there is little else.
        mean = cost / np.maximum(tokens, LEAST_TOKENS)
        return {Reason.COSTLY: mean, Reason.EASY: np.where(tokens >= LEAST_TOKENS, -mean, np.nan)}
    with np.errstate(invalid="ignore"):
        gap = np.add.reduceat(gaps_between(*nll.T), starts)
    leads = {Reason.BASE_BETTER: gap, Reason.OTHER_BETTER: -gap}
    return {reason: np.where(lead > 0, lead, np.nan) for reason, lead in leads.items()}


def _draw_lots(documents: np.ndarray, stretches: np.ndarray) -> np.ndarray:
    """A random number for each passage, seeded by its place, so that every run and process draws the same."""
    places = zip(documents.tolist(), stretches.tolist(), strict=True)
    return np.array([random.Random(document << 32 | stretch).random() for document, stretch in places])
