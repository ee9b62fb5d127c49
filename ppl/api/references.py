"""Check, before any scoring, that a reference can be saved, or that a saved one fits the text."""

import shutil
import sys
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from ppl.api.loading import resolve_tokenizer
from ppl.core.options import Options
from ppl.core.processes import is_first_process
from ppl.errors import PplError, is_on_command_line, option
from ppl.inputs.chunks import CHUNKS_PER_SHARD, Chunk
from ppl.inputs.corpus import Corpus
from ppl.inputs.rows import Source
from ppl.pipeline import read_together
from ppl.results.values import binary_units
from ppl.scoring.division import RankSlice
from ppl.scoring.run import Run
from ppl.scoring.window_table import WindowTable
from ppl.storage import files
from ppl.storage.manifest import Manifest
from ppl.storage.reference import NewReference, Reference, text_digest, tokenizer_files
from ppl.tokenizing.ids import tokenize
from ppl.tokenizing.loading import load_chat_template

# For the run's tables and its parts, and for each state's place in its file.
_SPARE_BYTES, _SPARE_BYTES_PER_TOKEN = 1 << 20, 8


def new_reference(run: Run, texts: Source, out: str | PathLike[str], options: Options) -> NewReference:
    """Tokenizes the whole text to find the reference's size, and stops as soon as that is above the disk's room."""
    (loaded,), (engine,), folder = run.models, run.engines, Path(out)
    if engine.idle_pass:
        raise PplError("A sharded model cannot be saved as a reference. Give its checkpoint's name.")
    # Its owner may have adapted its head since it was loaded.
    with engine.session(options.distributed):
        head = engine.head_matrix()
    saved_tokenizer = tokenizer_files(loaded.tokenizer.for_text_if_any, options.trust_remote_code)
    fixed = head.weight.nbytes + sum(map(len, saved_tokenizer.values()))
    row_bytes = head.hidden_size * engine.states_dtype.itemsize
    room, own_tokens = _room(folder), 0

    def check_room(tokens: int) -> None:
        if (needed := fixed + _SPARE_BYTES + tokens * (row_bytes + _SPARE_BYTES_PER_TOKEN)) > room:
            raise PplError(
                f'The reference needs at least {binary_units(needed)} of disk, and "{out}" has room for '
                f"{binary_units(room)}. Free some space, give {option('out')} a folder on another disk, or use a "
                f"shorter text: each scored token takes {row_bytes:,} bytes."
            )

    def measure(own: RankSlice) -> tuple[int, str | None]:
        nonlocal own_tokens
        tokenized = tokenize(own.documents, run.tokenizer, run.rules) if own.documents else []
        tokens = WindowTable(tokenized, run.rules).scored_tokens if tokenized else 0
        check_room(own_tokens := own_tokens + tokens)
        return tokens, digest_chunk(own)

    if (folder / files.RESULT).exists():
        return NewReference(loaded, head, saved_tokenizer, [])
    shards = Manifest.read(folder).shards if (folder / files.MANIFEST).exists() else None
    measured = read_together(run.corpus(texts), options.distributed, measure, shards)
    tokens, chunks = sum(count for count, _ in measured), [digest for _, digest in measured if digest]
    check_room(tokens)
    if tokens and (options.progress or is_on_command_line()) and is_first_process(options.distributed):
        size = binary_units(fixed + tokens * row_bytes)
        print(
            f"The reference takes {size} on disk, for {tokens:,} scored tokens.", file=sys.stderr, flush=True
        )
    return NewReference(loaded, head, saved_tokenizer, chunks)


def digest_chunk(own: RankSlice) -> str | None:
    """The digest of a chunk's text, from the one process whose slice begins it."""
    return text_digest(own.chunk) if own.start == 0 else None


def _room(folder: Path) -> int:
    """The disk's free bytes, and those that an unfinished run has filled already."""
    with files.writing_in(folder):
        nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        written = sum(file.stat().st_size for file in (folder / files.REFERENCE).glob("*/*.safetensors"))
        return shutil.disk_usage(nearest).free + written


def read_against(reference: Reference, texts: Source, tokenizer: Any, options: Mapping[str, Any]) -> Corpus:
    """The corpus, read to its end, if it is the reference's. `options` are those that the reference has completed."""
    settings = Options.parse(options)
    given = None if tokenizer is None else resolve_tokenizer(tokenizer, settings)
    reference.read_with(given, load_chat_template(settings.chat_template))
    corpus = Run.of([reference.loaded(torch.device("cpu"), "torch")], settings).corpus(texts)
    known = {None, *reference.chunks}

    def check(own: RankSlice) -> tuple[str | None, str]:
        digest, where = digest_chunk(own), f"differs in {_name_documents(own.chunk)}"
        # So that a long wrong text is refused at once. The order is checked when all have read.
        if digest not in known:
            raise _another_text(reference, corpus, where)
        return digest, where

    found = [each for each in read_together(corpus, settings.distributed, check) if each[0]]
    for expected, (digest, where) in zip([*reference.chunks, None], found, strict=False):
        if digest != expected:
            raise _another_text(reference, corpus, where)
    if len(found) < len(reference.chunks):
        count = corpus.ledger.count("indices") - corpus.ledger.count("skipped_rows")
        raise _another_text(reference, corpus, f"ends after {count:,}")
    return corpus


def digest_rows(corpus: Corpus) -> tuple[str, dict[str, dict[str, str | None]]]:
    """Digests of what a reference leaves open: the rows with their ids, and the groups."""
    ledger = corpus.ledger
    # With one shard, these are the digests by which a release's leaderboards named their rows.
    is_one_shard = len(corpus.shards) == 1
    digest_of = corpus.joined_digest if is_one_shard else ledger.text_digest
    # With several, each process has met the values in an order of its own.
    order = list if is_one_shard else sorted
    groups = {
        name: {value: digest_of((name, value)) for value in order(values)}
        for name, values in ledger.values.items()
    }
    return corpus.stream_digest if is_one_shard else ledger.digest, groups


def _name_documents(chunk: Chunk) -> str:
    first, last = chunk.documents[0], chunk.documents[-1]
    if chunk.number >= CHUNKS_PER_SHARD:
        return f"{first.origin.place} or soon after"
    return first.name if first is last else f"documents {first.index:,} to {last.index:,}"


def _another_text(reference: Reference, corpus: Corpus, how: str) -> PplError:
    count, template = reference.result.documents, " and chat template" * ("chat" in corpus.ledger.kinds())
    return PplError(
        f'The reference in "{reference.folder}" was saved on another text, of {count:,} document{"s" * (count != 1)}. '
        f"This one {how}. Give the same text and input options{template}, "
        f"or save a new reference in another {option('out')} folder."
    )
