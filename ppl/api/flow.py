"""Take a corpus through one or two tracks, unit by unit, sharing the work and saving it as it is done."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ppl.errors import PplError
from ppl.inputs.corpus import Corpus, Unit
from ppl.report.progress import Progress
from ppl.scoring.figures import Scores
from ppl.scoring.shares import Share, rounds
from ppl.scoring.team import Team
from ppl.scoring.track import Track
from ppl.scoring.window_table import Facts, Plan

if TYPE_CHECKING:
    from ppl.storage.parts import Parts

# How many rounds a process may be ahead of the slowest. It bounds the gaps that a killed run leaves.
_MOST_LEAD = 8


@dataclass(frozen=True)
class _Work:
    """What one track has to do for one unit on this process."""

    facts: Facts
    saved: Scores
    plan: Plan | None = None
    windows: np.ndarray | None = None


@dataclass(frozen=True)
class UnitSums:
    """Each document's totals: (tracks, columns, documents)."""

    unit: Unit
    sums: np.ndarray


class Job:
    def __init__(
        self,
        corpus: Corpus,
        tracks: Sequence[Track],
        team: Team,
        progress: Progress,
        parts: "Parts | None" = None,
    ) -> None:
        self._corpus = corpus
        self._tracks = tracks
        self._team = team
        self._progress = progress
        self._parts = parts

    def run(self, columns: Sequence[str] = ()) -> Iterator[UnitSums]:
        """Score everything into the tracks' totals. With `columns`, yield their sums by document on the way."""
        for units, mine in self._planned_rounds():
            sums = {share.unit.number: self._score(share, works.result(), columns) for share, works in mine}
            if not columns:
                self._team.advance(_MOST_LEAD)
                continue
            gathered = self._team.gather(sums, about=units[-1].digest)
            for unit in units:
                yield UnitSums(
                    unit, np.sum([each[unit.number] for each in gathered if unit.number in each], axis=0)
                )
        about = self._corpus.digest, [track.planner.rules for track in self._tracks]
        everyones = self._team.gather([track.totals for track in self._tracks], about)
        for track, (first, *others) in zip(self._tracks, zip(*everyones, strict=True), strict=True):
            for totals in others:
                first.merge(totals)
            track.totals = first

    def _planned_rounds(self) -> Iterator[tuple[list[Unit], list[tuple[Share, Future[list[_Work]]]]]]:
        """A thread tokenizes one round ahead. Reading stays on this one, as the caller's iterable may need."""
        units = self._corpus.units() if self._parts is None else self._parts.verified(self._corpus.units())
        pool = ThreadPoolExecutor(max_workers=1, thread_name_prefix="ppl-tokenize")
        ahead = []
        try:
            try:
                for units_of_round, shares in rounds(units, self._team.rank, self._team.size):
                    ahead.append(
                        (units_of_round, [(share, pool.submit(self._prepare, share)) for share in shares])
                    )
                    if len(ahead) > 1:
                        yield ahead.pop(0)
            except PplError:
                # What was read before a bad row is still scored, and saved.
                yield from ahead
                raise
            yield from ahead
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _prepare(self, share: Share) -> list[_Work]:
        works = []
        for number, track in enumerate(self._tracks):
            facts, saved = (
                (None, Scores.empty()) if self._parts is None else self._parts.load(share.unit.number, number)
            )
            done = np.unique(saved["window"])
            saved = saved.take(share.owns(saved["window"]))
            if facts is not None and len(done) == facts.windows:
                works.append(_Work(facts, saved))
                continue
            plan, facts = track.planner.plan(share.unit)
            # Before the unit's digest is saved, or the mended input would be refused as another text.
            track.loop.check(plan)
            windows = np.setdiff1d(np.arange(len(plan)), done, assume_unique=True)
            works.append(_Work(facts, saved, plan, windows[share.owns(windows)]))
        return works

    def _score(self, share: Share, works: list[_Work], columns: Sequence[str]) -> np.ndarray:
        unit = share.unit
        if self._parts is not None:
            self._parts.begin(unit)
        indices = np.array([document.index for document in unit.documents])
        sums = np.zeros((len(works), len(columns), len(indices)))
        for number, (track, work) in enumerate(zip(self._tracks, works, strict=True)):
            if share.leads:
                track.totals.facts.merge(work.facts)
            for done, scores in self._scores(unit, number, work):
                track.totals.add(unit, scores)
                for row, name in enumerate(columns):
                    if name in scores.columns:
                        owners = np.searchsorted(indices, scores["document"])
                        sums[number, row] += np.bincount(owners, scores[name], len(indices))
                through = share.start + share.size * (number + done) / len(works)
                self._progress.show(through, self._corpus.estimated_size(), track.totals.tally)
        return sums

    def _scores(self, unit: Unit, number: int, work: _Work) -> Iterator[tuple[float, Scores]]:
        """Saved rows and then new ones, each with the share of this process's windows that is done."""
        if work.plan is None or work.windows is None:
            yield 1.0, work.saved
            return
        track, done = self._tracks[number], len(np.unique(work.saved["window"]))
        windows = max(done + len(work.windows), 1)
        yield done / windows, work.saved
        for fetch in track.loop.score(work.plan, work.windows, track.statistics):
            if self._parts is not None and (fetch or not len(work.plan)):
                rows = Scores.concatenate(fetch)
                self._parts.save(
                    unit.number, number, work.facts, rows if track.keeps_tokens else rows.compacted()
                )
            self._team.check()
            for scores in fetch:
                done += 1 + int(np.count_nonzero(np.diff(scores["window"])))
                self._progress.count(len(scores) * self._team.size)
                yield done / windows, scores
