"""The store of a run that has a folder. It claims the folder, and merges the parts at the end."""

import secrets
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from ppl.core.signature import signature_fields
from ppl.errors import PplError, option, without_warnings
from ppl.inputs.chunks import CHUNKS_PER_SHARD, Chunk
from ppl.inputs.corpus import Corpus
from ppl.inputs.ledger import WHOLE
from ppl.results.comparison import Comparison
from ppl.results.corpus import Result
from ppl.scoring.division import RankSlice
from ppl.scoring.loop import Scoring
from ppl.scoring.processes import Processes
from ppl.scoring.run import Run
from ppl.scoring.token_table import STATISTICS, TokenTable
from ppl.scoring.windows import Windows, tokenize_slice, with_documents
from ppl.storage import files
from ppl.storage.integrity import read_result
from ppl.storage.manifest import DEFAULT_RULES, Job, Manifest, describe_metrics, settings_digest
from ppl.storage.migrate import EarlierRuns, upgrade_parts
from ppl.storage.overwriting import COMPARISON, check_folder, run_names
from ppl.storage.parts import Parts, SavedWork, another_input
from ppl.storage.reference import NewReference
from ppl.storage.saved_totals import SavedTotals
from ppl.storage.states import ChunkStates, StatesWriter
from ppl.storage.store import Outcome, RunStore
from ppl.storage.tables import with_columns, writing_tables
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
        # How many windows this process has in each chunk, by the numbers of the run and the chunk.
        self._windows = Counter[tuple[int, int]]()

    @contextmanager
    def open(self, corpus: Corpus, processes: Processes) -> Iterator[Iterator[Chunk]]:
        """Claim the folder, and give the corpus's chunks. The first process holds the lock for all."""
        self._corpus, self._processes = corpus, processes
        with ExitStack() as stack:
            is_new = False
            if processes.rank == 0:
                stack.enter_context(lock_folder(self.path, self._names))
                if is_new := not (self.path / files.MANIFEST).exists():
                    corpus.divide(0, processes.world_size)
                    new = replace(self._manifest, mark=secrets.token_hex(4), shards=corpus.shards)
                    replace(new, files=_file_names(corpus), job=_job(corpus)).write(self.path, self.path)
                upgrade_parts(self.path, Manifest.read(self.path))
            processes.barrier()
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
            self._parts, stored = Parts(self.path, self._stored.mark), self._stored
            # Only saved work ties the input to its shards.
            is_free = self._is_complete and not (stored.migrated_from or stored.job)
            corpus.divide(
                processes.rank, processes.world_size, None if is_free else stored.shards, stored.teams
            )
            chunks = self._check_chunks(earlier)
            # No process writes until all have seen what was there.
            processes.barrier()
            try:
                with self._writer:
                    yield chunks
            except Exception:
                # A new run that fails before it has scored anything leaves the folder free for another.
                if is_new and processes.world_size == 1 and not self._parts.has_saved:
                    shutil.rmtree(self._scratch, ignore_errors=True)
                    if self._reference is not None:
                        shutil.rmtree(self.path / files.REFERENCE, ignore_errors=True)
                    (self.path / files.MANIFEST).unlink()
                raise

    def _check_chunks(self, earlier: EarlierRuns) -> Iterator[Chunk]:
        """This process's chunks. What was begun is checked first, so that another text leaves no work behind."""
        corpus, parts = self._corpus, self._parts
        if self._is_complete:
            return map(earlier.check, corpus.chunks())
        if not corpus.source.can_repeat:
            return self._hold_until_verified(earlier)
        last_begun = {number // CHUNKS_PER_SHARD: number for number in parts.begun}
        for shard in sorted(last_begun.keys() & corpus.ranks.keys()):
            with without_warnings():
                for chunk, _ in parts.verify(corpus.chunks([shard]), shard):
                    if earlier.check(chunk).number == last_begun[shard]:
                        break
        return corpus.chunks()

    def _hold_until_verified(self, earlier: EarlierRuns) -> Iterator[Chunk]:
        """The same check for an input that can be read only once."""
        last_begun, waiting = max(self._parts.begun, default=-1), []
        unread = {number // CHUNKS_PER_SHARD for number in self._parts.begun} & self._corpus.ranks.keys()
        for shard, chunks in groupby(self._corpus.chunks(), lambda chunk: chunk.number // CHUNKS_PER_SHARD):
            for chunk, is_verified in self._parts.verify(chunks, shard):
                waiting.append(earlier.check(chunk) if chunk.number <= last_begun else chunk)
                if is_verified:
                    yield from waiting
                    waiting.clear()
            unread.discard(shard)
        if unread:
            raise another_input(self.path)

    def prepare(self, run: Run, needs: frozenset[str], rank_slice: RankSlice) -> Iterator[Windows]:
        if self._is_complete:
            yield from super().prepare(run, needs, rank_slice)
            return
        chunk, number, saves_states = rank_slice.chunk, self._runs.index(run), self._reference is not None
        work = self._parts.load(chunk.number, chunk.shard.first_document, number, needs)
        self._saved[number, chunk.number], done = (work, None), work.windows
        self._needs[number] = needs
        # Parts do not hold the groups' counts, so that a run may be resumed with other groups.
        if work.counts and work.is_whole and rank_slice.is_whole and not (saves_states or chunk.groupings):
            counts = {WHOLE: with_documents(work.counts, chunk.documents)}
            yield Windows(rank_slice, None, done, done[:0], rank_slice.size, work.counts, counts)
            return
        for windows in tokenize_slice(run, rank_slice, needs_whole_chunks=saves_states):
            if saves_states and windows.table is not None:
                states = ChunkStates(self.path, self._stored.mark, chunk.number, windows.table.digest())
                # A window is done only if its hidden states are saved too.
                self._saved[number, chunk.number], done = (work, states), np.intersect1d(done, states.windows)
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
        self._windows[number, chunk.number] += len(windows.own)
        # The counts are saved with new scores, if there are any.
        if windows.counts and not (len(windows.todo) or work.counts):
            self._parts.save(chunk, number, windows.counts, TokenTable.concatenate([]))
        yield from work.tokens(np.setdiff1d(windows.own, windows.todo))
        for tokens in score(windows, partial(states.write, writer=self._writer) if states else None):
            self._parts.save(chunk, number, windows.counts, tokens if score.needs else tokens.compacted())
            yield tokens

    def save_metrics(self, run: Run, chunks: Sequence[Chunk], metrics: Mapping[str, np.ndarray]) -> None:
        self._has_metrics, start = bool(metrics), 0
        for chunk in chunks if metrics and not self._is_complete else ():
            own = {name: column[start : start + len(chunk.documents)] for name, column in metrics.items()}
            self._parts.save_metrics(chunk, self._runs.index(run), own)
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
        self._refuse_another_input()
        outcome, corpus = self._read_complete(), self._corpus
        # The digest of the input leaves out its groups, but each group's signature holds one of its own.
        saved = (outcome if isinstance(outcome, Result) else outcome.base).groups or {}
        for field in corpus.group_by if not corpus.is_partial else ():
            for value, result in saved[field].items():
                digests = corpus.ledger.text_digest((field, value)), corpus.joined_digest((field, value))
                if signature_fields(result.signature)["text"] not in digests:
                    raise PplError(
                        f'"{self.path}" holds a run in which the rows had other values in "{field}". '
                        f"Give the same input, or choose another {option('out')} folder."
                    )
        return outcome

    def _refuse_another_input(self) -> None:
        """Check the input of a complete folder, once all of it has been read."""
        corpus, stored = self._corpus, self._stored
        if stored.input == (corpus.stream_digest if stored.migrated_from else corpus.ledger.digest):
            return
        saved = dict(zip(stored.files or (), stored.digests or (), strict=False))
        present = {tally.name: tally.digest for tally in corpus.ledger.files().values()}
        digests = set(present.values())
        changed = (name for name, digest in saved.items() if digest not in digests)
        if name := next(
            (name for name, digest in saved.items() if present.get(name, digest) != digest), None
        ):
            raise another_input(self.path, name)
        if saved and len(present) > len(saved):
            raise PplError(
                f'"{self.path}" holds a run on fewer files. Only the run of one model, without a reference, can take '
                f"more. Choose another {option('out')} folder."
            )
        raise another_input(self.path, next(changed, None))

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

    def finish(self, outcome: Outcome, totals: SavedTotals | None = None) -> None:
        if self._is_complete:
            self._refuse_another_input()
        else:
            self._writer.wait()
            # Work that a release saved counts its blocks through all files, so it cannot be merged.
            totals = None if self._stored.migrated_from else totals
            own = self._parts.save_totals(totals.rows()) if totals else None
            # Every process has saved its work before the first marks the run complete.
            if gathered := self._processes.gather_to_first((self._windows, self._needs, own)):
                windows, needs, rows = zip(*gathered, strict=True)
                for theirs, their_needs in zip(windows[1:], needs[1:], strict=True):
                    self._windows.update(theirs)
                    self._needs |= their_needs
                if totals:
                    saved = replace(totals, rows=partial(self._parts.read_totals, rows))
                    saved.write(self.path, self._scratch, outcome.to_dict())
                self._merge(outcome)
            self._processes.barrier()
        # A run that was killed just after writing its result has left its parts behind too.
        if self._processes.rank == 0:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _merge(self, outcome: Outcome) -> None:
        """Merge the parts into the final tables. result.json comes last, so a folder that has it is whole."""
        corpus, stored = self._corpus, self._stored
        results = [each.to_dict() for each in ([outcome] if isinstance(outcome, Result) else outcome.results)]
        for side, (number, model) in zip(self._sides, self._models, strict=True):
            self._write_tables(side, number, model, [outcome.to_dict(), *results])
            if (
                stored.input not in (None, corpus.ledger.digest, corpus.stream_digest)
                and not self._save_tokens
            ):
                # A complete run's result was deleted, and this text has replaced its other tables.
                (side / files.TOKENS).unlink(missing_ok=True)
        manifest = replace(self._manifest, mark=stored.mark, shards=corpus.shards, job=stored.job)
        manifest = manifest.completed(corpus.ledger, _file_names(corpus) is not None)
        manifest = replace(manifest, text=None if corpus.is_partial else corpus.joined_digest())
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
        parts, ledger = self._parts, self._corpus.ledger
        first_indices, first_rows = ledger.firsts("indices"), ledger.firsts("rows")
        with writing_tables(side, self._scratch, self._save_tokens, token_text, results, ledger) as tables:
            for chunk in sorted(chunk for number, chunk in self._windows if number == run):
                file = self._corpus.shards[chunk // CHUNKS_PER_SHARD]
                work = parts.load(chunk, int(first_indices(file)), run, self._needs[run])
                if len(work.windows) != self._windows[run, chunk]:
                    raise parts.missing_error(chunk)
                documents = parts.read_documents(chunk)
                metrics = parts.read_metrics(chunk, run, documents) if self._has_metrics else {}
                index, row = (documents[name].to_numpy() for name in ("index", "row"))
                documents = with_columns(
                    documents, index=index + first_indices(file), row=row + first_rows(file)
                )
                tokens = (each.of_model(model) for each in work.tokens(work.windows))
                tables.add(documents, tokens, {name: column[:, model] for name, column in metrics.items()})

    def _refuse_another_run(self, earlier: EarlierRuns) -> None:
        stored, is_complete = earlier.manifest, self._is_complete
        with files.reading(self.path / files.MANIFEST):
            differences = list(dict.fromkeys(stored.differences(self._manifest)))
        shard, listing = self._corpus.source.shard, self._corpus.listing
        if (stored.job and tuple(stored.job["shard"])) != shard:
            differences.append(
                "shard {}/{}".format(*stored.job["shard"]) if stored.job else "the whole input"
            )
        elif stored.job and stored.job["listing"][0] != listing[0]:
            # A size may differ, since a bad row may have been mended.
            differences.append("other files")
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


@contextmanager
def lock_folder(path: Path, names: Sequence[str]) -> Iterator[None]:
    """Make the folder, and keep other runs out of it. `names` are those that will be written in it."""
    lock = FileLock(path / _LOCK)
    with files.writing_in(path):
        # Again, since the folder may have changed while the models were loaded.
        if path.exists():
            check_folder(path, names)
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise PplError(
                f'Another run is using "{path}". Wait for it to end, or choose another '
                f"{option('out')} folder. If that run was killed on a file system without locks, "
                f'delete "{path / _LOCK}".'
            ) from None
    try:
        yield
    finally:
        lock.release()


def _file_names(corpus: Corpus) -> list[str] | None:
    is_listed = corpus.is_by_file and not corpus.source.shard
    return [name for name, _ in corpus.source.files] if is_listed else None


def _job(corpus: Corpus) -> Job | None:
    if corpus.source.shard is None:
        return None
    teams = [[shard, *team] for shard, team in corpus.jobs.items()]
    return Job(shard=list(corpus.source.shard), listing=corpus.listing, teams=teams)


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
