"""Rank many models against one base: save the base as a reference, and compare each model with that."""

import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from ppl.analysis.leaderboard_rows import Entry, LeaderboardRow, ranked
from ppl.api.comparing import EVERY_BYTE_REFUSALS, compare_loaded, read_alike, run_of_every_byte
from ppl.api.loading import KeptWeights
from ppl.api.model_lists import model_specs
from ppl.api.pairs import common_dtype, load_base, load_pair, with_a_base
from ppl.api.references import new_reference, read_against
from ppl.api.running import Location, Outputs, score_corpus
from ppl.api.specs import ModelSpec, digest
from ppl.checkpoints.locating import is_name
from ppl.core.options import Options
from ppl.core.processes import is_first_process
from ppl.core.protocols import DEFAULT_WINDOW
from ppl.errors import PplError, first_line, option, recording_warnings, warn
from ppl.inputs.rows import hold_rows
from ppl.model.placement import choose_device
from ppl.ranking import Leaderboard
from ppl.report.characters import make_printable
from ppl.report.outputs import PageFile, check_outputs
from ppl.results.comparison import Comparison
from ppl.scoring.processes import join_processes
from ppl.scoring.run import LoadedModel, Run
from ppl.storage import files
from ppl.storage.integrity import read_result
from ppl.storage.manifest import FORMAT, Manifest, is_saved_run
from ppl.storage.overwriting import LEADERBOARD
from ppl.storage.reference import Reference
from ppl.storage.states import UnusableReferenceError
from ppl.storage.tables import read_blocks
from ppl.tokenizing.ids import takes_bos

_SOURCE = "source.json"
_Value = TypeVar("_Value")


def leaderboard(
    models: Any,
    texts: Any,
    *,
    tokenizer: Any = None,
    out: Location | None = None,
    html: Location | None = None,
    **options: Any,
) -> Leaderboard:
    """Rank `models` against the first of them, with one in memory at a time. With `out`, only new ones are scored."""
    settings = Options.parse(options)
    out = check_outputs(texts, out, LEADERBOARD, html)
    base, *others = model_specs(models, settings, out)
    page = None if html is None else PageFile(html, out)
    with _temporary_folder(settings.distributed) if out is None else nullcontext(out) as folder:
        board = _Board(
            folder, out is None, replace(base, tokenizer=tokenizer), others, texts, options
        ).leaderboard()
    if page is not None and is_first_process(settings.distributed):
        # Imported late: matplotlib would slow every start.
        from ppl.report.html.page import render_leaderboard

        page.save(render_leaderboard(board.rows, board.base), board, is_empty=not any(board.comparisons))
    return board


@contextmanager
def _temporary_folder(distributed: bool) -> Iterator[Path]:
    """A folder that all processes share. Each deletes it, since one that stops late may write there again."""
    with ExitStack() as stack:
        with join_processes(distributed) as processes:
            own = stack.enter_context(files.temporary(Path(tempfile.mkdtemp(prefix="ppl-"))))
            shared = stack.enter_context(files.temporary(processes.gather(own)[0]))
        yield shared


