"""Take a corpus through the flow to a result or a comparison, with its run folder and its page."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike

from ppl.analysis.collector import Collector
from ppl.analysis.differences import Differences
from ppl.analysis.totals import Evaluation
from ppl.api.flow import Job, flow, started, to_end
from ppl.comparison import Comparison
from ppl.core.options import Options
from ppl.errors import PageError, PplError, option
from ppl.inputs.corpus import Corpus
from ppl.results import Result
from ppl.scoring.track import Track

Location = str | PathLike[str]


@dataclass(frozen=True)
class Outputs:
    """What a run writes. The fields are the keywords of `perplexity` and `compare`."""

    out: Location | None = None
    save_tokens: bool = False
    html: Location | None = None

    def __post_init__(self) -> None:
        if self.save_tokens and self.out is None:
            raise PplError(
                f"{option('save_tokens')} needs a folder to save them in. Give one with {option('out')}."
            )


def run(corpus: Corpus, tracks: Sequence[Track], options: Options, outputs: Outputs) -> Result | Comparison:
    """One model gives a result, and two give a comparison."""
    if outputs.save_tokens or outputs.html is not None:
        tracks = [replace(track, statistics=True) for track in tracks]
    page = None
    if outputs.html is not None:
        # Imported late, like the run folder: matplotlib and pyarrow would slow every start.
        from ppl.report.page import Page

        page = Page(outputs.html, tracks, outputs.out)
    with started(corpus, tracks, options.distributed, options.progress) as job:
        outcome = _outcome(job, outputs, [] if page is None else [page.collector])
    if page is not None and job.team.rank == 0:
        try:
            page.write(outcome)
        except PplError as error:
            raise PageError(str(error), outcome) from error
    return outcome


def _outcome(job: Job, outputs: Outputs, collectors: list[Collector]) -> Result | Comparison:
    is_comparison = sum(len(track.loaded) for track in job.tracks) > 1
    differences = Differences(other=1)
    evaluate = partial(flow, job, [differences, *collectors], by_document=is_comparison)

    def conclude(evaluation: Evaluation) -> Result | Comparison:
        evaluation.warn()
        return differences.comparison(evaluation) if is_comparison else evaluation.results()[0]

    if outputs.out is None:
        return conclude(to_end(evaluate()))
    from ppl.storage.folder import RunFolder

    folder = RunFolder(outputs.out, job.tracks, outputs.save_tokens)
    with folder.claimed(job.team) as parts:
        job.corpus.checks.append(folder.check_unit)
        if parts is not None:
            evaluation = to_end(evaluate(parts))
            outcome = conclude(evaluation)
            if job.team.rank == 0:
                folder.merge(parts, job.corpus, evaluation.results(), outcome.to_dict())
            job.team.gather(None)
            return outcome
        # A complete folder no longer has each token's figures, so a page needs them scored again.
        if collectors:
            to_end(evaluate())
        else:
            job.corpus.read_through()
        return folder.stored_outcome(job.corpus)
