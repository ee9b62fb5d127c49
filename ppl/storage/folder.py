"""A run's folder: claim it, refuse another run's, and merge its parts at the end."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ppl.errors import PplError
from ppl.inputs.corpus import Corpus
from ppl.results import Result
from ppl.scoring.figures import Scores
from ppl.scoring.team import Team
from ppl.scoring.track import Track
from ppl.storage import files
from ppl.storage.manifest import Manifest
from ppl.storage.parts import Parts, another_input
from ppl.storage.tables import writing_tables

_LOCK = ".lock"
_OUTPUTS = (files.RESULT, files.DOCUMENTS, files.BLOCKS, files.TOKENS, files.PARTS, *files.SIDES)
# As a Path writes one, with a single slash. A scheme of one letter is a Windows drive.
_URL = re.compile(r"[a-z][a-z0-9]+:/")


class Folder:
    def __init__(self, path: str | PathLike[str], tracks: Sequence[Track], save_tokens: bool) -> None:
        self.path = Path(path)
        if _URL.match(self.path.as_posix()):
            raise PplError(
                "--out is a URL, and a run is saved only in a folder. Give a local or mounted one."
            )
        self._tracks = tracks
        self._save_tokens = save_tokens
        self._scratch = self.path / files.PARTS
        self._manifest = Manifest([track.settings() for track in tracks], tracks[0].statistics)
        models = sum(len(track.loop.models) for track in tracks)
        self._sides = [self.path] if models == 1 else [self.path / side for side in files.SIDES]

    @contextmanager
    def claimed(self, team: Team) -> Iterator[Parts | None]:
        """The run's parts, or None if it is complete. The first process holds the lock for all."""
        with ExitStack() as stack:
            if team.rank == 0:
                stack.enter_context(self._locked())
                if not (self.path / files.MANIFEST).exists():
                    stack.enter_context(self._begun(is_alone=team.size == 1))
            team.gather(None)
            if not (self.path / files.MANIFEST).exists():
                raise PplError(
                    f'Process {team.rank} cannot see "{self.path}". Use a folder that all machines share.'
                )
            is_complete = (self.path / files.RESULT).exists()
            self._refuse_another_run(is_complete)
            parts = None if is_complete else Parts(self.path, len(self._tracks))
            # No process writes until all have seen what was there.
            team.gather(None)
            yield parts

    def stored_outcome(self, corpus: Corpus) -> dict[str, Any]:
        """What a complete run found, if `corpus`, which has been read to its end, was its input."""
        if Manifest.read(self.path).input != corpus.digest:
            raise another_input(self.path)
        # A run may have been killed between its last file and this.
        shutil.rmtree(self._scratch, ignore_errors=True)
        return files.read_json(self.path / files.RESULT)

    def merge(self, parts: Parts, corpus: Corpus, results: Sequence[Result], outcome: dict[str, Any]) -> None:
        """result.json comes last, so a folder that has it is whole."""
        self._write_tables(parts, corpus.unit_count)
        manifest = replace(self._manifest, input=corpus.digest)
        if len(self._sides) > 1:
            own = [track | {"models": [model]} for track in manifest.tracks for model in track["models"]]
            for side, track, result in zip(self._sides, own, results, strict=True):
                replace(manifest, tracks=[track]).write(side, self._scratch)
                files.write_json(side / files.RESULT, result.to_dict(), self._scratch)
        manifest.write(self.path, self._scratch)
        files.write_json(self.path / files.RESULT, outcome, self._scratch)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _write_tables(self, parts: Parts, units: int) -> None:
        encoders = [model.encoder_if_any() for track in self._tracks for model in track.loop.models]
        with ExitStack() as stack:
            sides = [
                stack.enter_context(
                    writing_tables(
                        side, self._scratch, self._save_tokens, encoder.token_text if encoder else None
                    )
                )
                for side, encoder in zip(self._sides, encoders, strict=True)
            ]
            for number in range(units):
                documents, by_track = parts.finished(number)
                for tables, scores in zip(sides, self._by_model(by_track), strict=True):
                    tables.add(documents, scores)

    def _by_model(self, by_track: list[Scores]) -> list[Scores]:
        return by_track if len(by_track) == len(self._sides) else [by_track[0].of_base(), by_track[0]]

    @contextmanager
    def _locked(self) -> Iterator[None]:
        lock = FileLock(self.path / _LOCK)
        with files.writing_in(self.path):
            self._refuse_foreign_files()
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=0)
            except Timeout:
                raise PplError(
                    f'Another run is using "{self.path}". Wait for it to end, or choose another --out folder.'
                ) from None
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def _begun(self, is_alone: bool) -> Iterator[None]:
        """A new run that fails before it has scored anything leaves the folder free for another."""
        self._manifest.write(self.path, self.path)
        try:
            yield
        except Exception:
            if is_alone and not any(track.totals.tally.tokens for track in self._tracks):
                shutil.rmtree(self._scratch, ignore_errors=True)
                (self.path / files.MANIFEST).unlink()
            raise

    def _refuse_foreign_files(self) -> None:
        taken = [name for name in _OUTPUTS if (self.path / name).exists()]
        if taken and not (self.path / files.MANIFEST).exists():
            raise PplError(
                f'"{self.path}" holds no run, and its "{taken[0]}" would be overwritten. Choose another --out folder.'
            )

    def _refuse_another_run(self, is_complete: bool) -> None:
        stored = Manifest.read(self.path)
        with files.reading(self.path / files.MANIFEST):
            differences = list(dict.fromkeys(stored.differences(self._manifest)))
        if is_complete:
            if self._save_tokens and not (self._sides[0] / files.TOKENS).exists():
                differences.append("no saved tokens")
        elif stored.statistics != self._manifest.statistics:
            differences.append(
                "--save-tokens or --html" if stored.statistics else "neither --save-tokens nor --html"
            )
        if differences:
            raise PplError(
                f'"{self.path}" holds a run with {" and ".join(differences)}. '
                "Use the same command to resume it, or choose another --out folder."
            )
        if not is_complete:
            with files.writing_in(self.path):
                self._scratch.mkdir(exist_ok=True)
