"""The progress bar, on standard error."""

import time
from collections.abc import Callable

from rich import progress
from rich.console import Console

from ppl.analysis.totals import Totals
from ppl.results import exp
from ppl.scoring.token_table import TokenTable

# Where standard error is a log file, a line this often stands in for the bar.
_LOG_SECONDS = 30


class Progress:
    """Shows how much of the corpus is scored, how fast, and the perplexity so far."""

    def __init__(self, enabled: bool, corpus_size: Callable[[], float | None], processes: int) -> None:
        self._corpus_size, self._processes = corpus_size, processes
        self._console = Console(stderr=True, highlight=False)
        self._logs = enabled and not self._console.is_terminal
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=24),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left"),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=not enabled or self._logs,
        )
        self._task = self._bar.add_task("tokenizing", total=None)
        self._done = self._new_tokens = 0.0
        self._started = self._logged = time.monotonic()

    def __enter__(self) -> "Progress":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, size: float, scores: TokenTable, is_new: bool) -> None:
        """`size` bytes of the corpus are done. Figures that were saved earlier do not count toward the speed."""
        self._done += size
        self._new_tokens += is_new * int(scores["tokens"].sum())

    def show(self, totals: Totals) -> None:
        """`totals` are those of the model that is being scored."""
        if not totals.tokens:
            return
        now, done, total = time.monotonic(), self._done, self._corpus_size()
        speed = self._processes * self._new_tokens / max(now - self._started, 1e-9)
        status = f"{speed:,.0f} tokens/s  perplexity {exp(totals.nll / totals.tokens):.5g}"
        self._bar.update(self._task, completed=done, total=total, description=status)
        if self._logs and now - self._logged >= _LOG_SECONDS:
            self._logged = now
            seconds = self._bar.tasks[0].time_remaining
            share = f"{done / total:.0%}  " if total else ""
            left = "" if seconds is None else f"  {seconds:,.0f} s left"
            self._console.print(share + status + left, markup=False)
