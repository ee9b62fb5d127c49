"""Gather what the page shows while a run goes by, in bounded memory."""

from bisect import bisect_left
from enum import Enum, auto
from operator import attrgetter

import numpy as np

from ppl.inputs.corpus import Unit
from ppl.report.excerpts import Excerpt, Shortlist, WholeText
from ppl.report.summaries import Heaviest, LossByContext, Spread
from ppl.scoring.figures import Scores, run_starts

# A passage is the tokens that start in one such stretch of a document.
PASSAGE_BYTES = 512
PASSAGES = 4
SAMPLED_PASSAGES = 1024
SURPRISES = 10
# The text that is kept on both sides of a passage.
_MARGIN_BYTES = 128
# A few tokens can be easy by chance.
_LEAST_EASY_TOKENS = 24


class Telling(Enum):
    """Why a passage is kept."""

    COSTLY = auto()
    EASY = auto()
    BASE_BETTER = auto()
    OTHER_BETTER = auto()
    # Two tracks may score a passage on different processes, so they keep the same sample to compare later.
    SAMPLED = auto()


def gaps(nll: np.ndarray, base_nll: np.ndarray) -> np.ndarray:
    """What the other model loses against the base: nothing, where both give probability 0."""
    return np.subtract(nll, base_nll, out=np.zeros(len(nll)), where=nll != base_nll)


class Summary:
    """One model's tokens. Its columns begin with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.first_choices = 0
        self.spread = Spread()
        self.by_context = LossByContext()
        self.losses = Heaviest()
        self.surprises = Shortlist(SURPRISES)

    def watch(self, batch: "_Batch") -> None:
        scores = batch.scores
        nll = scores[self.prefix + "nll"]
        self.first_choices += int(np.count_nonzero(scores[self.prefix + "argmax"] == scores["token"]))
        self.spread.add(nll)
        self.by_context.add(scores["context"], nll, scores["bytes"])
        self.losses.add(nll)
        self.surprises.offer(nll, scores["document"], scores["position"], lambda row: batch.cut(row, row + 1))

    def merge(self, other: "Summary") -> None:
        self.first_choices += other.first_choices
        self.spread.merge(other.spread)
        self.by_context.merge(other.by_context)
        self.losses.merge(other.losses)
        self.surprises.merge(other.surprises)


class PageWatcher:
    def __init__(self, models: int, has_rival_track: bool, bos: int | None) -> None:
        """`bos` is the id that serves as the prefix where a document of ids begins with it."""
        self._bos = bos
        self.summaries = [Summary(prefix) for prefix in ("base_", "")[-models:]]
        self.whole = WholeText(bos)
        # For a pair of models: each token's gap, and its negative.
        self.gaps = {sign: Heaviest() for sign in (1, -1) if models == 2}
        if has_rival_track:
            self.passages = {Telling.SAMPLED: Shortlist(SAMPLED_PASSAGES)}
        elif models == 2:
            self.passages = {why: Shortlist(PASSAGES) for why in (Telling.BASE_BETTER, Telling.OTHER_BETTER)}
        else:
            self.passages = {why: Shortlist(PASSAGES) for why in (Telling.COSTLY, Telling.EASY)}

    def watch(self, unit: Unit, scores: Scores) -> None:
        batch = _Batch(unit, scores, self._bos)
        self.whole.watch(unit, scores)
        for summary in self.summaries:
            summary.watch(batch)
        for sign, heaviest in self.gaps.items():
            heaviest.add(sign * gaps(scores["nll"], scores["base_nll"]))
        for why, shortlist in self.passages.items():
            shortlist.offer(batch.merits(why), batch.documents, batch.places(why), batch.passage)

    def merge(self, other: "PageWatcher") -> None:
        self.whole.merge(other.whole)
        for summary, others in zip(self.summaries, other.summaries, strict=True):
            summary.merge(others)
        for sign, heaviest in self.gaps.items():
            heaviest.merge(other.gaps[sign])
        for why, shortlist in self.passages.items():
            shortlist.merge(other.passages[why])


class _Batch:
    """Rows cut into passages. One ends with its window too, since the next window may come in another batch."""

    def __init__(self, unit: Unit, scores: Scores, bos: int | None) -> None:
        self._unit, self.scores, self._bos = unit, scores, bos
        self._stretches = scores["offset"] // PASSAGE_BYTES
        self._starts = run_starts(scores["window"], self._stretches)
        self._stops = np.append(self._starts[1:], len(scores))
        self.documents = scores["document"][self._starts]

    def places(self, why: Telling) -> np.ndarray:
        return (self._stretches if why is Telling.SAMPLED else self.scores["position"])[self._starts]

    def merits(self, why: Telling) -> np.ndarray:
        if why is Telling.SAMPLED:
            return _scrambled(self.documents, self.places(why))
        if why in (Telling.COSTLY, Telling.EASY):
            nll, tokens = np.add.reduceat(self.scores["nll"], self._starts), self._stops - self._starts
            return (
                nll
                if why is Telling.COSTLY
                else np.where(tokens >= _LEAST_EASY_TOKENS, -nll / tokens, np.nan)
            )
        with np.errstate(invalid="ignore"):
            gap = np.add.reduceat(gaps(self.scores["nll"], self.scores["base_nll"]), self._starts)
        lead = gap if why is Telling.BASE_BETTER else -gap
        return np.where(lead > 0, lead, np.nan)

    def passage(self, at: int) -> Excerpt:
        return self.cut(self._starts[at], self._stops[at])

    def cut(self, first: int, stop: int) -> Excerpt:
        """Rows of one passage, with the text of their whole stretch."""
        documents = self._unit.documents
        document = documents[bisect_left(documents, self.scores["document"][first], key=attrgetter("index"))]
        start = int(self._stretches[first]) * PASSAGE_BYTES
        rows = self.scores.take(slice(first, stop))
        return Excerpt.of(
            document, rows, start - _MARGIN_BYTES, start + PASSAGE_BYTES + _MARGIN_BYTES, self._bos
        )


def _scrambled(documents: np.ndarray, places: np.ndarray) -> np.ndarray:
    """A number that looks random, and is the same for a place on every track and process (SplitMix64)."""
    mixed = (documents.astype(np.uint64) << 32) + places.astype(np.uint64) + 0x9E3779B97F4A7C15
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> shift)) * factor
    return (mixed >> 11).astype(np.float64)
