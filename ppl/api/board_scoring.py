"""Score a leaderboard's rows: save the base as a reference, and compare each model with that."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from ppl.analysis.own_ids import OwnIdsCheck
from ppl.api.comparing import EVERY_BYTE_REFUSALS, compare_loaded, read_alike, run_of_every_byte, shared_run
from ppl.api.loading import KeptWeights
from ppl.api.pairs import common_dtype, find_live_adapter, load_base, load_pair, with_a_base
from ppl.api.references import digest_chunk, digest_rows, new_reference, read_against
from ppl.api.running import Outputs, score_corpus
from ppl.api.saved_boards import rank_saved
from ppl.api.specs import ModelSpec, digest
from ppl.checkpoints.locating import is_name
from ppl.core.options import Options
from ppl.core.paths import user_path
from ppl.core.processes import is_first_process
from ppl.core.protocols import DEFAULT_WINDOW
from ppl.core.signature import signature_fields
from ppl.errors import PplError, first_line, option, recording_warnings, warn
from ppl.inputs.corpus import Corpus
from ppl.inputs.rows import hold_rows
from ppl.model.heads import FusedHead
from ppl.model.placement import choose_device
from ppl.pipeline import read_together
from ppl.ranking import Leaderboard
from ppl.report.characters import make_printable
from ppl.report.public_names import list_folders, name_text
from ppl.scoring.processes import join_processes
from ppl.scoring.run import LoadedModel, Run
from ppl.storage import files
from ppl.storage.baseline import Baseline
from ppl.storage.board import RowFacts, SavedBoard, SavedRow, is_hub_model, is_local_name
from ppl.storage.manifest import FORMAT, Manifest, is_saved_run, named_folder
from ppl.storage.reference import Reference, tokenizer_files
from ppl.storage.states import UnusableReferenceError
from ppl.tokenizing.ids import takes_bos
from ppl.version import __version__

_Value = TypeVar("_Value")


class BoardScoring:
    """One call's work, in a folder that holds the base's reference and a run for each other model."""

    def __init__(
        self,
        folder: Path,
        is_temporary: bool,
        base: ModelSpec,
        others: Sequence[ModelSpec],
        texts: Any,
        options: dict[str, Any],
        kl: bool,
        noise_floor: bool,
    ) -> None:
        self._settings, self._kept = Options.parse(options), KeptWeights()
        self._base, self._others, self._texts = base, others, hold_rows(texts)
        self._kl, self._noise_floor = kl, noise_floor
        self._folder = self._of_first_process(folder)
        # The breakdown by position costs little, and a later call may ask for it.
        self._outputs = partial(Outputs, by_position=True, is_temporary=is_temporary)
        self._is_given_as_reference = is_name(base.model) and is_saved_run(base.model)
        if noise_floor:
            self._check_noise_floor(base.fixed_dtype or self._settings.dtype)
        dtype = "float32" if noise_floor else None
        self._reference = self._saved_base(files.BASE, options, dtype)
        if noise_floor:
            self._check_noise_floor(self._reference.info.dtype)
        self._options = self._reference.completed(options)
        self._settings = Options.parse(self._options)
        corpus = read_against(self._reference, self._texts, base.tokenizer, self._options)
        if not kl:
            _check_groups(self._reference, corpus)
        # A comparison that is saved holds for this reference, and for these rows, ids and groups of its text.
        rows, groups = digest_rows(corpus)
        self._digest = digest(self._reference.digest, rows, groups, *["no KL"] * (not kl))
        self._groups_digest = digest(groups)

    def _check_noise_floor(self, dtype: str | None) -> None:
        if dtype == "bfloat16":
            raise PplError(
                f"{option('noise_floor')} compares the base with itself in bfloat16, and here the base runs in "
                f"bfloat16 already. Run it in float32, in a new {option('out')} folder if it is saved."
            )
        if self._is_given_as_reference or find_live_adapter(self._base, self._others):
            raise PplError(
                f"{option('noise_floor')} runs the base again, and needs its weights. Give the base by its name."
            )

    def leaderboard(self, rank_by: str | None, by_position: bool) -> Leaderboard:
        """Score what is new. The list of rows is saved after each, so that an interrupted call keeps them."""
        base, reference = self._base, self._reference
        if self._is_given_as_reference:
            base_row = SavedRow(reference.info.name, not is_hub_model(reference.info.name))
        else:
            base_row = SavedRow(str(base.label), _is_local(base), base.lasting_name)
        # A reference's warnings name the files that it was saved from.
        paths = [base_row.model] * base_row.is_local + (Manifest.read(reference.folder).files or [])
        paths += [str(spec.label) for spec in self._others if _is_local(spec)]
        home = reference.folder.resolve()
        is_elsewhere = home != (self._folder / files.BASE).resolve()
        own = SavedBoard(
            replace(base_row, digest=self._groups_digest),
            reference.result.to_dict(),
            base_name=str(home) if is_elsewhere else base.lasting_name,
            base_revision=base.options.revision,
            text=name_text(self._texts),
            kl=self._kl,
            rank_by=rank_by,
            by_position=by_position,
            group_by=self._texts.group_by,
            last_turn=self._texts.chats.last_turn,
            private_folders=list_folders(self._texts, paths),
        )
        _check_groups_are_kept(own, SavedBoard.read(self._folder), self._folder)
        saved = self._save(own)
        for number, spec in enumerate(self._others, 1):
            own = replace(own, rows=(*own.rows, self._row(spec, f"Model {number} of {len(self._others)}")))
            saved = self._save(own)
        # The base's weights may be kept, in the other dtype.
        self._kept.release()
        if self._noise_floor:
            floor = self._row(
                replace(base.in_bfloat16(), tokenizer=None, label="base in bfloat16"), "Noise floor"
            )
            own = replace(own, rows=(*own.rows, replace(floor, is_noise_floor=True)))
            saved = self._save(own)
            self._kept.release()
        board = rank_saved(self._folder, saved, len(own.rows))
        # No process may delete a temporary folder that another is still reading.
        self._of_first_process(None)
        return board

    def _save(self, own: SavedBoard) -> SavedBoard:
        """Save this call's rows with the earlier ones. Those are read anew, since another call may be adding some."""
        if is_first_process(self._settings.distributed):
            own = own.with_earlier_rows(SavedBoard.read(self._folder))
            own.write(self._folder)
        return self._of_first_process(own)

    def _open(self, folder: Path) -> Reference:
        is_baseline = not self._kl and (folder / files.BASELINE).exists()
        return (Baseline if is_baseline else Reference)(folder, self._settings.trust_remote_code)

    def _saved_base(self, name: str, options: dict[str, Any], dtype: str | None) -> Reference:
        """The base's reference. The base is loaded only if that is unfinished, or if its files may have changed."""
        folder = self._folder / name
        if self._is_given_as_reference:
            return self._open(named_folder(self._base.model))
        # A base that was saved in another format is loaded once more, which checks how it read the text.
        source = {"key": self._base.key(), "state": self._base.state(), "format": FORMAT}
        if self._of_first_process((folder / (files.RESULT if self._kl else files.BASELINE)).exists()):
            reference = self._open(folder)
            options = reference.completed(options)
            saved = files.read_json(folder / files.SOURCE) if (folder / files.SOURCE).exists() else {}
            is_gone = source["state"] is None and self._base.is_gone and saved.get("key") == source["key"]
            if self._of_first_process(is_gone or (saved == source and source["state"] is not None)):
                return reference
            # Before the base takes minutes to load, and with the message that names the difference.
            read_against(reference, self._texts, self._base.tokenizer, options)
            del reference
        self._save_base(folder, replace(Options.parse(options), revision=self._base.options.revision), dtype)
        if is_first_process(self._settings.distributed):
            files.write_json(folder / files.SOURCE, source, folder)
        self._of_first_process(None)
        return self._open(folder)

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
        # A complete folder is scored again for a breakdown that it lacks, and the rows have the base's anyway.
        outputs = replace(self._outputs(folder), by_position=not self._kl)
        if self._kl:
            outputs = replace(outputs, reference=new_reference(run, self._texts, folder, options))
            score_corpus(run.corpus(self._texts), [run], options, outputs)
            return
        tokenizer = tokenizer_files(loaded.tokenizer.for_text_if_any, options.trust_remote_code)
        score_corpus(run.corpus(self._texts), [run], options, outputs)
        chunks = read_together(
            run.corpus(self._texts), options.distributed, digest_chunk, Manifest.read(folder).shards
        )
        if is_first_process(options.distributed):
            Baseline.write(folder, loaded, tokenizer, list(filter(None, chunks)))

    def _row(self, spec: ModelSpec, heading: str) -> SavedRow:
        label, folder, error = str(spec.label), None, None
        try:
            folder = self._find_or_score(spec, heading).name
        except UnusableReferenceError:
            raise
        except PplError as cause:
            warn(f"{label} is left unranked. {cause}")
            error = str(cause)
        return SavedRow(
            label, _is_local(spec), _identify(spec, folder), folder, error, digest=self._groups_digest
        )

    def _find_or_score(self, spec: ModelSpec, heading: str) -> Path:
        stem = spec.key(self._digest)
        state = self._of_first_process(spec.state())
        dtype, device = self._reference.info.dtype, choose_device(self._settings)
        if state and not self._settings.dtype and (dtype, device.type) != ("float32", "cpu"):
            # A folder without it may hold the model in its own dtype, which need not be the reference's.
            state += f"-{dtype}"
        if folder := self._of_first_process(self._finished(spec, stem, state)):
            return folder
        self._say(f"{heading}: {spec.label}")
        return self._scored(spec, stem, state)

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
        reference = self._reference
        if not read_alike(pair, self._settings) and (bos := self._bos_for_every_byte(pair[0])):
            del pair
            reference = self._base_on_every_byte(bos)
            pair = self._together(lambda: self._pair(spec, reference))
        facts = RowFacts(__version__, not self._kl or _have_same_hidden_size(pair))
        own_options = _within_context(self._settings, pair[1])
        if self._kl:
            self._note(folder, facts)
            compare_loaded(pair, self._texts, self._settings, self._outputs(folder), own_options)
            return folder
        is_by_byte = not read_alike(pair, self._settings)
        if is_by_byte:
            run, refusals = run_of_every_byte(pair[1], own_options), EVERY_BYTE_REFUSALS
        else:
            shared, refusals = shared_run(pair, self._settings)
            facts = replace(facts, has_other_ids=self._has_other_ids(shared, refusals))
            # The base's tokenizer, rules and shards, so that the two runs' blocks are the same.
            run = replace(shared, models=[replace(shared.models[0], engine=pair[1].engine)])
        base_run = reference.folder.resolve()
        if base_run.is_relative_to(own := self._folder.resolve()):
            base_run = base_run.relative_to(own)
        self._note(folder, replace(facts, base_run=str(base_run), is_by_byte=is_by_byte))
        score_corpus(run.corpus(self._texts, refusals=refusals), [run], own_options, self._outputs(folder))
        return folder

    def _note(self, folder: Path, facts: RowFacts) -> None:
        if is_first_process(self._settings.distributed) and not (folder / files.RESULT).exists():
            facts.write(folder)

    def _has_other_ids(self, run: Run, refusals: dict[str, str]) -> bool:
        if run.models[-1].own_tokenizer is None:
            return False
        corpus = run.corpus(self._texts, refusals=refusals)
        return any(read_together(corpus, self._settings.distributed, OwnIdsCheck(run).check))

    def _bos_for_every_byte(self, base: LoadedModel) -> str | None:
        """The BOS rule of a second reference, if the first lacks each document's first token."""
        run, saved = run_of_every_byte(base, self._settings), self._reference.rules
        read_together(
            run.corpus(self._texts, refusals=EVERY_BYTE_REFUSALS), self._settings.distributed, lambda _: None
        )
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
        if other.is_saved_adapter and is_name(self._base.model) and not self._is_given_as_reference:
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


