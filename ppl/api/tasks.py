"""One process's work on one chunk and one run: what is saved already, and which windows are left."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from ppl.errors import option
from ppl.report.progress import Progress
from ppl.scoring.loop import States, score_windows
from ppl.scoring.processes import Processes
from ppl.scoring.rank_slices import RankSlice, Round
from ppl.scoring.run import Run
from ppl.scoring.runner import ModelRunner
from ppl.scoring.token_table import TokenTable
from ppl.scoring.window_table import Counts, WindowTable
from ppl.storage.states import RunStates
from ppl.tokenizing.ids import tokenize_gradually

if TYPE_CHECKING:
    from ppl.storage.parts import Parts, SavedWork

_NO_FIGURES = TokenTable.concatenate([])
_NO_WINDOWS = np.zeros(0, int)


@dataclass(frozen=True)
class Task:
    """A share of a chunk, ready to be scored on run number `number`."""

    rank_slice: RankSlice
    number: int
    run: Run
    # None for the beginning of a long text, which is scored while its rest is tokenized.
    counts: Counts | None
    # The part of the corpus's bytes that this task stands for, in the progress bar.
    size: float
    work: "SavedWork | None"
    # This share's windows that `work` holds, and those that are left to score.
    done: np.ndarray
    left: np.ndarray
    # These two are None if the whole chunk is saved.
    table: WindowTable | None = None
    states: States | None = None
    # By the number of the group. Like `counts`, they are the whole chunk's, and one process has them.
    group_counts: Mapping[int, Counts] = field(default_factory=dict)


def tasks_of(runs: Sequence[Run], parts: "Parts | None", round: Round) -> Iterator[Task]:
    for rank_slice, (number, run) in product(round.rank_slices, enumerate(runs)):
        yield from _tasks(rank_slice, number, run, rank_slice.size / len(runs), parts)


def _tasks(
    rank_slice: RankSlice, number: int, run: Run, size: float, parts: "Parts | None"
) -> Iterator[Task]:
    chunk, rules = rank_slice.chunk, run.rules
    work = None if parts is None else parts.load(chunk.number, number)
    done = _NO_WINDOWS if work is None else work.windows
    writer = None if parts is None else parts.states
    # Parts do not hold the groups' counts, so that a run may be resumed with other groups.
    groupings = chunk.groupings if rank_slice.is_owner else ()
    if work is not None and work.is_whole and not (groupings or writer):
        yield Task(rank_slice, number, run, work.counts, size, work, rank_slice.own(done), _NO_WINDOWS)
        return

    def task(table: WindowTable, windows: range, counts: Counts | None, bytes: int) -> Task:
        # Check ids now: once the chunk's digest is saved, a corrected file would no longer match it.
        for model in run.models:
            table.check_ids(model.input_vocabulary, model.path.width)
        if (longest := int(table.lengths.max(initial=0))) > rules.window:
            # A reference's window for chats may be too long for the model that is compared with it.
            for running in run.running:
                running.check_length(longest, "A chat or a completion", option("window"))
        states = RunStates(run.models, chunk.number, table, writer)
        own = rank_slice.own(np.arange(windows.start, windows.stop))
        # A window is done only if its states are saved too.
        is_done = np.isin(own, done if states.saved is None else np.intersect1d(done, states.saved.windows))
        part = size * bytes / max(chunk.size, 1)
        return Task(rank_slice, number, run, counts, part, work, own[is_done], own[~is_done], table, states)

    # A reference's states are tied to a digest of all the chunk's ids.
    starts_early = writer is None and len(run.running) == len(run.models)
    first_window = first_byte = 0
    for tokenized, is_whole in tokenize_gradually(chunk.documents, run.tokenizer, rules):
        if not is_whole and starts_early and len(tokenized[-1].ids) > 2 * rules.window:
            table = WindowTable(tokenized, rules, chunk.start)
            windows, bytes = table.settled()
            yield task(table, range(first_window, windows), None, bytes - first_byte)
            first_window, first_byte = windows, bytes
    table = WindowTable(tokenized, rules, chunk.start)
    by_group = {
        group: WindowTable([tokenized[at] for at in members], rules, 0).counts
        for grouping in groupings
        for group, members in grouping.split(np.arange(len(tokenized)))
    }
    last = task(table, range(first_window, len(table)), table.counts, chunk.size - first_byte)
    yield replace(last, group_counts=by_group)


def score_task(
    task: Task, runners: list[ModelRunner], parts: "Parts | None", processes: Processes, progress: Progress
) -> Iterator[tuple[TokenTable, Counts]]:
    """The saved figures, and then new ones. The chunk's counts come once, on one process."""
    chunk, table = task.rank_slice.chunk, task.table
    if parts is not None:
        parts.begin(chunk)
        # The counts are saved with new figures, if there are any.
        if task.counts and not len(task.left) and not (task.work and task.work.counts):
            parts.save(chunk.number, task.number, task.counts, _NO_FIGURES)
    window_size = task.size / max(len(task.done) + len(task.left), 1)
    yield _NO_FIGURES, task.counts if task.counts and task.rank_slice.is_owner else Counts()
    progress.advance(task.size - window_size * len(task.left), _NO_FIGURES, is_new=False)
    for scores in () if task.work is None else task.work.scores(task.done):
        progress.advance(0, scores, is_new=False)
        yield scores, Counts()
    for scores in (
        () if table is None else score_windows(task.run, runners, table, task.left, processes, task.states)
    ):
        if parts is not None:
            parts.save(chunk.number, task.number, task.counts, scores)
        processes.check()
        progress.advance(window_size * len(scores.window_numbers()), scores, is_new=True)
        yield scores, Counts()
    processes.check()
