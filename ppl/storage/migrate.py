"""All that is known of older run folders. They are converted to the present format as they are opened.

A complete folder is converted in memory, so it may be read-only. An unfinished one gets new parts on disk.
The imports that bring in torch are late, since `ppl filter` and saved runs need none.
"""

import math
from base64 import b64decode
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ppl.core.protocols import LM_EVAL
from ppl.errors import PplError, option, warn
from ppl.inputs.chunks import Chunk
from ppl.inputs.documents import Document
from ppl.storage import files
from ppl.storage.manifest import (
    DEFAULT_RULES,
    FORMAT,
    Manifest,
    is_quantized_by_config,
    settings_digest,
    stored_rules,
)

if TYPE_CHECKING:
    from ppl.scoring.run import Run
    from ppl.tokenizing.tokenizer import TextTokenizer

# What the settings that were added later amounted to before.
_EARLIER_SETTINGS: dict[str, Any] = {
    "special_tokens": None,
    "added": [],
    "prompted_window": None,
    "finds_markup": False,
    "follows_template": False,
}
# Format 1 had no mark.
_MARK = "migrated"


def upgrade_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """Convert run.json. Formats 1 and 2 took the whole input as one shard, which is the default of `shards`."""
    runs = [_EARLIER_SETTINGS | run | {"digest": settings_digest(run)} for run in stored.pop("tracks")]
    marks = {"format": FORMAT, "migrated_from": stored["format"], "mark": stored.get("mark") or _MARK}
    return stored | marks | {"runs": runs}


def upgrade_reference(facts: dict[str, Any]) -> dict[str, Any]:
    """Convert reference.json."""
    if "units" not in facts:
        return facts
    return facts | {"chunks": facts["units"], "model": facts["model"] | {"from_gguf": facts["from_gguf"]}}


def warn_of_faults(folder: Path, manifest: Manifest, model_name: str | None) -> None:
    """Warn of what may be wrong with a result of format 1, where the text is not at hand to check it."""
    for fault in _faults(manifest, model_name or "") if manifest.migrated_from == 1 else ():
        warn(
            f'"{folder}" was saved by an earlier version, which {fault}. Score it again into another folder.'
        )


def _faults(manifest: Manifest, model_name: str) -> Iterator[str]:
    if model_name.lower().endswith(".gguf"):
        yield "skipped any RoPE scaling in a GGUF file, and could misread its tokenizer"
    for run in manifest.runs:
        _, adds_bos, _ = run["tokenizer"] or (None, False, None)
        if adds_bos and run["protocol"] == LM_EVAL.name:
            yield "gave each text one BOS where lm-eval gives two"
        if any(model["adapter"].get("alora_invocation_tokens") for model in run["models"]):
            yield "let an activated LoRA see later tokens"


def upgrade_parts(folder: Path, manifest: Manifest) -> None:
    """Write the parts of format 1 again, with their missing columns and with a checksum in their names."""
    from ppl.storage.parts import read_part, write_part

    for path in sorted((folder / files.PARTS).glob("[0-9]*/*.parquet")) if manifest.mark == _MARK else ():
        if f"-{_MARK}-" in path.name:
            continue
        # A later release that went on with the run gave its parts a checksum, but no mark.
        if (table := read_part(path) or _read_without_checksum(path)) is not None:
            added = (
                {} if "context" not in table.column_names else {"window_offset": np.zeros(len(table), int)}
            )
            if "base_nll" in table.column_names:
                added |= {"base_squares": np.square(table["base_nll"]), "base_kl": np.zeros_like(table["kl"])}
            for name in added.keys() - table.column_names:
                table = table.append_column(name, [added[name]])
            stem = path.stem.partition("-")[0]
            write_part(path.parent, f"{stem}-{_MARK}", table.drop_columns({"misses"} & {*table.column_names}))
        path.unlink()


