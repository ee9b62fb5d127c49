"""The path from documents to scores. Every entry point goes through `evaluate`, so read that first."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import TypeVar

from ppl.analysis.accumulators import Accumulator
from ppl.analysis.documents import DocumentBuffer, DocumentTable
from ppl.analysis.totals import Totals
from ppl.errors import PplError, option, record_warnings, recorded_warnings
from ppl.inputs.corpus import Corpus
from ppl.inputs.ledger import Ledger, different_texts_error
from ppl.report.text.progress import Progress
from ppl.scoring.division import RankSlice, divide
from ppl.scoring.iterators import fan_out, prefetch
from ppl.scoring.loop import Scoring
from ppl.scoring.processes import Processes, join_processes
from ppl.scoring.run import Run
from ppl.storage.store import RunStore

# In collections of the middle generation. It comes to about a million documents.
_FULL_COLLECTION_INTERVAL = 1000

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    """One run over one corpus: what is scored, who takes part, and where the work goes."""

    run: Run
    # What this process scores of the corpus.
    slices: Iterator[RankSlice]
    totals: Totals
    processes: Processes
    store: RunStore
    progress: Progress


def evaluate(
    job: Job, accumulators: Sequence[Accumulator] = (), documents: DocumentBuffer | None = None
) -> Iterator[DocumentTable]:
    """Score the corpus into its totals and the accumulators. With `documents`, yield this process's own.

    The processes exchange nothing but a heartbeat until each has scored all its part.
    """
    run, processes, store = job.run, job.processes, job.store
    accumulators = [job.totals, *accumulators, *([documents] if documents else [])]
    needs = store.needs.union(*(accumulator.needs for accumulator in accumulators))
    score = Scoring(run, needs, processes)
    # A thread tokenizes one slice ahead of the engines.
    for rank_slice, tokenized in prefetch(partial(store.prepare, run, needs), job.slices):
        for windows in tokenized:
            job.totals.count(windows)
            job.progress.begin(windows)
            for tokens in store.resume(run, windows, score):
                for accumulator in accumulators:
                    accumulator.update(windows.chunk, tokens)
                job.progress.update(windows, tokens, job.totals)
                processes.check()
        if documents:
            yield _save_metrics(job, documents.finish(rank_slice))
    if documents:
        yield _save_metrics(job, documents.finish_divided(processes))
    _merge_across_processes(job, accumulators)


def evaluate_in_order(
    job: Job,
    documents: DocumentBuffer,
    convert: Callable[[DocumentTable], Iterable[tuple[int, T]]],
    only_on_first: bool = False,
    counts: str = "indices",
) -> Iterator[tuple[int, T]]:
    """`evaluate`, for a caller that wants a value for every document.

    `convert` gives each value with its document's index, or if `counts` is "rows", with its row's number.
    One process gets them as they are finished. Several hold their own, and exchange them at the end.
    """
    found = (each for table in evaluate(job, documents=documents) for each in convert(table))
    if job.processes.world_size == 1:
        yield from found
        return
    gathered = (job.processes.gather_to_first if only_on_first else job.processes.gather)(list(found))
    renumber = job.totals.corpus.numbering(counts)
    for index, value in sorted(chain.from_iterable(gathered), key=itemgetter(0)):
        yield renumber(index), value


def evaluate_all(job: Job, accumulators: Sequence[Accumulator] = ()) -> None:
    """`evaluate`, for a caller that takes no documents."""
    for _ in evaluate(job, accumulators):
        pass


@contextmanager
def start_jobs(
    corpus: Corpus,
    runs: Sequence[Run],
    distributed: bool = False,
    progress: bool = False,
    store: RunStore | None = None,
    splits_jobs_documents: bool = False,
) -> Iterator[list[Job]]:
    """A job for each run. They share one reading of the corpus, so they must be evaluated in step.

    With `splits_jobs_documents`, a long document may be divided between runs that will be merged.
    """
    engines, store = [engine for run in runs for engine in run.engines], store or RunStore()
    with ExitStack() as stack:
        for engine in engines:
            stack.enter_context(engine.session(distributed))
        idle_pass = next(filter(None, (engine.idle_pass for engine in engines)), None)
        if idle_pass and len(engines) > 1:
            raise PplError(
                "A sharded model cannot be compared live. Score each model by itself, and compare the saved runs."
            )
        stack.enter_context(_rare_full_collections())
        processes = stack.enter_context(join_processes(distributed, idle_pass))
        is_shown = progress and processes.rank == 0
        bar = stack.enter_context(Progress(is_shown, corpus.estimated_size, processes.world_size, len(runs)))
        for engine in engines:
            engine.show_status = bar.show
        source = corpus.source
        about = corpus.listing, source.reading, source.shard, [run.rules for run in runs]
        if any(theirs != about for theirs in processes.gather(about)):
            raise different_texts_error()
        chunks = stack.enter_context(store.open(corpus, processes))
        streams = fan_out(divide(chunks, splits_jobs_documents), len(runs))
        try:
            yield [
                Job(run, own, Totals(run, corpus), processes, store, bar)
                for run, own in zip(runs, streams, strict=True)
            ]
        except MemoryError:
            raise PplError(
                "Out of memory while reading or tokenizing. A document takes about 15 times its size, "
                f"so split the largest, or do not {option('join')} them."
            ) from None


@contextmanager
def _rare_full_collections() -> Iterator[None]:
    """Make full garbage collections rare. Long-lived documents would cause one every 30,000 or so.

    With torch's million objects that stops the host for a third of a second each time, and the device with it.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, max(old, _FULL_COLLECTION_INTERVAL))
    try:
        yield
    finally:
        if old < _FULL_COLLECTION_INTERVAL:
            gc.set_threshold(young, middle, old)


def _save_metrics(job: Job, table: DocumentTable) -> DocumentTable:
    job.store.save_metrics(job.run, table.chunks, table.metrics)
    return table


def read_together(
    corpus: Corpus, distributed: bool, visit: Callable[[RankSlice], T], shards: Sequence[int] | None = None
) -> list[T]:
    """Read the corpus without scoring it, each process its own part. All get `visit` of every slice, in order."""
    with join_processes(distributed) as processes:
        corpus.divide(processes.rank, processes.world_size, shards)
        slices = divide(corpus.chunks(), splits_jobs_documents=False)
        gathered = processes.gather([((each.chunk.number, each.start), visit(each)) for each in slices])
        complete_ledger(corpus, processes)
    return [value for _, value in sorted(chain.from_iterable(gathered), key=itemgetter(0))]


def complete_ledger(corpus: Corpus, processes: Processes) -> Ledger:
    """Give every process the tallies of all files, once each has read its own."""
    ledger = corpus.ledger
    if not ledger.is_complete:
        for theirs in processes.gather(ledger):
            if theirs is not ledger:
                ledger.merge(theirs)
        ledger.is_complete = True
    return ledger


def _merge_across_processes(job: Job, accumulators: Sequence[Accumulator]) -> None:
    ledger = complete_ledger(job.totals.corpus, job.processes)
    for accumulator in accumulators:
        accumulator.place(ledger)
    for rank, (theirs, warnings) in enumerate(job.processes.gather((accumulators, recorded_warnings()))):
        record_warnings(warnings)
        if rank != job.processes.rank:
            for accumulator, other in zip(accumulators, theirs, strict=True):
                accumulator.merge(other)
