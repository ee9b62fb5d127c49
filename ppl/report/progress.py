"""The progress bar, on standard error."""

import time
from types import TracebackType

from rich import progress
from rich.console import Console

from ppl.core.intervals import exp
from ppl.scoring.figures import Tally

# Where standard error is a log file, a line this often stands in for the bar.
_LOG_SECONDS = 30


class Progress:
    def __init__(self, enabled: bool) -> None:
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
        self._tokens = 0
        self._started = self._logged = time.monotonic()

    def __enter__(self) -> "Progress":
        self._bar.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def count(self, tokens: int) -> None:
        """Tokens scored now, as opposed to found in a saved run."""
        self._tokens += tokens

    def show(self, done: float, total: float | None, tally: Tally) -> None:
        if not tally.tokens:
            return
        now = time.monotonic()
        speed = self._tokens / max(now - self._started, 1e-9)
        status = f"{speed:,.0f} tokens/s  perplexity {exp(tally.nll / tally.tokens):.5g}"
        self._bar.update(self._task, completed=done, total=total, description=status)
        if self._logs and now - self._logged >= _LOG_SECONDS:
            self._logged = now
            left = self._bar.tasks[0].time_remaining
            share = f"{done / total:.0%}  " if total else ""
            self._console.print(
                share + status + ("" if left is None else f"  {left:,.0f} s left"), markup=False
            )