def _read_without_checksum(path: Path) -> pa.Table | None:
    """Read a part, or return None if it is damaged. Its pages have checksums, and its footer is redundant."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            table = file.read(use_threads=False)
            _check_footer(file)
            is_whole = len(table) == file.metadata.num_rows and len(path.stem.rpartition("-")[2]) < 64
    except (OSError, ValueError, pa.ArrowException):
        return None
    return table if is_whole and {b"facts", b"digest"} & set(table.schema.metadata or ()) else None


def _check_footer(file: pq.ParquetFile) -> None:
    """Check a footer without a checksum. pyarrow saves the schema and the metadata twice, so both must agree."""
    metadata = dict(file.metadata.metadata or {})
    second = pa.ipc.read_schema(pa.py_buffer(b64decode(metadata.pop(b"ARROW:schema", b""))))
    if not second.equals(file.schema_arrow) or (second.metadata or {}) != metadata:
        raise ValueError("its footer contradicts itself")


def check_unsealed(file: pq.ParquetFile, name: str, totals: Mapping[str, Any]) -> None:
    """Check a table of format 1 or 2, which has no checksum, against itself and its result's totals."""
    _check_footer(file)
    sums: dict[str, Any] = Counter()
    last = -1
    for batch in file.iter_batches(use_threads=False):
        batch.validate(full=True)
        if name == files.TOKENS:
            sums.update(nll=-batch["logprob"].to_numpy().sum(), tokens=len(batch))
        else:
            sums.update({column: batch[column].to_numpy().sum() for column in ("nll", "tokens")})
            numbers = batch["index" if name == files.DOCUMENTS else "block"].to_numpy()
            if (np.diff(numbers, prepend=last) <= 0).any():
                raise ValueError("its rows are out of order")
            last = numbers[-1]
        if "bytes" in batch.schema.names and totals["bytes"] is not None:
            sums.update(bytes=batch["bytes"].to_numpy().sum())
        if name == files.DOCUMENTS:
            sums.update(documents=len(batch))
            _check_documents(batch)
    for column in {"nll", "tokens", *sums}:
        if not math.isclose(sums[column], float(totals[column]), rel_tol=1e-9 if column == "nll" else 0):
            raise ValueError(f'its "{column}" and that of {files.RESULT} differ')


def _check_documents(batch: pa.RecordBatch) -> None:
    """Check each row's loss against its own perplexity, since a change to one row can vanish in the total."""
    index, nll, tokens = (batch[column].to_numpy() for column in ("index", "nll", "tokens"))
    perplexity = batch["perplexity"].to_numpy(zero_copy_only=False)
    with np.errstate(all="ignore"):
        agrees = np.allclose(np.exp(nll / tokens), perplexity, rtol=1e-13, atol=0, equal_nan=True)
    if "row" in batch.schema.names:
        # A row's number goes up as the document's does, except within a packed row.
        rows = batch["row"].to_numpy()
        agrees &= (
            0 <= rows[0] <= index[0] and ((np.diff(rows) == np.diff(index)) | (np.diff(rows) == 0)).all()
        )
    if not agrees:
        raise ValueError("its columns contradict each other")


class EarlierRuns:
    """Decides whether older work stands. It does unless its version gave a document other ids or windows."""

    def __init__(self, folder: Path, stored: Manifest, wanted: Manifest, runs: Sequence["Run"]) -> None:
        self._folder, self._readings = folder, list[_Reading]()
        # `stored`, with today's settings wherever `check` compares the ids and windows instead.
        self.manifest = stored
        self.remark = ""
        if stored.migrated_from and [len(each["models"]) for each in stored.runs] == [
            len(it.models) for it in runs
        ]:
            self._readings = [
                _Reading(*pair, stored.migrated_from) for pair in zip(runs, stored.runs, strict=True)
            ]
            self.manifest = replace(stored, runs=list(map(_Reading.accepted, self._readings, wanted.runs)))
            self.remark = (
                " If this is the same command, an earlier version misread the model or its tokenizer."
            )

    def check(self, chunk: Chunk) -> Chunk:
        for reading in self._readings:
            if document := reading.misread(chunk.documents):
                raise PplError(
                    f'"{self._folder}" was saved by an earlier version, which misread {document.name}: it now gets '
                    f"other token ids or windows. Score the text again into another {option('out')} folder."
                )
        return chunk


