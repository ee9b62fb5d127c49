"""Gather what the page shows while a run goes by, in bounded memory."""

import random
from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from ppl.analysis.collector import Collector, Scored
from ppl.analysis.gaps import gaps_between
from ppl.analysis.top import Top
from ppl.inputs.corpus import Unit
from ppl.report.excerpts import Excerpt, WholeText
from ppl.report.histograms import LossByContext, Spread
from ppl.scoring.figures import Figures, run_starts
from ppl.scoring.track import Track

# A passage is the tokens that start in one such stretch of a document.
PASSAGE_BYTES = 512
PASSAGES = 4
SAMPLED_PASSAGES = 1024
SURPRISES = 10
# The page gives each figure again without this many of its worst tokens.
LEFT_OUT = (1, 10, 100, 1000)
# The text that is kept on both sides of a passage.
_MARGIN_BYTES = 128
# A few tokens can be easy by chance.
_LEAST_EASY_TOKENS = 24


class Reason(Enum):
    """Why a passage is kept."""

    COSTLY = auto()
    EASY = auto()
    BASE_BETTER = auto()
    OTHER_BETTER = auto()
    # Two tracks may score a passage on different processes, so they keep the same sample to compare later.
    SAMPLED = auto()


class ModelNotes:
    """What the page says of one model's tokens."""

    def __init__(self) -> None:
        self.first_choices = 0
        self.spread = Spread()
        self.by_context = LossByContext()
        self.losses: Top[int] = Top(max(LEFT_OUT))
        self.surprises: Top[Excerpt] = Top(SURPRISES)

    def add(self, own: Figures, passages: "_Passages") -> None:
        nll, places = own["nll"], (own["document"], own["position"])
        self.first_choices += int(np.count_nonzero(own["argmax"] == own["token"]))
        self.spread.add(nll)
        self.by_context.add(own["context"], nll, own["bytes"])
        self.losses.offer(nll, *places, int)
        self.surprises.offer(nll, *places, lambda row: passages.cut(row, row + 1))

    def merge(self, other: "ModelNotes") -> None:
        self.first_choices += other.first_choices
        self.spread.merge(other.spread)
        self.by_context.merge(other.by_context)
        self.losses.merge(other.losses)
        self.surprises.merge(other.surprises)


class TrackNotes:
    """The text that the page may show of one track, and the notes on its models."""

    def __init__(self, models: int, is_only_track: bool, bos: int | None) -> None:
        """`bos` is the id that serves as the prefix where a document of ids begins with it."""
        self._bos = bos
        self.models = [ModelNotes() for _ in range(models)]
        self.whole = WholeText(bos)
        # For two models: the largest gaps in favour of the base (1), and of the other model (-1).
        self.gaps: dict[int, Top[int]] = {sign: Top(max(LEFT_OUT)) for sign in (1, -1) if models > 1}
        reasons = (Reason.BASE_BETTER, Reason.OTHER_BETTER) if models > 1 else (Reason.COSTLY, Reason.EASY)
        sizes = dict.fromkeys(reasons, PASSAGES) if is_only_track else {Reason.SAMPLED: SAMPLED_PASSAGES}
        self.passages = {reason: Top(size, Excerpt.joined) for reason, size in sizes.items()}

    def add(self, unit: Unit, figures: Figures) -> None:
        passages = _Passages(unit, figures, self._bos)
        self.whole.add(unit, figures)
        for at, notes in enumerate(self.models):
            notes.add(figures.of_model(at), passages)
        for sign, top in self.gaps.items():
            top.offer(sign * gaps_between(*figures["nll"].T), figures["document"], figures["position"], int)
        for reason, kept in self.passages.items():
            kept.offer(passages.merits(reason), passages.documents, passages.places(reason), passages.excerpt)

    def merge(self, other: "TrackNotes") -> None:
        self.whole.merge(other.whole)
        for notes, theirs in zip(self.models, other.models, strict=True):
            notes.merge(theirs)
        for sign, top in self.gaps.items():
            top.merge(other.gaps[sign])
        for reason, kept in self.passages.items():
            kept.merge(other.passages[reason])


class PageCollector(Collector):
    """Notes on each track, for the page."""

    def __init__(self, tracks: Sequence[Track]) -> None:
        self.tracks = [
            TrackNotes(
                len(track.loaded),
                len(tracks) == 1,
                None if track.rules.bos == "never" else track.tokenizer.bos,
            )
            for track in tracks
        ]

    def add(self, scored: Scored) -> None:
        self.tracks[scored.track].add(scored.unit, scored.figures)

    def merge(self, other: "PageCollector") -> None:
        for notes, theirs in zip(self.tracks, other.tracks, strict=True):
            notes.merge(theirs)


class _Passages:
    """Figures cut into passages. A passage also ends with its window, since the next window may come later."""

    def __init__(self, unit: Unit, figures: Figures, bos: int | None) -> None:
        self._unit, self._figures, self._bos = unit, figures, bos
        self._stretches = figures["offset"] // PASSAGE_BYTES
        self._starts = run_starts(figures["window"], self._stretches)
        self._stops = np.append(self._starts[1:], len(figures))
        self.documents = figures["document"][self._starts]

    def places(self, reason: Reason) -> np.ndarray:
        return (self._stretches if reason is Reason.SAMPLED else self._figures["position"])[self._starts]

    def merits(self, reason: Reason) -> np.ndarray:
        if reason is Reason.SAMPLED:
            # Seeded by the place, so that every track and process draws the same sample.
            places = zip(self.documents.tolist(), self.places(reason).tolist(), strict=True)
            return np.array([random.Random(document << 32 | place).random() for document, place in places])
        if reason in (Reason.COSTLY, Reason.EASY):
            nll, tokens = (
                np.add.reduceat(self._figures["nll"][:, 0], self._starts),
                self._stops - self._starts,
            )
            return (
                nll
                if reason is Reason.COSTLY
                else np.where(tokens >= _LEAST_EASY_TOKENS, -nll / tokens, np.nan)
            )
        with np.errstate(invalid="ignore"):
            gap = np.add.reduceat(gaps_between(*self._figures["nll"].T), self._starts)
        lead = gap if reason is Reason.BASE_BETTER else -gap
        return np.where(lead > 0, lead, np.nan)

    def excerpt(self, at: int) -> Excerpt:
        return self.cut(self._starts[at], self._stops[at])

    def cut(self, first: int, stop: int) -> Excerpt:
        """Rows of one passage, with the text of their whole stretch."""
        document = self._unit.document(self._figures["document"][first])
        start = int(self._stretches[first]) * PASSAGE_BYTES
        rows = self._figures.take(slice(first, stop))
        return Excerpt.of(
            document, rows, start - _MARGIN_BYTES, start + PASSAGE_BYTES + _MARGIN_BYTES, self._bos
        )
