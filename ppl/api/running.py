"""Take a corpus through the flow to a result or a comparison, with its run folder and its page."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from os import PathLike
from typing import TYPE_CHECKING

from ppl.analysis.breakdowns import Groups, Positions
from ppl.analysis.collector import Collector
from ppl.analysis.differences import Differences
from ppl.analysis.own_ids import OwnIdsCheck
from ppl.analysis.totals import Evaluation
from ppl.api.flow import Job, flow, started, to_end
from ppl.comparison import Comparison
from ppl.core.options import Options
from ppl.errors import PplError, option, recorded_warnings, recording_warnings
from ppl.inputs.corpus import Corpus
from ppl.results import Result
from ppl.scoring.run import Run
from ppl.storage.states import StatesWriter

if TYPE_CHECKING:
    from ppl.storage.parts import Parts
    from ppl.storage.reference import NewReference

Location = str | PathLike[str]


@dataclass(frozen=True)
class Outputs:
    """What a run gives and writes. The fields are the keywords of `perplexity` and `compare`."""

    out: Location | None = None
    save_tokens: bool = False
    html: Location | None = None
    by_position: bool = False
    # What `save_reference` has prepared.
    reference: "NewReference | None" = None
    # Whether `out` is deleted when the call ends.
    is_temporary: bool = False

    def __post_init__(self) -> None:
        if self.save_tokens and self.out is None:
            raise PplError(
                f"{option('save_tokens')} needs a folder to save them in. Give one with {option('out')}."
            )


@recording_warnings()
def score_corpus(
    corpus: Corpus, runs: Sequence[Run], options: Options, outputs: Outputs
) -> Result | Comparison:
    """One model gives a result, and two give a comparison."""
    if outputs.save_tokens or outputs.html is not None:
        runs = [replace(run, statistics=True) for run in runs]
    page = None
    if outputs.html is not None:
        # Imported late, like the run folder: matplotlib and pyarrow would slow every start.
        from ppl.report.page import Page

        page = Page(outputs.html, runs, outputs.out)
    with started(corpus, runs, options.distributed, options.progress) as job:
        outcome = _outcome(job, outputs, [] if page is None else [page.collector])
    if page is not None and job.processes.rank == 0:
        page.write(outcome)
    return outcome


def _outcome(job: Job, outputs: Outputs, collectors: list[Collector]) -> Result | Comparison:
    models = sum(len(run.loaded) for run in job.runs)
    differences = Differences(other=1)
    breakdowns: list[Groups | Positions] = [Groups()] if job.corpus.group_by else []
    breakdowns += [Positions(models)] if outputs.by_position else []

    own_ids = OwnIdsCheck(job.runs[0])
    job.corpus.checks.append(own_ids)

    def evaluate(parts: "Parts | None" = None) -> Evaluation:
        every = [*[differences] * (models > 1), *breakdowns, *collectors]
        evaluation = to_end(flow(job, every, parts, by_document=models > 1 or bool(collectors)))
        for breakdown in breakdowns:
            evaluation = breakdown.added_to(evaluation)
        return evaluation

    def conclude(evaluation: Evaluation) -> Result | Comparison:
        evaluation.warn()
        return with_findings(differences.comparison(evaluation) if models > 1 else evaluation.result(0))

    def with_findings(outcome: Result | Comparison) -> Result | Comparison:
        if isinstance(outcome, Comparison):
            outcome = replace(outcome, has_other_ids=own_ids.has_failed)
        return outcome.with_warnings(recorded_warnings())

    if outputs.out is None:
        return conclude(evaluate())
    from ppl.storage import stored_breakdowns
    from ppl.storage.folder import RunFolder

    folder = RunFolder(outputs.out, job.runs, outputs.save_tokens, outputs.reference, outputs.is_temporary)
    with folder.claimed(job.processes) as parts:
        job.corpus.checks.append(folder.check_chunk)
        if parts is not None:
            parts.by_token = bool(breakdowns)
            with nullcontext() if outputs.reference is None else StatesWriter(folder.path) as parts.states:
                evaluation = evaluate(parts)
            # Every process has saved its states before the first marks the run complete.
            job.processes.gather(None)
            outcome = conclude(evaluation)
            if job.processes.rank == 0:
                results = [outcome] if isinstance(outcome, Result) else [outcome.base, outcome.other]
                folder.merge(parts, job.corpus, results, outcome.to_dict())
            job.processes.gather(None)
            return outcome
        # A complete folder no longer has each token's figures. A page or a new breakdown needs them scored again.
        if not stored_breakdowns.are_saved(folder.path, job.corpus.group_by, outputs.by_position):
            outcome = conclude(evaluate())
            folder.stored_outcome(job.corpus)
            return outcome
        if collectors:
            evaluate()
        else:
            job.corpus.read_through()
        stored = folder.stored_outcome(job.corpus)
        stored_breakdowns.check_groups(folder.path, stored, job.corpus)
        return with_findings(stored)
