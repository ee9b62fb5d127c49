"""The store of a run that has a folder. It claims the folder, and merges the parts at the end."""

import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from ppl.core.signature import signature_fields
from ppl.errors import PplError, option
from ppl.inputs.corpus import Chunk, Corpus
from ppl.results.comparison import Comparison
from ppl.results.corpus import Result
from ppl.scoring.division import Step
from ppl.scoring.loop import Scoring
from ppl.scoring.processes import Processes
from ppl.scoring.run import Run
from ppl.scoring.token_table import STATISTICS, TokenTable
from ppl.scoring.windows import Windows, tokenize_slice
from ppl.storage import files
from ppl.storage.integrity import read_result
from ppl.storage.manifest import DEFAULT_RULES, Manifest, describe_metrics, settings_digest
from ppl.storage.migrate import EarlierRuns, upgrade_parts
from ppl.storage.overwriting import COMPARISON, check_folder, run_names
from ppl.storage.parts import Parts, SavedWork, another_input
from ppl.storage.reference import NewReference
from ppl.storage.states import ChunkStates, StatesWriter
from ppl.storage.store import Outcome, RunStore
from ppl.storage.tables import writing_tables
from ppl.tokenizing.ids import added_tokens

_LOCK = ".lock"


class FolderStore(RunStore):
    """Saves a run as it goes. A complete folder is left as it is, even if its text is scored again."""

    def __init__(
        self,
        path: str | PathLike[str],
        runs: Sequence[Run],
        *,
        save_tokens: bool = False,
        statistics: bool = False,
        reference: NewReference | None = None,
        is_temporary: bool = False,
        metrics: dict[str, dict[str, Any]] | None = None,
    ) -> None:
        """Describe the run. A temporary folder is never resumed, so it skips the slow digest of the weights."""
        self.path, self._runs, self._save_tokens, self._reference = Path(path), runs, save_tokens, reference
        self.needs = STATISTICS if statistics else frozenset()
        self._scratch = self.path / files.PARTS
        settings = [_settings(run, with_weights=not is_temporary) for run in runs]
        self._manifest = Manifest(
            settings, statistics, reference=None if reference is None else {}, metrics=metrics or {}
        )
        # Each model, as the number of its run and its place in that, and the folder of its tables.
        self._models = [
            (number, model) for number, run in enumerate(runs) for model in range(len(run.models))
        ]
        self._sides = [self.path] if len(self._models) == 1 else [self.path / side for side in files.SIDES]
        self._names = run_names(reference is not None, path) if len(self._models) == 1 else COMPARISON
        self._writer = StatesWriter()
        # By the numbers of the run and the chunk, from when it is tokenized until it is scored.
        self._saved: dict[tuple[int, int], tuple[SavedWork, ChunkStates | None]] = {}
        self._needs: dict[int, frozenset[str]] = {}
        self._has_metrics = False

    @contextmanager
    def open(self, corpus: Corpus, processes: Processes) -> Iterator[Iterator[Chunk]]:
        """Claim the folder, and give the corpus's chunks. The first process holds the lock for all."""
        self._corpus, self._processes = corpus, processes
        with ExitStack() as stack:
            is_new = False
            if processes.rank == 0:
                stack.enter_context(self._locked())
                if is_new := not (self.path / files.MANIFEST).exists():
                    new = replace(self._manifest, mark=secrets.token_hex(4), shards=corpus.shards)
                    new.write(self.path, self.path)
                upgrade_parts(self.path, Manifest.read(self.path))
            processes.gather(None)
            if not (self.path / files.MANIFEST).exists():
                raise PplError(
                    f'Process {processes.rank} cannot see "{self.path}". Use a folder that all machines share.'
                )
            self._is_complete, self._stored = (self.path / files.RESULT).exists(), Manifest.read(self.path)
            with files.reading(self.path / files.MANIFEST):
                earlier = EarlierRuns(self.path, self._stored, self._manifest, self._runs)
            self._refuse_another_run(earlier)
            if not self._is_complete:
                with files.writing_in(self.path):
                    self._scratch.mkdir(exist_ok=True)
            self._parts = Parts(self.path, self._stored.mark)
            # No process writes until all have seen what was there.
            processes.gather(None)
            try:
                with self._writer:
                    yield self._checked_chunks(earlier)
            except Exception:
                # A new run that fails before it has scored anything leaves the folder free for another.
                if is_new and processes.world_size == 1 and not self._parts.has_saved:
                    shutil.rmtree(self._scratch, ignore_errors=True)
                    if self._reference is not None:
                        shutil.rmtree(self.path / files.REFERENCE, ignore_errors=True)
                    (self.path / files.MANIFEST).unlink()
                raise

    def _checked_chunks(self, earlier: EarlierRuns) -> Iterator[Chunk]:
        chunks, last_begun = self._corpus.chunks(self._stored.shards), max(self._parts.begun, default=-1)
        for chunk in chunks if self._is_complete else self._parts.verified(chunks):
            if self._is_complete or chunk.number <= last_begun:
                earlier.check(chunk)
            yield chunk
        if self._is_complete and self._stored.input != self._corpus.digest:
            raise another_input(self.path)

    def prepare(self, run: Run, needs: frozenset[str], step: Step) -> Iterator[Windows]:
        if self._is_complete:
            yield from super().prepare(run, needs, step)
            return
        number, saves_states = self._runs.index(run), self._reference is not None
        self._needs[number] = needs
        for rank_slice in step.slices:
            chunk = rank_slice.chunk
            work = self._parts.load(chunk.number, chunk.shard, number, needs)
            self._saved[number, chunk.number], done = (work, None), work.windows
            # Parts do not hold the groups' counts, so that a run may be resumed with other groups.
            if work.is_whole and not (saves_states or (chunk.groupings and rank_slice.is_owner)):
                yield Windows(rank_slice, None, rank_slice.own(done), done[:0], rank_slice.size, work.counts)
                continue
            for windows in tokenize_slice(run, rank_slice, needs_whole_chunks=saves_states):
                if saves_states and windows.table is not None:
                    states = ChunkStates(self.path, self._stored.mark, chunk.number, windows.table.digest())
                    # A window is done only if its hidden states are saved too.
                    self._saved[number, chunk.number], done = (
                        (work, states),
                        np.intersect1d(done, states.windows),
                    )
                yield replace(windows, todo=np.setdiff1d(windows.own, done))

    def resume(self, run: Run, windows: Windows, score: Scoring) -> Iterator[TokenTable]:
        if self._is_complete:
            yield from score(windows)
            return
        chunk, number = windows.chunk, self._runs.index(run)
        # A long text comes in several steps, and only the last has counts.
        work, states = (
            self._saved.pop((number, chunk.number)) if windows.counts else self._saved[number, chunk.number]
        )
        self._parts.begin(chunk)
        # The counts are saved with new scores, if there are any.
        if windows.counts and not (len(windows.todo) or work.counts):
            self._parts.save(chunk, number, windows.counts, TokenTable.concatenate([]))
        yield from work.tokens(np.setdiff1d(windows.own, windows.todo))
        for tokens in score(windows, partial(states.write, writer=self._writer) if states else None):
            self._parts.save(chunk, number, windows.counts, tokens if score.needs else tokens.compacted())
            yield tokens

    def save_metrics(self, run: Run, chunks: Sequence[Chunk], metrics: Mapping[str, np.ndarray]) -> None:
        self._has_metrics, start = bool(metrics), 0
        for chunk in chunks if metrics and self._processes.rank == 0 and not self._is_complete else ():
            own = {name: column[start : start + len(chunk.documents)] for name, column in metrics.items()}
            self._parts.save_metrics(chunk.number, self._runs.index(run), own)
            start += len(chunk.documents)

    def has_outcome(self, by_position: bool) -> bool:
        if not self._is_complete:
            return False
        saved = files.read_json(self.path / files.RESULT)
        saved = saved.get("base", saved)
        return set(self._corpus.group_by) <= set(saved.get("groups", ())) and (
            "by_position" in saved or not by_position
        )

    def read_outcome(self) -> Outcome:
        outcome = self._read_complete()
        # The digest of the input leaves out its groups, but each group's signature holds one of its own.
        saved = (outcome if isinstance(outcome, Result) else outcome.base).groups or {}
        for field, tallies in self._corpus.groups.items():
            for value, result in saved[field].items():
                found, text = tallies.get(value), signature_fields(result.signature)["text"]
                if found is None or text not in (found.text_digest, found.joined_digest):
                    raise PplError(
                        f'"{self.path}" holds a run in which the rows had other values in "{field}". '
                        f"Give the same input, or choose another {option('out')} folder."
                    )
        return outcome

    def _read_complete(self) -> Outcome:
        tables = (side / name for side in self._sides for name in (files.DOCUMENTS, files.BLOCKS))
        if lost := next((path for path in tables if not path.is_file()), None):
            raise PplError(
                f'"{lost}" is missing. Restore it, or delete "{self.path / files.RESULT}" and run the same command '
                "again, which scores the text afresh."
            )
        saved = read_result(self.path, self._save_tokens)
        with files.reading(self.path):
            return Result.from_dict(saved) if len(self._sides) == 1 else Comparison.from_dict(saved)

    def finish(self, outcome: Outcome) -> None:
        if not self._is_complete:
            self._writer.wait()
            # Every process has saved its work before the first marks the run complete.
            self._processes.gather(None)
            if self._processes.rank == 0:
                self._merge(outcome)
            self._processes.gather(None)
        # A run that was killed just after writing its result has left its parts behind too.
        if self._processes.rank == 0:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _merge(self, outcome: Outcome) -> None:
        """Merge the parts into the final tables. result.json comes last, so a folder that has it is whole."""
        corpus, stored = self._corpus, self._stored
        results = [each.to_dict() for each in ([outcome] if isinstance(outcome, Result) else outcome.results)]
        for side, (number, model) in zip(self._sides, self._models, strict=True):
            self._write_tables(side, number, model, [outcome.to_dict(), *results])
            if stored.input not in (None, corpus.digest) and not self._save_tokens:
                # A complete run's result was deleted, and this text has replaced its other tables.
                (side / files.TOKENS).unlink(missing_ok=True)
        manifest = replace(self._manifest, mark=stored.mark, shards=stored.shards)
        manifest = replace(manifest, input=corpus.digest, text=corpus.joined_digest)
        if self._reference is not None:
            manifest = replace(manifest, reference=self._reference.write(self.path))
        for side, (number, model), result in zip(self._sides, self._models, results, strict=True):
            if side != self.path:
                run = manifest.runs[number]
                replace(manifest, runs=[run | {"models": [run["models"][model]]}]).write(side, self._scratch)
                files.write_json(side / files.RESULT, result, self._scratch)
        manifest.write(self.path, self._scratch)
        files.write_json(self.path / files.RESULT, outcome.to_dict(), self._scratch)

    def _write_tables(self, side: Path, run: int, model: int, results: list[dict[str, Any]]) -> None:
        tokenizer = self._runs[run].models[model].tokenizer.for_text_if_any
        token_text = tokenizer.token_text if tokenizer else None
        with writing_tables(side, self._scratch, self._save_tokens, token_text, results) as tables:
            for chunk in self._corpus.chunk_numbers:
                documents, work, metrics = self._parts.finished(
                    chunk, run, self._needs[run], self._has_metrics
                )
                tokens = (each.of_model(model) for each in work.tokens(work.windows))
                tables.add(documents, tokens, {name: column[:, model] for name, column in metrics.items()})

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

    def _refuse_another_run(self, earlier: EarlierRuns) -> None:
        stored, is_complete = earlier.manifest, self._is_complete
        with files.reading(self.path / files.MANIFEST):
            differences = list(dict.fromkeys(stored.differences(self._manifest)))
        if self._reference is not None and stored.reference is None:
            differences.append("no reference")
        elif self._reference is None and stored.reference is not None and not is_complete:
            differences.append(option("save_reference", True))
        # A complete folder also serves a command that asks for only some of its metrics.
        wanted = (stored.metrics if is_complete else {}) | self._manifest.metrics
        if wanted != stored.metrics:
            differences.append(
                f"{describe_metrics(stored.metrics)}, not {describe_metrics(self._manifest.metrics)}"
            )
        if is_complete:
            if self._save_tokens and not (self._sides[0] / files.TOKENS).exists():
                differences.append("no saved tokens")
        elif stored.statistics != self._manifest.statistics:
            tokens, page = option("save_tokens"), option("html")
            differences.append(f"{tokens} or {page}" if stored.statistics else f"neither {tokens} nor {page}")
        if differences:
            raise PplError(
                f'"{self.path}" holds a run with {" and ".join(differences)}. '
                f"Use the same command to resume it, or choose another {option('out')} folder.{earlier.remark}"
            )


def _settings(run: Run, with_weights: bool) -> dict[str, Any]:
    """What must not change while a run is resumed."""
    rules, tokenizer = run.rules, run.tokenizer.for_text_if_any
    settings = {
        "protocol": rules.protocol.name,
        "window": rules.window,
        "stride": rules.stride,
        "bos": rules.bos,
        "special_tokens": rules.changed_reading,
        **{name: getattr(rules, name) for name in DEFAULT_RULES},
        "tokenizer": tokenizer and [tokenizer.digest, tokenizer.adds_bos, tokenizer.prefix],
        "added": [] if tokenizer is None else [id for ids in added_tokens(tokenizer, rules) for id in ids],
        "models": [
            {"dtype": it.info.dtype} | (it.fingerprint() if with_weights else {}) for it in run.engines
        ],
    }
    return settings | {"digest": settings_digest(settings)}