class _Reading:
    """How an earlier version read the text of one run, whose settings it saved as `stored`."""

    def __init__(self, run: "Run", stored: dict[str, Any], format: int) -> None:
        self._run, self._stored, self._format, self._rules = run, stored, format, stored_rules(stored)
        self._rebuilt = self._rebuilt_tokenizer()

    def accepted(self, wanted: dict[str, Any]) -> dict[str, Any]:
        settings = self._stored | {name: wanted[name] for name in DEFAULT_RULES}
        if self._rebuilt:
            settings["tokenizer"] = [wanted["tokenizer"][0], *settings["tokenizer"][1:]]
        return settings | {"models": list(map(_accepted_model, settings["models"], wanted["models"]))}

    def misread(self, documents: list[Document]) -> Document | None:
        """The first of these documents that the earlier version read otherwise."""
        for document in documents if self._format == 1 else ():
            if document.text and self._misread_special_token(document):
                return document
        suspects = list(filter(self._may_differ, documents))
        if suspects and self._differ(suspects):
            return next(document for document in suspects if self._differ([document]))
        return None

    def _may_differ(self, document: Document) -> bool:
        """Whether the document needs a check. Tokenizing is slow, and most documents need none."""
        from ppl.tokenizing.ids import takes_bos

        rules = self._run.rules
        if document.kind != "text" and document.size >= rules.window and rules.prompted_window:
            return True
        if not document.text:
            return False
        tokenizer = self._run.tokenizer.for_text
        return bool(
            self._rebuilt
            or takes_bos(tokenizer, rules) != takes_bos(tokenizer, self._rules)
            or (document.kind != "chat" and tokenizer.spelled_special.search(document.text))
        )

    def _differ(self, documents: list[Document]) -> bool:
        from ppl.scoring.window_table import WindowTable
        from ppl.tokenizing.ids import tokenize

        present = self._run.tokenizer
        earlier = replace(present, source=self._rebuilt) if self._rebuilt else present
        readings = (earlier, self._rules), (present, self._run.rules)
        return (
            len({WindowTable(tokenize(documents, it, rules), rules).digest() for it, rules in readings}) > 1
        )

    def _misread_special_token(self, document: Document) -> bool:
        """Whether format 1 misread a special token, by tokenizing what follows it as the start of a text."""
        from ppl.tokenizing.ids import text_prefix

        tokenizer, rules = self._run.tokenizer.for_text, self._run.rules
        starts = filter(None, map(tokenizer.spelling, (tokenizer.bos, text_prefix(tokenizer, rules))))
        takes_prefix = document.kind != "chat" and rules.bos_rule(tokenizer.adds_bos) != "never"
        if not (document.literals or (takes_prefix and document.text.startswith(tuple(starts)))):
            return False
        alone, after = tokenizer.encode([b"a"])[0], tokenizer.encode_after_special(b"a")
        return rules.protocol.calls_tokenizer or alone.ids.tolist() != after.ids.tolist()

    def _rebuilt_tokenizer(self) -> "TextTokenizer | None":
        """The tokenizer that transformers builds, if the run was scored with that and not with today's."""
        from transformers import AutoTokenizer

        from ppl.checkpoints.locating import Checkpoint
        from ppl.tokenizing.tokenizer import TextTokenizer

        name, present = self._run.engines[0].info.name, self._run.tokenizer.for_text_if_any
        digest, *_ = self._stored["tokenizer"] or [None]
        if present is None:
            return None
        earlier = present.rebuilt
        if self._format == 1 and name.lower().endswith(".gguf") and digest not in (None, present.digest):
            checkpoint = Checkpoint(name)
            with checkpoint.explaining_errors("tokenizer"):
                path = checkpoint.gguf_paths()[0].absolute()
                earlier = TextTokenizer.of(AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name))
        return earlier if earlier and earlier.digest == digest else None


def _accepted_model(stored: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """The model as format 1 recorded it: without an adapter's scale, and with only the config's quantization."""
    is_unknown = (
        "quantization" not in stored and wanted.get("quantization") and not is_quantized_by_config(wanted)
    )
    unrecorded = {name: wanted[name] for name in ("adapter scales", "quantization") if name in wanted}
    return unrecorded | ({"quantization": "not recorded"} if is_unknown else {}) | stored
