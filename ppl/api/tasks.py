"""One process's work on one unit and one track: what is saved already, and which windows are left."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field
from threading import Event
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from ppl.errors import PplError
from ppl.report.progress import Progress
from ppl.scoring.bodies import Body
from ppl.scoring.figures import Figures
from ppl.scoring.loop import States, score_windows
from ppl.scoring.shares import Round, Share
from ppl.scoring.team import Team
from ppl.scoring.track import Track
from ppl.scoring.window_table import Counts, WindowTable
from ppl.storage.states import TrackStates
from ppl.tokenizing import pieces
from ppl.tokenizing.ids import tokenize

if TYPE_CHECKING:
    from ppl.storage.parts import Parts, SavedWork

Item = TypeVar("Item")
Prepared = TypeVar("Prepared")
_NO_FIGURES = Figures.concatenate([])
_NO_WINDOWS = np.zeros(0, int)


@dataclass(frozen=True)
class Task:
    """A share of a unit, ready to be scored on track number `number`."""

    share: Share
    number: int
    track: Track
    counts: Counts
    # The part of the corpus's bytes that this task stands for, in the progress bar.
    size: float
    work: "SavedWork | None"
    # This share's windows that `work` holds, and those that are left to score.
    done: np.ndarray
    left: np.ndarray
    # These two are None if the whole unit is saved.
    table: WindowTable | None = None
    states: States | None = None
    # By the number of the group. Like `counts`, they are the whole unit's, and one process has them.
    group_counts: Mapping[int, Counts] = field(default_factory=dict)


def tasks_of(tracks: Sequence[Track], parts: "Parts | None", round: Round) -> list[Task]:
    return [
        _task(share, number, track, share.size / len(tracks), parts)
        for share in round.shares
        for number, track in enumerate(tracks)
    ]


def _task(share: Share, number: int, track: Track, size: float, parts: "Parts | None") -> Task:
    unit = share.unit
    work = None if parts is None else parts.load(unit.number, number)
    done = _NO_WINDOWS if work is None else work.windows
    reference_folder = None if parts is None else parts.reference_folder
    # Parts do not hold the groups' counts, so that a run may be resumed with other groups.
    groupings = unit.groupings if share.leads else ()
    if work is not None and work.counts is not None and work.is_whole and not (groupings or reference_folder):
        return Task(share, number, track, work.counts, size, work, share.own(done), _NO_WINDOWS)
    tokenized = tokenize(unit.documents, track.tokenizer, track.rules)
    table = WindowTable(tokenized, track.rules, unit.start)
    by_group = {
        group: WindowTable([tokenized[at] for at in members], track.rules, 0).counts
        for grouping in groupings
        for group, members in grouping.split(np.arange(len(tokenized)))
    }
    # Check ids now: once the unit's digest is saved, a corrected file would no longer match it.
    for model in track.models:
        table.check_ids(model.input_vocabulary, model.path.width)
    states = TrackStates(track.models, unit.number, table, reference_folder)
    if states.saved is not None:
        # A window is done only if its states are saved too.
        done = np.intersect1d(done, states.saved.windows)
    left = np.setdiff1d(np.arange(len(table)), done, assume_unique=True)
    return Task(
        share,
        number,
        track,
        table.counts,
        size,
        work,
        share.own(done),
        share.own(left),
        table,
        states,
        by_group,
    )


def score_task(
    task: Task, bodies: list[Body], parts: "Parts | None", team: Team, progress: Progress
) -> Iterator[tuple[Figures, Counts]]:
    """The saved figures, and then new ones. The unit's counts come once, on one process."""
    unit, table = task.share.unit, task.table
    if parts is not None:
        parts.begin(unit)
        if table is not None and not len(table):
            parts.save(unit.number, task.number, task.counts, _NO_FIGURES)
    window_size = task.size / max(len(task.done) + len(task.left), 1)
    yield _NO_FIGURES, task.counts if task.share.leads else Counts()
    progress.advance(task.size - window_size * len(task.left), _NO_FIGURES, is_new=False)
    for figures in () if task.work is None else task.work.figures(task.done):
        progress.advance(0, figures, is_new=False)
        yield figures, Counts()
    for figures in (
        () if table is None else score_windows(task.track, bodies, table, task.left, team, task.states)
    ):
        if parts is not None:
            parts.save(unit.number, task.number, task.counts, figures)
        team.check()
        progress.advance(window_size * len(figures.window_numbers()), figures, is_new=True)
        yield figures, Counts()
    team.check()


def one_ahead(prepare: Callable[[Item], Prepared], items: Iterator[Item]) -> Iterator[tuple[Item, Prepared]]:
    """Prepare each item on a thread, while the caller works on the one before.

    The items themselves are drawn on the caller's thread, since a user's iterable may need that.
    """
    pool = ThreadPoolExecutor(max_workers=1, thread_name_prefix="ppl-tokenize")
    abandoned = Event()
    context = copy_context()
    context.run(pieces.abandoned.set, abandoned)
    ahead: list[tuple[Item, Future[Prepared]]] = []
    try:
        while True:
            try:
                item = next(items)
            except (StopIteration, PplError) as end:
                # What was read before a bad row is still scored, and saved.
                yield from ((each, future.result()) for each, future in ahead)
                if isinstance(end, PplError):
                    raise
                return
            ready, ahead = ahead, [(item, pool.submit(context.run, prepare, item))]
            yield from ((each, future.result()) for each, future in ready)
    finally:
        # Python waits for this thread before it exits, and a huge document takes it minutes.
        abandoned.set()
        pool.shutdown(wait=False, cancel_futures=True)
