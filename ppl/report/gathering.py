"""Gather what the page shows while a run goes by, in bounded memory."""

import random
from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from functools import partial

import numpy as np

from ppl.analysis.accumulators import Accumulator
from ppl.analysis.documents import DocumentTable
from ppl.analysis.gaps import LargestGaps, gaps_between
from ppl.analysis.top import Top
from ppl.inputs.corpus import Chunk
from ppl.report.excerpts import LEAST_TOKENS, MARGIN_BYTES, PASSAGE_BYTES, Excerpt
from ppl.report.model_notes import LEFT_OUT, ModelNotes
from ppl.report.ranked_documents import Openings, RankedDocuments
from ppl.scoring.run import Run
from ppl.scoring.token_table import STATISTICS, TokenTable, run_starts

# A corpus of up to this size is shown whole.
WHOLE_BYTES = 1 << 16
PASSAGES = 4
SAMPLED_PASSAGES = 1024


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
        """`bos` is the id that serves as the prefix where a document of ids begins with it."""
        self._is_only_run, self._bos = is_only_run, bos
        self.models = [ModelNotes() for _ in range(models)]
        self.gaps: LargestGaps[int] = LargestGaps(max(LEFT_OUT))
        kept = PASSAGES if is_only_run else SAMPLED_PASSAGES
        self.passages: dict[Reason, Top[Excerpt]] = defaultdict(partial(Top, kept, Excerpt.joined))
        # All figures are kept, until the corpus turns out to be large.
        self.is_whole = True
        self._whole: list[tuple[Chunk, TokenTable]] = []

    def update(self, chunk: Chunk, scores: TokenTable) -> None:
        self.is_whole &= chunk.start + chunk.size <= WHOLE_BYTES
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
            places, merits = scores["position"][starts], _merits(scores, starts)
        else:
            places, merits = stretches[starts], {Reason.SAMPLED: _draws(documents, stretches[starts])}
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

    def whole_documents(self) -> dict[int, Excerpt]:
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


def _merits(scores: TokenTable, starts: np.ndarray) -> dict[Reason, np.ndarray]:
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


def _draws(documents: np.ndarray, stretches: np.ndarray) -> np.ndarray:
    """A random number for each passage, seeded by its place, so that every run and process draws the same."""
    places = zip(documents.tolist(), stretches.tolist(), strict=True)
    return np.array([random.Random(document << 32 | stretch).random() for document, stretch in places])
