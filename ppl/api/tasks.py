"""One process's work on one unit and one track: what is saved already, and which windows are left."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from ppl.errors import option
from ppl.report.progress import Progress
from ppl.scoring.bodies import Body
from ppl.scoring.figures import Figures
from ppl.scoring.loop import States, score_windows
from ppl.scoring.shares import Round, Share
from ppl.scoring.team import Team
from ppl.scoring.track import Track
from ppl.scoring.window_table import Counts, WindowTable
from ppl.storage.states import TrackStates
from ppl.tokenizing.ids import tokenize_gradually

if TYPE_CHECKING:
    from ppl.storage.parts import Parts, SavedWork

_NO_FIGURES = Figures.concatenate([])
_NO_WINDOWS = np.zeros(0, int)


@dataclass(frozen=True)
class Task:
    """A share of a unit, ready to be scored on track number `number`."""

    share: Share
    number: int
    track: Track
    # None for the beginning of a long text, which is scored while its rest is tokenized.
    counts: Counts | None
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


def tasks_of(tracks: Sequence[Track], parts: "Parts | None", round: Round) -> Iterator[Task]:
    for share, (number, track) in product(round.shares, enumerate(tracks)):
        yield from _tasks(share, number, track, share.size / len(tracks), parts)


def _tasks(share: Share, number: int, track: Track, size: float, parts: "Parts | None") -> Iterator[Task]:
    unit, rules = share.unit, track.rules
    work = None if parts is None else parts.load(unit.number, number)
    done = _NO_WINDOWS if work is None else work.windows
    writer = None if parts is None else parts.states
    # Parts do not hold the groups' counts, so that a run may be resumed with other groups.
    groupings = unit.groupings if share.leads else ()
    if work is not None and work.is_whole and not (groupings or writer):
        yield Task(share, number, track, work.counts, size, work, share.own(done), _NO_WINDOWS)
        return

    def task(table: WindowTable, windows: range, counts: Counts | None, bytes: int) -> Task:
        # Check ids now: once the unit's digest is saved, a corrected file would no longer match it.
        for model in track.models:
            table.check_ids(model.input_vocabulary, model.path.width)
        if (longest := int(table.lengths.max(initial=0))) > rules.window:
            # A reference's window for chats may be too long for the model that is compared with it.
            for running in track.running:
                running.check_length(longest, "A chat or a completion", option("window"))
        states = TrackStates(track.models, unit.number, table, writer)
        own = share.own(np.arange(windows.start, windows.stop))
        # A window is done only if its states are saved too.
        is_done = np.isin(own, done if states.saved is None else np.intersect1d(done, states.saved.windows))
        part = size * bytes / max(unit.size, 1)
        return Task(share, number, track, counts, part, work, own[is_done], own[~is_done], table, states)

    # A reference's states are tied to a digest of all the unit's ids.
    starts_early = writer is None and len(track.running) == len(track.models)
    first_window = first_byte = 0
    for tokenized, is_whole in tokenize_gradually(unit.documents, track.tokenizer, rules):
        if not is_whole and starts_early and len(tokenized[-1].ids) > 2 * rules.window:
            table = WindowTable(tokenized, rules, unit.start)
            windows, bytes = table.settled()
            yield task(table, range(first_window, windows), None, bytes - first_byte)
            first_window, first_byte = windows, bytes
    table = WindowTable(tokenized, rules, unit.start)
    by_group = {
        group: WindowTable([tokenized[at] for at in members], rules, 0).counts
        for grouping in groupings
        for group, members in grouping.split(np.arange(len(tokenized)))
    }
    last = task(table, range(first_window, len(table)), table.counts, unit.size - first_byte)
    yield replace(last, group_counts=by_group)


def score_task(
    task: Task, bodies: list[Body], parts: "Parts | None", team: Team, progress: Progress
) -> Iterator[tuple[Figures, Counts]]:
    """The saved figures, and then new ones. The unit's counts come once, on one process."""
    unit, table = task.share.unit, task.table
    if parts is not None:
        parts.begin(unit)
        # The counts are saved with new figures, if there are any.
        if task.counts and not len(task.left) and not (task.work and task.work.counts):
            parts.save(unit.number, task.number, task.counts, _NO_FIGURES)
    window_size = task.size / max(len(task.done) + len(task.left), 1)
    yield _NO_FIGURES, task.counts if task.counts and task.share.leads else Counts()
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
