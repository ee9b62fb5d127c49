"""The flow from documents to results. Every entry point goes through `flow`."""

import gc
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from ppl.analysis.collector import Collector, DocumentAdder, DocumentSums, Scored
from ppl.analysis.totals import Evaluation, Totals
from ppl.api.prefetching import prefetch
from ppl.api.tasks import score_task, tasks_of
from ppl.errors import PplError, option, record_warnings, recorded_warnings
from ppl.inputs.corpus import Corpus
from ppl.model.sharding import check_shared_run
from ppl.report.progress import Progress
from ppl.scoring.processes import Processes, join_processes
from ppl.scoring.rank_slices import rounds
from ppl.scoring.run import Run, model_numbers
from ppl.scoring.runner import ModelRunner

if TYPE_CHECKING:
    from ppl.storage.parts import Parts

# How many rounds a process may be ahead of the slowest. It bounds the gaps that a killed run leaves.
_MOST_LEAD = 8
# In collections of the middle generation. It comes to about a million documents.
_FULL_COLLECTION_INTERVAL = 1000


@dataclass(frozen=True)
class Job:
    """What to score, and who takes part."""

    corpus: Corpus
    runs: Sequence[Run]
    processes: Processes
    progress: Progress


def flow(
    job: Job, collectors: Sequence[Collector] = (), parts: "Parts | None" = None, by_document: bool = False
) -> Generator[DocumentSums, None, Evaluation]:
    """Score a corpus, and return the totals. With `by_document`, yield the documents' sums on the way."""
    corpus, runs, processes, numbers = job.corpus, job.runs, job.processes, model_numbers(job.runs)
    totals = [Totals() for run in runs for _ in run.models]
    # They last for the job, so that a prefix which all its chunks share is read once.
    runners = [[ModelRunner(model, run.budget) for model in run.running] for run in runs]
    chunks = corpus.chunks() if parts is None else parts.verified(corpus.chunks())
    # Documents → token ids → windows, on a thread that is one task ahead of the models.
    for round, tasks in prefetch(
        partial(tasks_of, runs, parts), rounds(chunks, processes.rank, processes.world_size)
    ):
        adder = DocumentAdder(round.chunks, len(totals))
        listening = [*collectors, adder] if by_document else collectors
        for task in tasks:
            for collector in collectors:
                collector.add_counts(numbers[task.number], task.group_counts)
            # Windows → batches → model body → fused op → token figures, which `parts` saves.
            for scores, counts in score_task(task, runners[task.number], parts, processes, job.progress):
                scored = Scored(task.rank_slice.chunk, task.number, numbers[task.number], scores)
                # Token figures → totals.
                for at, model in enumerate(scored.models):
                    totals[model] += Totals.of(scores, at, counts)
                job.progress.show(totals[scored.models[-1]])
                for collector in listening if len(scores) else ():
                    collector.add(scored)
        processes.advance(_MOST_LEAD)
        if by_document:
            sums = adder.of_all_processes(processes)
            for collector in collectors:
                collector.add_documents(sums)
            yield sums
    return Evaluation(corpus, runs, _merged(job, totals, collectors))


def to_end(steps: Generator[DocumentSums, None, Evaluation]) -> Evaluation:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


@contextmanager
def started(
    corpus: Corpus, runs: Sequence[Run], distributed: bool = False, progress: bool = False
) -> Iterator[Job]:
    """Check the models again, meet the other processes and open the progress bar."""
    models = [model for run in runs for model in run.models]
    running = [model for run in runs for model in run.running]
    for model in running:
        check_shared_run(model.module, distributed)
        model.refresh()
    sharded = [model for model in running if model.is_sharded]
    if sharded and len(models) > 1:
        raise PplError(
            "A sharded model cannot be compared live. Score each model by itself, and compare the saved runs."
        )
    with (
        _rare_full_collections(),
        join_processes(distributed, sharded[0].idle_pass if sharded else None) as processes,
        Progress(progress and processes.rank == 0, corpus.estimated_size, processes.world_size) as bar,
    ):
        try:
            yield Job(corpus, runs, processes, bar)
        except MemoryError:
            raise PplError(
                "Out of memory while reading or tokenizing. A document takes about 15 times its size, "
                f"so split the largest, or do not {option('join')} them."
            ) from None
        finally:
            for model in sharded:
                model.forward.release()


@contextmanager
def _rare_full_collections() -> Iterator[None]:
    """Documents live long enough to make Python search all objects for garbage every 30,000 or so.

    With torch's million objects that stops the host for a third of a second each time, and the device with it.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, max(old, _FULL_COLLECTION_INTERVAL))
    try:
        yield
    finally:
        if old < _FULL_COLLECTION_INTERVAL:
            gc.set_threshold(young, middle, old)


def _merged(job: Job, totals: list[Totals], collectors: Sequence[Collector]) -> list[Totals]:
    """The totals of all processes. Each collector takes in those of the other processes too."""
    about = job.corpus.digest, [run.rules for run in job.runs]
    gathered = job.processes.gather((totals, collectors, recorded_warnings()), about)
    for rank, (_, theirs, warnings) in enumerate(gathered):
        record_warnings(warnings)
        for collector, other in zip(collectors, theirs, strict=True):
            if rank != job.processes.rank:
                collector.merge(other)
    return [
        sum(by_process, Totals()) for by_process in zip(*(totals for totals, *_ in gathered), strict=True)
    ]
