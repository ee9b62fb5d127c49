"""One self-contained HTML page about a run."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

from ppl.comparison import Comparison
from ppl.errors import PplError, option
from ppl.report.findings import Findings
from ppl.report.gathering import PageCollector
from ppl.report.rendering import render
from ppl.results import Result
from ppl.scoring.track import Track
from ppl.storage.files import replacing

MOST_BYTES = 5_000_000


class Page:
    """A page to write once its collector has seen the run. A page on two saved runs has no tracks."""

    def __init__(
        self, path: str | PathLike[str], tracks: Sequence[Track], out: str | PathLike[str] | None = None
    ) -> None:
        self._path = Path(path)
        self._tracks = tracks
        self._check_path(out)
        self.collector = PageCollector(tracks)

    def write(self, outcome: Result | Comparison) -> None:
        comparison = outcome if isinstance(outcome, Comparison) else None
        results = [outcome] if isinstance(outcome, Result) else [outcome.base, outcome.other]
        findings = Findings(self._tracks, self.collector) if self._tracks else None
        whole = findings is not None and findings.has_whole_text
        html = render(results, comparison, findings, whole)
        if len(html) >= MOST_BYTES:
            # A short text can still have a token for every byte.
            html = render(results, comparison, findings, whole=False)
        self.save(html)

    def save(self, html: bytes) -> None:
        path = self._path.resolve()
        # A device or a pipe, such as /dev/stdout, cannot be replaced.
        is_special = self._path.exists() and not self._path.is_file()
        with self._writing(), self._path.open("wb") if is_special else replacing(path, path.parent) as file:
            file.write(html)

    def _check_path(self, out: str | PathLike[str] | None) -> None:
        """Fail before the run rather than after it, and without changing what is at the path."""
        with self._writing():
            with suppress(FileNotFoundError):
                self._path.open("r+b", buffering=0).close()
            folder = self._path.resolve().parent
            # The run makes its own folder, and those above it.
            is_made_later = (
                not folder.exists() and out is not None and Path(out).resolve().is_relative_to(folder)
            )
            if not is_made_later and (self._path.is_file() or not self._path.exists()):
                tempfile.TemporaryFile(dir=folder).close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise PplError(
                f'The page cannot be written to "{self._path}": {cause}. '
                f"Give {option('html')} a file in a folder that exists, has room, and that you may write to."
            ) from error
