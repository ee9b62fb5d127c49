"""One self-contained HTML page about a run."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from ppl.comparison import Comparison
from ppl.errors import PplError
from ppl.report.findings import Findings
from ppl.report.rendering import render
from ppl.report.watcher import PageWatcher
from ppl.results import Result
from ppl.scoring.track import Track

MOST_BYTES = 5_000_000


class Page:
    """Made before the run, whose tracks it watches. Two saved runs are compared with no track."""

    def __init__(
        self, path: str | PathLike[str], tracks: Sequence[Track], out: str | PathLike[str] | None = None
    ) -> None:
        self._path = Path(path)
        self._tracks = tracks
        self._check_path(out)
        for track in tracks:
            bos = None if track.planner.rules.bos == "never" else track.planner.bos
            track.statistics = True
            track.totals.watchers.append(PageWatcher(len(track.loop.models), len(tracks) > 1, bos))

    def write_score(self, result: Result) -> None:
        self._write([result], None)

    def write_comparison(self, comparison: Comparison) -> None:
        self._write([comparison.base, comparison.other], comparison)

    def _write(self, results: list[Result], comparison: Comparison | None) -> None:
        findings = Findings(self._tracks) if self._tracks else None
        whole = findings is not None and findings.has_whole_text
        html = render(results, comparison, findings, whole)
        if len(html) >= MOST_BYTES:
            # A short text can still have a token for every byte.
            html = render(results, comparison, findings, whole=False)
        with self._writing():
            self._path.write_bytes(html)

    def _check_path(self, out: str | PathLike[str] | None) -> None:
        """It changes nothing there, since the run may yet fail."""
        with self._writing():
            try:
                self._path.open("r+b", buffering=0).close()
            except FileNotFoundError:
                folder = self._path.parent.resolve()
                # The run makes its own folder, and those above it.
                if folder.exists() or out is None or not Path(out).resolve().is_relative_to(folder):
                    tempfile.TemporaryFile(dir=folder).close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise PplError(
                f'The page cannot be written to "{self._path}": {cause}. '
                "Give --html a file in a folder that exists and that you may write to."
            ) from error