class _Board:
    """One call's work, in a folder that holds the base's reference and a comparison for each other model."""

    def __init__(
        self,
        folder: Path,
        is_temporary: bool,
        base: ModelSpec,
        others: Sequence[ModelSpec],
        texts: Any,
        options: dict[str, Any],
    ) -> None:
        self._settings, self._kept = Options.parse(options), KeptWeights()
        self._base, self._others, self._texts = base, others, hold_rows(texts)
        self._folder = self._of_first_process(folder)
        self._outputs = partial(Outputs, is_temporary=is_temporary)
        self._is_given_as_reference = is_name(base.model) and is_saved_run(base.model)
        self._reference = self._saved_base(files.BASE, options, dtype=None)
        self._options = self._reference.completed(options)
        self._settings = Options.parse(self._options)
        digests = read_against(self._reference, self._texts, base.tokenizer, self._options)
        # A comparison that is saved holds for this reference, and for these rows, ids and groups of its text.
        self._digest = digest(self._reference.digest, *digests)

    def leaderboard(self) -> Leaderboard:
        entries = []
        for number, spec in enumerate(self._others, 1):
            try:
                entries.append(self._entry(spec, f"Model {number} of {len(self._others)}"))
            except UnusableReferenceError:
                raise
            except PplError as error:
                warn(f"{spec.label} is left unranked. {error}")
                entries.append(Entry(LeaderboardRow(str(spec.label), error=str(error))))
        self._kept.release()
        comparisons = [entry.board_row.comparison for entry in entries]
        # A comparison's base has the groups of this call, which the reference may have been saved without.
        bases = (each.base for each in comparisons if each and each.per == "token")
        saved = self._reference.result
        base = replace(next(bases, saved), model=self._base_label, warnings=saved.warnings)
        blocks = read_blocks(self._reference.folder)
        rows = ranked([Entry(LeaderboardRow(self._base_label, base), blocks, blocks), *entries])
        # No process may delete a temporary folder that another is still reading.
        self._of_first_process(None)
        return Leaderboard(base, comparisons, rows)

    @property
    def _base_label(self) -> str:
        return self._reference.info.name if self._is_given_as_reference else str(self._base.label)

    def _saved_base(self, name: str, options: dict[str, Any], dtype: str | None) -> Reference:
        """The base's reference. The base is loaded only if that is unfinished, or if its files may have changed."""
        trusts, folder = self._settings.trust_remote_code, self._folder / name
        if self._is_given_as_reference:
            return Reference(self._base.model, trusts)
        # A base that was saved in another format is loaded once more, which checks how it read the text.
        source = {"key": self._base.key(), "state": self._base.state(), "format": FORMAT}
        if self._of_first_process((folder / files.RESULT).exists()):
            reference = Reference(folder, trusts)
            options = reference.completed(options)
            saved = files.read_json(folder / _SOURCE) if (folder / _SOURCE).exists() else {}
            is_gone = source["state"] is None and self._base.is_gone and saved.get("key") == source["key"]
            if self._of_first_process(is_gone or (saved == source and source["state"] is not None)):
                return reference
            # Before the base takes minutes to load, and with the message that names the difference.
            read_against(reference, self._texts, self._base.tokenizer, options)
            del reference
        self._save_base(folder, replace(Options.parse(options), revision=self._base.options.revision), dtype)
        if is_first_process(self._settings.distributed):
            files.write_json(folder / _SOURCE, source, folder)
        return Reference(folder, trusts)

    @recording_warnings()
    def _save_base(self, folder: Path, options: Options, dtype: str | None) -> None:
        """Save the base as a reference. Its dtype becomes that of every row, and stays once the folder has it."""
        self._say(f"Base: {self._base.label}")
        if (folder / files.MANIFEST).exists():
            with files.reading(folder / files.MANIFEST):
                dtype = Manifest.read(folder).runs[0]["models"][0]["dtype"]
        base = replace(self._base, options=options, load_weights=self._kept.load).for_its_kind()
        loaded = load_base(base.in_dtype(dtype or common_dtype([base, *self._others])), self._others)
        run = Run.of([loaded], options)
        outputs = self._outputs(folder, reference=new_reference(run, self._texts, folder, options))
        score_corpus(run.corpus(self._texts), [run], options, outputs)

    def _entry(self, spec: ModelSpec, heading: str) -> Entry:
        stem = spec.key(self._digest)
        state = self._of_first_process(spec.state())
        dtype, device = self._reference.info.dtype, choose_device(self._settings)
        if state and not self._settings.dtype and (dtype, device.type) != ("float32", "cpu"):
            # A folder without it may hold the model in its own dtype, which need not be the reference's.
            state += f"-{dtype}"
        folder = self._of_first_process(self._finished(spec, stem, state))
        if folder is None:
            self._say(f"{heading}: {spec.label}")
            folder = self._scored(spec, stem, state)
        with files.reading(folder / files.RESULT):
            saved = Comparison.from_dict(read_result(folder))
        base, other = replace(saved.base, model=self._base_label), replace(saved.other, model=spec.label)
        base_blocks, blocks = (read_blocks(folder / side) for side in files.SIDES)
        return Entry(
            LeaderboardRow(str(spec.label), other, replace(saved, base=base, other=other)),
            blocks,
            base_blocks,
        )

    def _finished(self, spec: ModelSpec, stem: str, state: str | None) -> Path | None:
        """A model's finished row, if any. A model that was deleted since, as old checkpoints are, keeps its row."""
        if state is None and not spec.is_gone:
            return None
        results = (self._folder / files.MODELS).glob(f"{stem}-{state or '*'}/{files.RESULT}")
        latest = max(results, key=lambda result: result.stat().st_mtime_ns, default=None)
        return latest and latest.parent

    @recording_warnings()
    def _scored(self, spec: ModelSpec, stem: str, state: str | None) -> Path:
        pair = self._together(lambda: self._pair(spec, self._reference))
        # A live model has no files, so its weights tell whether it is new.
        folder = self._folder / files.MODELS / f"{stem}-{state or digest(pair[1].engine.fingerprint())}"
        if not read_alike(pair, self._settings) and (bos := self._bos_for_every_byte(pair[0])):
            del pair
            reference = self._base_on_every_byte(bos)
            pair = self._together(lambda: self._pair(spec, reference))
        compare_loaded(
            pair, self._texts, self._settings, self._outputs(folder), _within_context(self._settings, pair[1])
        )
        return folder

    def _bos_for_every_byte(self, base: LoadedModel) -> str | None:
        """The BOS rule of a second reference, if the first lacks each document's first token."""
        run, saved = run_of_every_byte(base, self._settings), self._reference.rules
        run.corpus(self._texts, refusals=EVERY_BYTE_REFUSALS).read_through()
        has_bos = takes_bos(run.tokenizer.for_text, saved)
        return None if run.rules.bos_rule(has_bos) == saved.bos_rule(has_bos) else run.rules.bos_rule(has_bos)

    def _base_on_every_byte(self, bos: str) -> Reference:
        if self._is_given_as_reference:
            raise PplError(
                "Its tokenizer is not the reference's, so both must score every byte, and the reference leaves out "
                f"each document's first token. Give the base itself, or save it with {option('bos', bos)}."
            )
        return self._saved_base(
            files.BASE_ON_EVERY_BYTE, self._options | {"bos": bos}, self._reference.info.dtype
        )

    def _pair(self, spec: ModelSpec, reference: Reference) -> tuple[LoadedModel, LoadedModel]:
        if not is_name(spec.model):
            self._kept.release()
        elif is_saved_run(spec.model):
            raise PplError("It is a saved run, and only the base can be one. Name the model itself.")
        other = replace(spec, load_weights=self._kept.load).for_its_kind()
        if is_name(self._base.model) and not self._is_given_as_reference:
            other = with_a_base(other, self._base.for_its_kind())
        return load_pair(ModelSpec(None, self._base.tokenizer, self._settings, reference), other)

    def _together(self, load: Callable[[], _Value]) -> _Value:
        """Make an error in one process an error in all, so that all go on to the next model."""
        value, error = None, None
        try:
            value = load()
        # A model that runs its own code may fail in any way.
        except Exception as cause:
            error = (
                str(cause) if isinstance(cause, PplError) else f"{type(cause).__name__}: {first_line(cause)}"
            )
        if error := next(filter(None, self._gathered(error)), None):
            raise PplError(error)
        return cast(_Value, value)

    def _of_first_process(self, value: _Value) -> _Value:
        return self._gathered(value)[0]

    def _gathered(self, value: _Value) -> list[_Value]:
        with join_processes(self._settings.distributed) as processes:
            return processes.gather(value)

    def _say(self, heading: str) -> None:
        if self._settings.progress and is_first_process(self._settings.distributed):
            print(make_printable(heading), file=sys.stderr, flush=True)


def _within_context(options: Options, loaded: LoadedModel) -> Options:
    """The reference's window, unless that is above this model's context. Then the stride shrinks with it."""
    context, window, stride = loaded.engine.info.context, options.window or DEFAULT_WINDOW, options.stride
    if context is None or stride is None or window <= context:
        return options
    return replace(options, window=context, stride=max(stride * context // window, 1))