def _is_local(spec: ModelSpec) -> bool:
    """Whether its label is a path. One that the user chose may hold a slash without being one."""
    label = str(spec.label)
    name = str(spec.model) if is_name(spec.model) else getattr(spec.model, "name_or_path", "")
    return not is_hub_model(label) if name and label.startswith(name) else is_local_name(label)


def _identify(spec: ModelSpec, folder: str | None) -> str:
    """A row's key. A live model's folder ends in a digest of its weights."""
    if not is_name(spec.model):
        return f"live {spec.label} {folder and folder.rpartition('-')[2]}"
    place = spec.lasting_name or str(user_path(spec.model).resolve())
    return f"{place}@{spec.options.revision}" if spec.options.revision else place


def _check_groups_are_kept(own: SavedBoard, earlier: SavedBoard | None, folder: Path) -> None:
    if earlier and earlier.group_by and not own.group_by and own.has_same_base(earlier):
        raise PplError(
            f'The leaderboard in "{folder}" has groups by {" and ".join(earlier.group_by)}, which a new row needs '
            f"too. Read the text with the same {option('group_by')}, or choose another {option('out')} folder."
        )


def _check_groups(reference: Reference, corpus: Corpus) -> None:
    """Without its hidden states, the base's run cannot be divided into other groups than it was saved with."""
    for field in corpus.group_by:
        saved = (reference.result.groups or {}).get(field, {})
        texts = {value: signature_fields(result.signature)["text"] for value, result in saved.items()}
        if not saved or any(corpus.ledger.text_digest((field, it)) != texts[it] for it in texts):
            raise PplError(
                f'The base in "{reference.folder}" was scored without these groups of "{field}", and without '
                f"KL they cannot be added. Give the base itself and another {option('out')} folder."
            )


def _have_same_hidden_size(pair: Sequence[LoadedModel]) -> bool:
    heads = (each.engine.head for each in pair)
    return len({head.weights.hidden_size for head in heads if isinstance(head, FusedHead)}) <= 1


def _within_context(options: Options, loaded: LoadedModel) -> Options:
    """The reference's window, unless that is above this model's context. Then the stride shrinks with it."""
    context, window, stride = loaded.engine.info.context, options.window or DEFAULT_WINDOW, options.stride
    if context is None or stride is None or window <= context:
        return options
    return replace(options, window=context, stride=max(stride * context // window, 1))
