"""One pass of a corpus through its tracks, with the processes, progress bar and folder that it needs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import Any

from ppl.options import Options
from ppl.progress import Progress
from ppl.results import Result
from ppl.runs.job import Job
from ppl.runs.team import Team, join_team
from ppl.runs.track import Track
from ppl.text.corpus import Corpus
from ppl.text.documents import Document


class Run:
    def __init__(self, texts: Any, tracks: Sequence[Track], options: Options) -> None:
        planner = tracks[0].planner
        self.corpus = Corpus(texts, planner.rules.protocol, lambda: planner.encoder().chat)
        self._tracks = tracks
        self._options = options
        # Whether this is the process that writes and prints.
        self.leads = True

    def complete(self, out: str | PathLike[str] | None = None, save_tokens: bool = False) -> list[Result]:
        """A result for each model."""
        with self._started() as (team, progress):
            for _ in Job(self.corpus, self._tracks, team, progress).run():
                pass
            return self._results()

    def sums_by_document(self, *columns: str) -> Iterator[tuple[Document, list[float]]]:
        """For each document, these columns' sums on one track after another."""
        with self._started() as (team, progress):
            for done in Job(self.corpus, self._tracks, team, progress).run(columns):
                sums = done.sums.reshape(-1, len(done.unit.documents)).T.tolist()
                yield from zip(done.unit.documents, sums, strict=True)

    def _results(self) -> list[Result]:
        return [result for track in self._tracks for result in track.results(self.corpus)]

    @contextmanager
    def _started(self) -> Iterator[tuple[Team, Progress]]:
        for track in self._tracks:
            track.loop.refresh()
        with join_team(self._options.distributed, self._tracks[0].loop.models[0].device) as team:
            self.leads = team.rank == 0
            with Progress(self._options.progress and self.leads) as progress:
                yield team, progress
