"""A saved reference: besides the hidden states, a model's head, its tokenizer, and digests of the text."""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from fused_logprobs import Head
from ppl.core.options import Options
from ppl.core.protocols import PROTOCOLS
from ppl.core.signature import signature_fields
from ppl.errors import PplError, first_line, option, record_warnings
from ppl.inputs.chunks import Chunk
from ppl.model.engine import ModelInfo
from ppl.results.corpus import Result
from ppl.scoring.run import LoadedModel
from ppl.storage import files
from ppl.storage.integrity import read_result
from ppl.storage.manifest import RULES, Manifest, named_folder, stored_rules
from ppl.storage.migrate import upgrade_reference
from ppl.storage.states import ReferenceEngine, UnusableReferenceError, damaged
from ppl.storage.tensor_files import tensor_draft
from ppl.tokenizing.loading import ModelTokenizer, read_tokenizer, save_tokenizer
from ppl.tokenizing.matching import tokenizer_difference
from ppl.tokenizing.tokenizer import TextTokenizer

_FACTS = "reference.json"
_HEAD = "head.safetensors"
TOKENIZER = "tokenizer"


def text_digest(chunk: Chunk) -> str:
    """A digest of a chunk's text without its documents' ids, so that the file may be renamed."""
    return hashlib.sha256(b"".join(each.fingerprint() for each in chunk.documents if each.size)).hexdigest()


def describe_base(loaded: LoadedModel, chunks: list[str]) -> dict[str, Any]:
    """What is saved of a base so that other models can read its text as it did."""
    tokenizer = {name: getattr(loaded.tokenizer, name) for name in ("bos", "prefix", "chat_template")}
    return {"model": asdict(loaded.engine.info), "tokenizer": tokenizer, "chunks": chunks}


@dataclass(frozen=True)
class NewReference:
    """What a run writes beside its hidden states, once they are all there."""

    loaded: LoadedModel
    head: Head
    tokenizer_files: dict[str, bytes]
    # The `text_digest` of each chunk.
    chunks: list[str]

    def write(self, folder: Path) -> dict[str, str]:
        """Write the reference's files, and return the checksum of each."""
        own, scratch = folder / files.REFERENCE, folder / files.PARTS
        head = self.head
        facts = describe_base(self.loaded, self.chunks) | {
            "head": {"scale": head.scale, "softcap": head.softcap}
        }
        contents = {f"{TOKENIZER}/{name}": content for name, content in self.tokenizer_files.items()}
        contents[_FACTS] = json.dumps(facts, indent=2).encode()
        for name, content in contents.items():
            with files.atomic(own / name, scratch) as file:
                file.write(content)
        tensors = {"weight": head.weight} | ({} if head.bias is None else {"bias": head.bias})
        with tensor_draft(tensors, own, scratch) as draft:
            draft.replace(own / _HEAD)
        return {name: str(files.checksum(own / name)) for name in (*contents, _HEAD)}


def tokenizer_files(tokenizer: TextTokenizer | None, trust_remote_code: bool) -> dict[str, bytes]:
    """The tokenizer as a reference keeps it. It is read back now, when a fault has cost no scoring."""
    if tokenizer is None:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            save_tokenizer(tokenizer, Path(folder))
            difference = tokenizer_difference(tokenizer, read_tokenizer(Path(folder), trust_remote_code))
        # A tokenizer's own code may fail in any way.
        except Exception as error:
            difference = first_line(error)
        if difference:
            raise PplError(
                f"A reference holds its tokenizer, and this one does not come back as it was saved: {difference}. "
                f"Name a fast tokenizer with {option('tokenizer')}, or compare with both models in memory."
            )
        return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}


