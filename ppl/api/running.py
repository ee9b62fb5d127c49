"""Score a corpus to a result or a comparison, with its run folder and its page."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, cast

from ppl.analysis.accumulators import Accumulator, Metric
from ppl.analysis.differences import Divergence, compare_totals
from ppl.analysis.documents import DocumentBuffer, DocumentTable
from ppl.analysis.gaps import DocumentGaps
from ppl.analysis.metrics import list_refusals
from ppl.analysis.own_ids import OwnIdsCheck
from ppl.analysis.positions import Positions
from ppl.core.options import Options
from ppl.errors import PplError, option, recorded_warnings, recording_warnings, warn
from ppl.inputs.corpus import Corpus
from ppl.pipeline import Job, complete_ledger, evaluate, start_jobs
from ppl.results.comparison import Comparison
from ppl.results.corpus import Result
from ppl.scoring.run import Run
from ppl.storage.store import Outcome, RunStore

if TYPE_CHECKING:
    from ppl.report.html.notes import PageNotes
    from ppl.storage.reference import NewReference

Location = str | PathLike[str]


@dataclass(frozen=True)
class Outputs:
    """What a run gives and writes. The first four fields are keywords of `perplexity` and `compare`."""

    out: Location | None = None
    save_tokens: bool = False
    html: Location | None = None
    by_position: bool = False
    metrics: Sequence[Metric] = ()
    # What `save_reference` has prepared.
    reference: "NewReference | None" = None
    # Whether `out` is deleted when the call ends.
    is_temporary: bool = False

    @property
    def metric_settings(self) -> dict[str, dict[str, Any]]:
        """The metrics as a manifest records them."""
        return {metric.name: dict(metric.settings) for metric in self.metrics}

    def __post_init__(self) -> None:
        if self.save_tokens and self.out is None:
            raise PplError(
                f"{option('save_tokens')} needs a folder to save them in. Give one with {option('out')}."
            )
        if self.metrics and self.out is None:
            raise PplError(
                "Metrics score each document. Save them with `out`, or get them from `Scorer.documents`."
            )


def score_one(run: Run, texts: Any, options: Options, outputs: Outputs) -> Result:
    corpus = run.corpus(texts, refusals=list_refusals(outputs.metrics))
    return cast(Result, score_corpus(corpus, [run], options, outputs))


@recording_warnings()
def score_corpus(corpus: Corpus, runs: Sequence[Run], options: Options, outputs: Outputs) -> Outcome:
    """Score the corpus to a result for one model, or to a comparison for two."""
    page = None
    if outputs.html is not None:
        # Imported late, like the folder's store: matplotlib and pyarrow would slow every start.
        from ppl.report.html.page import Page

        page = Page(outputs.html, runs, outputs.out)
    store, own_ids = _store(runs, outputs), OwnIdsCheck(runs[0])
    with start_jobs(corpus, runs, options.distributed, options.progress, store, not outputs.metrics) as jobs:
        jobs[0] = replace(jobs[0], slices=own_ids.watch(jobs[0].slices))
        processes = jobs[0].processes
        is_saved = store.has_outcome(outputs.by_position)
        # A complete folder no longer has each token's scores, which a page or a new breakdown needs.
        if page or not is_saved:
            outcome = _score(jobs, outputs, page.notes if page else None)
        else:
            for _ in zip(*(job.slices for job in jobs), strict=True):
                pass
            complete_ledger(corpus, processes)
        if is_saved:
            outcome = store.read_outcome()
        if isinstance(outcome, Comparison):
            outcome = replace(outcome, has_other_ids=any(processes.gather(own_ids.has_failed)))
        outcome = outcome.with_warnings(recorded_warnings())
        totals = None
        if isinstance(outcome, Result) and not (outputs.out is None or outputs.reference or is_saved):
            from ppl.analysis.saved_sums import save_totals

            totals = save_totals(jobs[0].totals, outcome)
        store.finish(outcome, totals)
    if page is not None and isinstance(outcome, Result) and not outcome.tokens:
        warn("This part of the input has nothing to score, so no page is written.")
    elif page is not None and processes.rank == 0:
        page.write(outcome)
    return outcome


def _store(runs: Sequence[Run], outputs: Outputs) -> RunStore:
    if outputs.out is None:
        return RunStore()
    from ppl.storage.folder import FolderStore

    return FolderStore(
        outputs.out,
        runs,
        save_tokens=outputs.save_tokens,
        statistics=outputs.save_tokens or outputs.html is not None,
        reference=outputs.reference,
        is_temporary=outputs.is_temporary,
        metrics=outputs.metric_settings,
    )


def _score(jobs: Sequence[Job], outputs: Outputs, notes: "PageNotes | None") -> Outcome:
    """Evaluate the jobs. Two tokenizers make two, whose documents are put side by side as they are finished."""
    is_pair = sum(len(job.run.models) for job in jobs) > 1
    divergence, gaps = Divergence(), DocumentGaps()
    positions = [Positions(len(job.run.models)) for job in jobs]
    streams = []
    for number, job in enumerate(jobs):
        accumulators: list[Accumulator] = notes.accumulators(number) if notes else []
        if len(job.run.models) > 1:
            accumulators.append(divergence)
        if is_pair and job is jobs[-1]:
            accumulators.append(gaps)
        if outputs.by_position:
            accumulators.append(positions[number])
        wants_documents = is_pair or notes or outputs.metrics
        documents = DocumentBuffer(len(job.run.models), outputs.metrics) if wants_documents else None
        streams.append(evaluate(job, accumulators, documents))
    for table in map(DocumentTable.side_by_side, zip(*streams, strict=True)):
        if not table.documents:
            continue
        if is_pair:
            gaps.add_table(table)
        if notes:
            notes.add_documents(table)
    results = []
    for job, own in zip(jobs, positions, strict=True):
        job.totals.warn()
        for model in range(len(job.run.models)):
            by_position = own.bins(model) if outputs.by_position else None
            results.append(replace(job.totals.result(model), by_position=by_position))
    return compare_totals([job.totals for job in jobs], results, gaps, divergence) if is_pair else results[0]
