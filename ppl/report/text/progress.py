"""The progress bar, on standard error."""

import time
from collections.abc import Callable

from rich import progress
from rich.console import Console

from ppl.analysis.totals import Totals
from ppl.inputs.ledger import WHOLE
from ppl.results.values import exp
from ppl.scoring.token_table import TokenTable
from ppl.scoring.windows import Windows

# Where standard error is a log file, a line this often stands in for the bar.
_LOG_SECONDS = 30


class Progress:
    """Shows how much of the corpus is scored, how fast, and the perplexity so far."""

    def __init__(
        self, enabled: bool, corpus_size: Callable[[], float | None], processes: int, runs: int
    ) -> None:
        self._corpus_size, self._processes, self._runs = corpus_size, processes, runs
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

    def begin(self, windows: Windows) -> None:
        """Its saved windows are done, and do not count toward the speed."""
        self._done += windows.size * (1 - len(windows.todo) / max(len(windows.own), 1)) / self._runs

    def update(self, windows: Windows, tokens: TokenTable, totals: Totals) -> None:
        if tokens["window"][0] in windows.todo:
            self._done += windows.size * len(tokens.window_numbers()) / len(windows.own) / self._runs
            self._new_tokens += int(tokens["tokens"].sum())
        sums = totals.unplaced[WHOLE, len(totals.run.models) - 1]
        speed = self._processes * self._new_tokens / max(time.monotonic() - self._started, 1e-9)
        self.show(f"{speed:,.0f} tokens/s  perplexity {exp(sums.nll / sums.tokens):.5g}")

    def show(self, status: str) -> None:
        now, done, total = time.monotonic(), self._done, self._corpus_size()
        self._bar.update(self._task, completed=done, total=total, description=status)
        if self._logs and now - self._logged >= _LOG_SECONDS:
            self._logged = now
            seconds = self._bar.tasks[0].time_remaining
            share = f"{done / total:.0%}  " if total else ""
            left = "" if seconds is None else f"  {seconds:,.0f} s left"
            self._console.print(share + status + left, markup=False)