class Reference:
    """A complete run that was saved with its reference. All but the hidden states are verified as it is opened."""

    def __init__(self, folder: str | PathLike[str], trust_remote_code: bool = False) -> None:
        self.folder = named_folder(folder)
        self._manifest = manifest = Manifest.read(self.folder)
        if manifest.reference is None:
            raise PplError(
                f'"{folder}" holds a run without a reference, so it can be compared only with another saved run. '
                f"To compare models with it, score its model again with {option('save_reference', True)}."
            )
        if not (self.folder / files.RESULT).is_file():
            raise PplError(
                f'The reference in "{folder}" is not complete. Run its command again to finish it.'
            )
        own = self.folder / files.REFERENCE
        with files.reading(self.folder):
            for name in (_FACTS, _HEAD, *manifest.reference.keys() - {_FACTS, _HEAD}):
                if files.checksum(own / name) != manifest.reference[name]:
                    raise damaged(own / name, self.folder)
            (self._run,) = manifest.runs
            self.rules = stored_rules(self._run)
            self.result = Result.from_dict(read_result(self.folder))
        facts = upgrade_reference(files.read_json(own / _FACTS))
        self.info = ModelInfo(**facts["model"])
        self.chunks: list[str] = facts["chunks"]
        tensors = safetensors.torch.load_file(own / _HEAD)
        self._head = Head(tensors["weight"], tensors.get("bias"), **facts["head"])
        self.tokenizer = self._read_tokenizer(own / TOKENIZER, facts["tokenizer"], trust_remote_code)
        self.digest: str = self._run["digest"]

    def _read_tokenizer(
        self, folder: Path, settings: dict[str, Any], trust_remote_code: bool
    ) -> ModelTokenizer:
        tokenizer = None
        if self._run["tokenizer"] is not None:
            tokenizer = read_tokenizer(folder, trust_remote_code)
            # It is slow to work out, and was seen to be this one when the files were saved.
            tokenizer.digest = self._run["tokenizer"][0]
            tokenizer.gguf_name = self.info.name if self.info.from_gguf else None
        return ModelTokenizer(tokenizer, **settings)

    def completed(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options with the reference's protocol. One that was given must mean the same."""
        given, stored = Options.parse(options), {name: self._run[name] for name in RULES}
        parses = PROTOCOLS[stored["protocol"]].parses_special_tokens
        in_effect = {"special_tokens": "parse" if parses else "text"} | signature_fields(
            self.result.signature
        )
        differences = [
            f"{option(name, in_effect[name] if name in ('bos', 'special_tokens') else value)}, "
            f"not {option(name, getattr(given, name))}"
            for name, value in stored.items()
            if options.get(name) is not None and getattr(given, name) not in (value, in_effect.get(name))
        ]
        if "longest_window" in in_effect and given.window == self.rules.window:
            differences.append(f"no {option('window')}, so that long chats and completions stayed whole")
        if differences:
            raise PplError(
                f'The reference in "{self.folder}" was saved with another protocol: {"; ".join(differences)}. '
                f"Leave that out to take the reference's, or save a new one in another {option('out')} folder."
            )
        # These give the same rules again, if the base has to be scored once more.
        if self.rules.prompted_window:
            stored["window"] = None
        if not self.rules.finds_markup:
            stored["special_tokens"] = "parse" if self.rules.parses_special_tokens else "text"
        template = options.get("chat_template") or self.tokenizer.chat_template
        return dict(options) | stored | {"chat_template": template}

    def loaded(self, device: torch.device, backend: str) -> LoadedModel:
        record_warnings(self.result.warnings)
        bias = None if self._head.bias is None else self._head.bias.to(device)
        head = replace(self._head, weight=self._head.weight.to(device), bias=bias)
        engine = ReferenceEngine(self.folder, self._manifest, self.info, head, backend)
        return LoadedModel(engine, self.tokenizer, self.rules, self._manifest.shards)

    def read_with(self, tokenizer: TextTokenizer | None, chat_template: str | None) -> None:
        """Use the tokenizer and the template that the user names, as they may have done for the reference."""
        own = self.tokenizer.for_text_if_any
        if tokenizer and own and (difference := tokenizer_difference(own, tokenizer)):
            raise UnusableReferenceError(
                f'The reference in "{self.folder}" was saved with another tokenizer: {difference}. '
                f"Leave {option('tokenizer')} out to take the reference's."
            )
        self.tokenizer = replace(self.tokenizer, source=tokenizer or own, chat_template=chat_template)
