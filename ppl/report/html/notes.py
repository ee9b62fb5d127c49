"""The accumulators that gather what a page shows during a run, in bounded memory."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np

from ppl.analysis.accumulators import Accumulator
from ppl.analysis.documents import DocumentTable
from ppl.analysis.gaps import gaps_between, place_of
from ppl.analysis.top import Top
from ppl.inputs.corpus import Chunk
from ppl.inputs.documents import Document
from ppl.report.html.documents import Openings, RankedDocuments, WholeText
from ppl.report.html.excerpts import LAST_AT_START, LEAST_TOKENS, MARGIN_BYTES, PASSAGE_BYTES, Excerpt
from ppl.report.html.kinds import LossByKind
from ppl.report.notation import LN2
from ppl.results.values import exp
from ppl.scoring.run import Run
from ppl.scoring.token_table import STATISTICS, TokenTable, run_starts

# The page gives each score again without this many of its worst tokens.
_LEFT_OUT = (1, 10, 100, 1000)
MOST_BITS = 20
SURPRISES = 10
_DOUBLINGS = 40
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
        self.losses: Top[int] = Top(max(_LEFT_OUT))
        self.surprises: Top[Excerpt] = Top(SURPRISES)
        # Those at the start of a document or a window are kept apart, or they would crowd out the others.
        self.surprises_at_starts: Top[Excerpt] = Top(SURPRISES)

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
        at_start = (scores["position"] <= LAST_AT_START) | (scores.short_contexts() > 0)
        for top, fits in ((self.surprises, ~at_start), (self.surprises_at_starts, at_start)):
            merits = np.where(fits, nll, np.nan)
            top.offer(merits, scores["document"], scores["position"], lambda row: cut(row, row + 1))

    def merge(self, other: "ModelNotes") -> None:
        self.first_choices += other.first_choices
        self.infinite_losses += other.infinite_losses
        self._longest_context = max(self._longest_context, other._longest_context)
        self.spread += other.spread
        self._by_context += other._by_context
        self.losses.merge(other.losses)
        self.surprises.merge(other.surprises)
        self.surprises_at_starts.merge(other.surprises_at_starts)

    def trim_perplexity(self) -> dict[int, float]:
        """The perplexity without the costliest tokens, by how many are left out: one, or at most 1% of them."""
        counts = tuple(count for count in _LEFT_OUT if count == 1 or 100 * count <= self.spread.sum())
        return {count: exp(mean) for count, mean in self.losses.means_without_best(counts).items()}

    def bin_by_context(self, per: str) -> list[ContextBin]:
        """The bins that hold a token. Their loss is `per` "token" or "byte"."""
        bins = []
        for at, (tokens, size, nll, context) in enumerate(self._by_context.T.tolist()):
            if tokens:
                least, most = 2**at // 2 + 1, min(2**at, self._longest_context)
                bits = nll / LN2 / (max(size, 1) if per == "byte" else tokens)
                bins.append(ContextBin(least, most, int(tokens), context / tokens, bits))
        return bins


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
    """The passages that the page may show of one run, and the notes on its models."""

    needs = STATISTICS

    def __init__(self, models: int, is_only_run: bool, bos: int | None) -> None:
        """Start empty notes. `bos` is the id that is not scored where a document of ids begins with it."""
        self._is_only_run, self._bos = is_only_run, bos
        self.models = [ModelNotes() for _ in range(models)]
        kept = PASSAGES if is_only_run else SAMPLED_PASSAGES
        self.passages: dict[Reason, Top[Excerpt]] = defaultdict(partial(Top, kept, Excerpt.join))

    def update(self, chunk: Chunk, scores: TokenTable) -> None:
        for at, notes in enumerate(self.models):
            own = scores.of_model(at)
            notes.add(own, partial(self._cut, chunk, own))

        # A passage also ends with its window, since the next window may come later.
        stretches = scores["offset"] // PASSAGE_BYTES
        starts = run_starts(scores["window"], stretches)
        stops, documents = np.append(starts[1:], len(scores)), scores["document"][starts]
        if self._is_only_run:
            places, merits = scores["position"][starts], _rate_passages(scores, starts)
        else:
            places = stretches[starts]
            lots = map(_draw_lot, map(chunk.document, documents.tolist()), places.tolist())
            merits = {Reason.SAMPLED: np.fromiter(lots, float)}
        cut = partial(self._cut, chunk, scores)
        for reason, merit in merits.items():
            self.passages[reason].offer(merit, documents, places, lambda at: cut(starts[at], stops[at]))

    def merge(self, other: "RunNotes") -> None:
        for notes, theirs in zip(self.models, other.models, strict=True):
            notes.merge(theirs)
        for reason, top in other.passages.items():
            self.passages[reason].merge(top)

    def _cut(self, chunk: Chunk, scores: TokenTable, first: int, stop: int) -> Excerpt:
        """Rows of one passage, with the text of their whole stretch."""
        rows = scores.take(slice(first, stop))
        start = int(rows["offset"][0]) // PASSAGE_BYTES * PASSAGE_BYTES
        span = start - MARGIN_BYTES, start + PASSAGE_BYTES + MARGIN_BYTES
        return Excerpt.of(chunk.document(rows["document"][0]), *span, self._bos).with_tokens(rows)


class PageNotes(Accumulator):
    """All that the page keeps of one run or two. It does not depend on how the work was divided among processes.

    As an accumulator it merges only the ranking of documents. `accumulators` gives it together with all the rest.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        bos_by_run = [None if run.rules.bos == "never" else run.tokenizer.bos for run in runs]
        self.runs = [
            RunNotes(len(run.models), len(runs) == 1, bos) for run, bos in zip(runs, bos_by_run, strict=True)
        ]
        self.whole_texts = [WholeText(bos) for bos in bos_by_run]
        self.openings = [Openings() for _ in runs]
        is_pair = sum(len(run.models) for run in runs) > 1
        self.kinds = [LossByKind(len(run.models), _find_special_ids(run)) for run in runs if is_pair]
        # Only token ids need the BOS, and they have one run.
        self.documents = RankedDocuments(next(iter(bos_by_run), None))

    def __getstate__(self) -> dict[str, Any]:
        return {"documents": self.documents}

    def accumulators(self, run: int) -> list[Accumulator]:
        own = [self.runs[run], self.whole_texts[run], self.openings[run], *self.kinds[run : run + 1]]
        return own if run else [*own, self]

    def add_documents(self, table: DocumentTable) -> None:
        """Rank these finished documents. They may come in any order, on any process."""
        candidates = self.documents.indices | {document.index for document in table.documents}
        self.documents.add(table)
        for openings in self.openings:
            openings.drop(candidates - self.documents.indices)

    def merge(self, other: "PageNotes") -> None:
        self.documents.merge(other.documents)


def _find_special_ids(run: Run) -> Collection[int]:
    return run.any_tokenizer.special_tokens if run.any_tokenizer else ()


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


def _draw_lot(document: Document, stretch: int) -> int:
    """A random number for a passage, on which all runs agree. An index would depend on the count of processes."""
    place = f"{place_of(document) or document.index!r} {stretch}"
    return int.from_bytes(hashlib.blake2b(place.encode(), digest_size=6).digest())
