"""The base of a leaderboard without KL: a plain run, with what it takes to score other models in the same way."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import torch

from fused_logprobs import Head
from ppl.errors import PplError, record_warnings
from ppl.model.engine import Engine, ModelInfo
from ppl.model.heads import FusedHead
from ppl.results.corpus import Result
from ppl.scoring.run import LoadedModel
from ppl.storage import files
from ppl.storage.integrity import read_result
from ppl.storage.manifest import Manifest, stored_rules
from ppl.storage.reference import TOKENIZER, Reference, describe_base


class Baseline(Reference):
    """A reference without hidden states or a head. It gives the protocol, the tokenizer and the text's digests."""

    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        self.folder, self._manifest = folder, Manifest.read(folder)
        facts = files.read_json(folder / files.BASELINE)
        with files.reading(folder):
            (self._run,) = self._manifest.runs
            self.rules, self.digest = stored_rules(self._run), self._run["digest"]
            self.result = Result.from_dict(read_result(folder))
            self.info, self.chunks, self._width = ModelInfo(**facts["model"]), facts["chunks"], facts["width"]
            for name, checksum in facts["files"].items():
                if files.checksum(folder / TOKENIZER / name) != checksum:
                    raise ValueError(f'"{TOKENIZER}/{name}" is not as it was saved')
        self.tokenizer = self._read_tokenizer(folder / TOKENIZER, facts["tokenizer"], trust_remote_code)

    @staticmethod
    def write(
        folder: Path, loaded: LoadedModel, tokenizer_files: dict[str, bytes], chunks: list[str]
    ) -> None:
        """Make a baseline of the complete run in `folder`."""
        for name, content in tokenizer_files.items():
            with files.atomic(folder / TOKENIZER / name, folder) as file:
                file.write(content)
        checksums = {name: files.checksum(folder / TOKENIZER / name) for name in tokenizer_files}
        facts = describe_base(loaded, chunks) | {"width": loaded.engine.head.width, "files": checksums}
        files.write_json(folder / files.BASELINE, facts, folder)

    def loaded(self, device: torch.device, backend: str) -> LoadedModel:
        record_warnings(self.result.warnings)
        engine = _DescribedEngine(self.info, self._width)
        return LoadedModel(engine, self.tokenizer, self.rules, self._manifest.shards)


class _DescribedEngine(Engine):
    """A model's context and vocabulary, which is all that it takes to read a text for it."""

    def __init__(self, info: ModelInfo, width: int) -> None:
        self.info, self.head = info, FusedHead.of(Head(torch.zeros(width, 1)), "torch")

    def hidden_states(self, batches: Iterable[Any]) -> NoReturn:
        raise PplError(f"The run of {self.info.name} was saved without its hidden states.")

    def fingerprint(self) -> dict[str, Any]:
        return {}
