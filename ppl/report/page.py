"""One self-contained HTML page about a run."""

from collections.abc import Sequence
from os import PathLike

from ppl.comparison import Comparison
from ppl.report.findings import Findings
from ppl.report.gathering import PageNotes
from ppl.report.outputs import PageFile
from ppl.report.rendering import render
from ppl.results import Result
from ppl.scoring.run import Run

MOST_BYTES = 5_000_000


class Page:
    """A page to write once its notes are complete. A page on two saved runs has no runs."""

    def __init__(
        self, path: str | PathLike[str], runs: Sequence[Run], out: str | PathLike[str] | None = None
    ) -> None:
        self._file = PageFile(path, out)
        self._runs = runs
        self.notes = PageNotes(runs)

    def write(self, outcome: Result | Comparison) -> None:
        comparison = outcome if isinstance(outcome, Comparison) else None
        results = [outcome] if isinstance(outcome, Result) else [outcome.base, outcome.other]
        findings = Findings(self._runs, self.notes) if self._runs else None
        whole = findings is not None and findings.has_whole_text
        html = render(results, comparison, findings, whole)
        if len(html) >= MOST_BYTES:
            # A short text can still have a token for every byte.
            html = render(results, comparison, findings, whole=False)
        self._file.save(html, outcome)
