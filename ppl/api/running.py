"""One pass of a corpus through its tracks, with the processes, progress bar and folder that it needs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from ppl.api.flow import Job, UnitSums
from ppl.core.options import Options
from ppl.errors import PplError
from ppl.inputs.corpus import Corpus
from ppl.inputs.documents import Document
from ppl.report.progress import Progress
from ppl.results import Result
from ppl.scoring.team import Team, join_team
from ppl.scoring.track import Track
from ppl.tokenizing.chat import ChatTemplate

if TYPE_CHECKING:
    from ppl.storage.parts import Parts

Location = str | PathLike[str]


class Storable(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


Outcome = TypeVar("Outcome", bound=Storable)


class Conclusion(Generic[Outcome]):
    """What a run comes to: a Result or a Comparison."""

    # `add` gets these columns' sums by document.
    columns: Sequence[str] = ()

    def add(self, done: UnitSums) -> None:
        pass

    def draw(self, results: list[Result]) -> Outcome:
        raise NotImplementedError

    def restore(self, figures: Mapping[str, Any]) -> Outcome:
        raise NotImplementedError


class OneResult(Conclusion[Result]):
    def draw(self, results: list[Result]) -> Result:
        return results[0]

    def restore(self, figures: Mapping[str, Any]) -> Result:
        return Result.from_dict(figures)


class Run:
    def __init__(
        self,
        texts: Any,
        tracks: Sequence[Track],
        options: Options,
        chat: Callable[[], ChatTemplate] | None = None,
    ) -> None:
        planner = tracks[0].planner
        self._corpus = Corpus(texts, planner.rules.protocol, chat or (lambda: planner.encoder().chat))
        self._tracks = tracks
        self._options = options
        # Whether this is the process that writes and prints.
        self.leads = True

    def complete(
        self, conclusion: Conclusion[Outcome], out: Location | None = None, save_tokens: bool = False
    ) -> Outcome:
        if save_tokens and out is None:
            raise PplError("Saving tokens needs a folder to save them in. Give one with --out.")
        # Such as a page: it wants the rows, which a complete folder no longer has.
        is_watched = any(track.statistics for track in self._tracks)
        for track in self._tracks:
            track.statistics |= save_tokens
        with self._started() as (team, progress):
            if out is None:
                return conclusion.draw(self._score(conclusion, team, progress))
            from ppl.storage.files import reading
            from ppl.storage.folder import Folder

            folder = Folder(out, self._tracks, save_tokens)
            with folder.claimed(team) as parts:
                if parts is None:
                    if is_watched:
                        self._score(conclusion, team, progress)
                    else:
                        self._corpus.read_through()
                    with reading(folder.path):
                        return conclusion.restore(folder.stored_outcome(self._corpus))
                results = self._score(conclusion, team, progress, parts)
                outcome = conclusion.draw(results)
                if self.leads:
                    folder.merge(parts, self._corpus, results, outcome.to_dict())
                team.gather(None)
                return outcome

    def sums_by_document(self, *columns: str) -> Iterator[tuple[Document, list[float]]]:
        """For each document, these columns' sums on one track after another."""
        with self._started() as (team, progress):
            for done in Job(self._corpus, self._tracks, team, progress).run(columns):
                sums = done.sums.reshape(-1, len(done.unit.documents)).T.tolist()
                yield from zip(done.unit.documents, sums, strict=True)

    def _score(
        self, conclusion: Conclusion[Any], team: Team, progress: Progress, parts: "Parts | None" = None
    ) -> list[Result]:
        for done in Job(self._corpus, self._tracks, team, progress, parts).run(conclusion.columns):
            conclusion.add(done)
        return [result for track in self._tracks for result in track.results(self._corpus)]

    @contextmanager
    def _started(self) -> Iterator[tuple[Team, Progress]]:
        for track in self._tracks:
            track.loop.refresh()
        with join_team(self._options.distributed, self._tracks[0].loop.models[0].device) as team:
            self.leads = team.rank == 0
            with Progress(self._options.progress and self.leads) as progress:
                yield team, progress
