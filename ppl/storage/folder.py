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
from ppl.inputs.corpus import Chunk, Corpus
from ppl.model.identity import identity
from ppl.results import Result
from ppl.scoring.processes import Processes
from ppl.scoring.run import Run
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
    """The folder in which these runs' run is saved."""

    def __init__(
        self,
        path: str | PathLike[str],
        runs: Sequence[Run],
        save_tokens: bool,
        reference: NewReference | None = None,
        is_temporary: bool = False,
    ) -> None:
        """Nothing is resumed in a temporary folder, so it does without the slow digest of each model's weights."""
        self.path = Path(path)
        self._runs = runs
        self._save_tokens = save_tokens
        self._reference = reference
        self._scratch = self.path / files.PARTS
        # If an earlier version began the run: how it read each run's text, and how far it came.
        self._earlier: list[EarlierReading] = []
        self._last_earlier_chunk: float = -1
        self._manifest = Manifest(
            [_settings(run, with_weights=not is_temporary) for run in runs],
            runs[0].statistics,
            reference=None if reference is None else {},
        )
        models = sum(len(run.loaded) for run in runs)
        self._sides = [self.path] if models == 1 else [self.path / side for side in files.SIDES]
        self._names = run_names(reference is not None, path) if models == 1 else COMPARISON

    @contextmanager
    def claimed(self, processes: Processes) -> Iterator[Parts | None]:
        """The run's parts, or None if it is complete. The first process holds the lock for all."""
        with ExitStack() as stack:
            is_new = False
            if processes.rank == 0:
                stack.enter_context(self._locked())
                if is_new := not (self.path / files.MANIFEST).exists():
                    replace(self._manifest, mark=secrets.token_hex(4)).write(self.path, self.path)
            processes.gather(None)
            if not (self.path / files.MANIFEST).exists():
                raise PplError(
                    f'Process {processes.rank} cannot see "{self.path}". Use a folder that all machines share.'
                )
            is_complete = (self.path / files.RESULT).exists()
            stored = Manifest.read(self.path)
            self._refuse_another_run(stored, is_complete)
            parts = None if is_complete else Parts(self.path, stored.mark, self._runs)
            self._last_earlier_chunk = math.inf if parts is None else parts.last_begun
            # No process writes until all have seen what was there.
            processes.gather(None)
            try:
                yield parts
            except Exception:
                # A new run that fails before it has scored anything leaves the folder free for another.
                if is_new and processes.world_size == 1 and parts is not None and not parts.has_saved:
                    shutil.rmtree(self._scratch, ignore_errors=True)
                    if self._reference is not None:
                        shutil.rmtree(self.path / files.REFERENCE, ignore_errors=True)
                    (self.path / files.MANIFEST).unlink()
                raise

    def check_chunk(self, chunk: Chunk) -> None:
        """Figures that an earlier version got from other ids or windows are never mixed in or passed on."""
        for earlier in self._earlier if chunk.number <= self._last_earlier_chunk else ():
            if document := earlier.misread(chunk.documents):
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
        self._write_tables(parts, corpus.chunk_count, [outcome, *(each.to_dict() for each in results)])
        stored = Manifest.read(self.path)
        if stored.input not in (None, corpus.digest) and not self._save_tokens:
            # A complete run's result was deleted, and this text has replaced its other tables.
            for side in self._sides:
                (side / files.TOKENS).unlink(missing_ok=True)
        manifest = replace(self._manifest, input=corpus.digest, mark=stored.mark)
        if self._reference is not None:
            manifest = replace(manifest, reference=self._reference.write(self.path))
        if len(self._sides) > 1:
            own = [run | {"models": [model]} for run in manifest.runs for model in run["models"]]
            for side, run, result in zip(self._sides, own, results, strict=True):
                replace(manifest, runs=[run]).write(side, self._scratch)
                files.write_json(side / files.RESULT, result.to_dict(), self._scratch)
        manifest.write(self.path, self._scratch)
        files.write_json(self.path / files.RESULT, outcome, self._scratch)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _write_tables(self, parts: Parts, chunks: int, results: list[dict[str, Any]]) -> None:
        tokenizers = [each.tokenizer.loaded_if_any for run in self._runs for each in run.loaded]
        with ExitStack() as stack:
            sides = [
                stack.enter_context(
                    writing_tables(
                        side,
                        self._scratch,
                        self._save_tokens,
                        tokenizer.token_text if tokenizer else None,
                        results,
                    )
                )
                for side, tokenizer in zip(self._sides, tokenizers, strict=True)
            ]
            for number in range(chunks):
                documents, saved = parts.finished(number)
                models = [(work, model) for work in saved for model in range(work.models)]
                for tables, (work, model) in zip(sides, models, strict=True):
                    tables.add(documents, (figures.of_model(model) for figures in work.scores(work.windows)))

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
        """Their tokenizers' digests are let pass, and `check_chunk` compares the ids themselves."""
        for run, settings in zip(self._runs, stored.runs, strict=False):
            if is_of_earlier_rules(settings):
                self._earlier.append(EarlierReading(run, settings, stored.format))
                if self._earlier[-1].tokenizer:
                    settings["tokenizer"][0] = run.tokenizer.loaded.digest


def _settings(run: Run, with_weights: bool) -> dict[str, Any]:
    """What must not change while a run is resumed."""
    rules, tokenizer = run.rules, run.tokenizer.loaded_if_any
    return {
        "protocol": rules.protocol.name,
        "window": rules.window,
        "stride": rules.stride,
        "bos": rules.bos,
        "special_tokens": rules.changed_reading,
        **{name: getattr(rules, name) for name in DEFAULT_RULES},
        "tokenizer": tokenizer and [tokenizer.digest, tokenizer.adds_bos, tokenizer.prefix],
        "added": [] if tokenizer is None else [id for ids in added_tokens(tokenizer, rules) for id in ids],
        "models": [identity(model, with_weights) for model in run.models],
    }
