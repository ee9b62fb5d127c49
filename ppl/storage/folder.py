"""A run's folder: claim it, refuse another run's, and merge its parts at the end."""

import math
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ppl.comparison import Comparison
from ppl.errors import PplError, option
from ppl.inputs.corpus import Corpus, Unit
from ppl.model.identity import identity
from ppl.results import Result
from ppl.scoring.team import Team
from ppl.scoring.track import Track
from ppl.storage import files
from ppl.storage.earlier_runs import EarlierReading
from ppl.storage.integrity import read_result
from ppl.storage.manifest import DEFAULT_RULES, Manifest, is_of_earlier_rules
from ppl.storage.overwriting import COMPARISON, check_folder, run_names
from ppl.storage.parts import Parts, another_input
from ppl.storage.reference import NewReference
from ppl.storage.tables import writing_tables
from ppl.tokenizing.ids import added_tokens

_LOCK = ".lock"


class RunFolder:
    """The folder in which these tracks' run is saved."""

    def __init__(
        self,
        path: str | PathLike[str],
        tracks: Sequence[Track],
        save_tokens: bool,
        reference: NewReference | None = None,
        is_temporary: bool = False,
    ) -> None:
        """Nothing is resumed in a temporary folder, so it does without the slow digest of each model's weights."""
        self.path = Path(path)
        self._tracks = tracks
        self._save_tokens = save_tokens
        self._reference = reference
        self._scratch = self.path / files.PARTS
        # If an earlier version began the run: how it read each track's text, and how far it came.
        self._earlier: list[EarlierReading] = []
        self._last_earlier_unit: float = -1
        self._manifest = Manifest(
            [_settings(track, with_weights=not is_temporary) for track in tracks],
            tracks[0].statistics,
            reference=None if reference is None else {},
        )
        models = sum(len(track.loaded) for track in tracks)
        self._sides = [self.path] if models == 1 else [self.path / side for side in files.SIDES]
        self._names = run_names(reference is not None, path) if models == 1 else COMPARISON

    @contextmanager
    def claimed(self, team: Team) -> Iterator[Parts | None]:
        """The run's parts, or None if it is complete. The first process holds the lock for all."""
        with ExitStack() as stack:
            is_new = False
            if team.rank == 0:
                stack.enter_context(self._locked())
                if is_new := not (self.path / files.MANIFEST).exists():
                    replace(self._manifest, mark=secrets.token_hex(4)).write(self.path, self.path)
            team.gather(None)
            if not (self.path / files.MANIFEST).exists():
                raise PplError(
                    f'Process {team.rank} cannot see "{self.path}". Use a folder that all machines share.'
                )
            is_complete = (self.path / files.RESULT).exists()
            stored = Manifest.read(self.path)
            self._refuse_another_run(stored, is_complete)
            parts = None if is_complete else Parts(self.path, stored.mark, self._tracks)
            self._last_earlier_unit = math.inf if parts is None else parts.last_begun
            # No process writes until all have seen what was there.
            team.gather(None)
            try:
                yield parts
            except Exception:
                # A new run that fails before it has scored anything leaves the folder free for another.
                if is_new and team.size == 1 and parts is not None and not parts.has_saved:
                    shutil.rmtree(self._scratch, ignore_errors=True)
                    if self._reference is not None:
                        shutil.rmtree(self.path / files.REFERENCE, ignore_errors=True)
                    (self.path / files.MANIFEST).unlink()
                raise

    def check_unit(self, unit: Unit) -> None:
        """Figures that an earlier version got from other ids or windows are never mixed in or passed on."""
        for earlier in self._earlier if unit.number <= self._last_earlier_unit else ():
            if document := earlier.misread(unit.documents):
                raise PplError(
                    f'"{self.path}" was saved by an earlier version, which misread {document.name}: it now gets '
                    f"other token ids or windows. Score the text again into another {option('out')} folder."
                )

    def stored_outcome(self, corpus: Corpus) -> Result | Comparison:
        """What a complete run found, if `corpus`, which has been read to its end, was its input."""
        if Manifest.read(self.path).input != corpus.digest:
            raise another_input(self.path)
        tables = (side / name for side in self._sides for name in (files.DOCUMENTS, files.BLOCKS))
        if lost := next((path for path in tables if not path.is_file()), None):
            raise PplError(
                f'"{lost}" is missing. Restore it, or delete "{self.path / files.RESULT}" and run the same command '
                "again, which scores the text afresh."
            )
        # A run that was killed just after writing its result has left its parts behind.
        shutil.rmtree(self._scratch, ignore_errors=True)
        figures = read_result(self.path, self._save_tokens)
        with files.reading(self.path):
            return Result.from_dict(figures) if len(self._sides) == 1 else Comparison.from_dict(figures)

    def merge(self, parts: Parts, corpus: Corpus, results: Sequence[Result], outcome: dict[str, Any]) -> None:
        """result.json comes last, so a folder that has it is whole."""
        self._write_tables(parts, corpus.unit_count, [outcome, *(each.to_dict() for each in results)])
        stored = Manifest.read(self.path)
        if stored.input not in (None, corpus.digest) and not self._save_tokens:
            # A complete run's result was deleted, and this text has replaced its other tables.
            for side in self._sides:
                (side / files.TOKENS).unlink(missing_ok=True)
        manifest = replace(self._manifest, input=corpus.digest, mark=stored.mark)
        if self._reference is not None:
            manifest = replace(manifest, reference=self._reference.write(self.path))
        if len(self._sides) > 1:
            own = [track | {"models": [model]} for track in manifest.tracks for model in track["models"]]
            for side, track, result in zip(self._sides, own, results, strict=True):
                replace(manifest, tracks=[track]).write(side, self._scratch)
                files.write_json(side / files.RESULT, result.to_dict(), self._scratch)
        manifest.write(self.path, self._scratch)
        files.write_json(self.path / files.RESULT, outcome, self._scratch)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _write_tables(self, parts: Parts, units: int, results: list[dict[str, Any]]) -> None:
        encoders = [each.tokenizer.encoder_if_any for track in self._tracks for each in track.loaded]
        with ExitStack() as stack:
            sides = [
                stack.enter_context(
                    writing_tables(
                        side,
                        self._scratch,
                        self._save_tokens,
                        encoder.token_text if encoder else None,
                        results,
                    )
                )
                for side, encoder in zip(self._sides, encoders, strict=True)
            ]
            for number in range(units):
                documents, saved = parts.finished(number)
                models = [(work, model) for work in saved for model in range(work.models)]
                for tables, (work, model) in zip(sides, models, strict=True):
                    tables.add(documents, (figures.of_model(model) for figures in work.figures(work.windows)))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        lock = FileLock(self.path / _LOCK)
        with files.writing_in(self.path):
            # Again, since the folder may have changed while the models were loaded.
            if self.path.exists():
                check_folder(self.path, self._names)
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=0)
            except Timeout:
                raise PplError(
                    f'Another run is using "{self.path}". Wait for it to end, or choose another '
                    f"{option('out')} folder. If that run was killed on a file system without locks, "
                    f'delete "{self.path / _LOCK}".'
                ) from None
        try:
            yield
        finally:
            lock.release()

    def _refuse_another_run(self, stored: Manifest, is_complete: bool) -> None:
        with files.reading(self.path / files.MANIFEST):
            self._accept_earlier_readings(stored)
            differences = list(dict.fromkeys(stored.differences(self._manifest)))
        if self._reference is not None and stored.reference is None:
            differences.append("no reference")
        elif self._reference is None and stored.reference is not None and not is_complete:
            differences.append(option("save_reference", True))
        if is_complete:
            if self._save_tokens and not (self._sides[0] / files.TOKENS).exists():
                differences.append("no saved tokens")
        elif stored.statistics != self._manifest.statistics:
            tokens, page = option("save_tokens"), option("html")
            differences.append(f"{tokens} or {page}" if stored.statistics else f"neither {tokens} nor {page}")
        if differences:
            corrected = " If this is the same command, an earlier version misread the model or its tokenizer."
            raise PplError(
                f'"{self.path}" holds a run with {" and ".join(differences)}. '
                f"Use the same command to resume it, or choose another {option('out')} folder."
                + corrected
                * bool(self._earlier)
            )
        if not is_complete:
            with files.writing_in(self.path):
                self._scratch.mkdir(exist_ok=True)

    def _accept_earlier_readings(self, stored: Manifest) -> None:
        """Their tokenizers' digests are let pass, and `check_unit` compares the ids themselves."""
        for track, settings in zip(self._tracks, stored.tracks, strict=False):
            if is_of_earlier_rules(settings):
                self._earlier.append(EarlierReading(track, settings, stored.format))
                if self._earlier[-1].encoder:
                    settings["tokenizer"][0] = track.tokenizer.encoder.digest


def _settings(track: Track, with_weights: bool) -> dict[str, Any]:
    """What must not change while a run is resumed."""
    rules, encoder = track.rules, track.tokenizer.encoder_if_any
    return {
        "protocol": rules.protocol.name,
        "window": rules.window,
        "stride": rules.stride,
        "bos": rules.bos,
        "special_tokens": rules.changed_reading,
        **{name: getattr(rules, name) for name in DEFAULT_RULES},
        "tokenizer": encoder and [encoder.digest, encoder.adds_bos, encoder.prefix],
        "added": [] if encoder is None else [id for ids in added_tokens(encoder, rules) for id in ids],
        "models": [identity(model, with_weights) for model in track.models],
    }
