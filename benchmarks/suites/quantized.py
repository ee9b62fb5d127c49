"""A base, a quantized copy of it and a text, with the answers that their own logits give."""

import copy
import functools
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pytest
import torch

import ppl
from benchmarks.suites import gguf_file, llama_cpp, texts
from benchmarks.suites.models import Loaded, Model
from benchmarks.support.harness import MissingError
from benchmarks.support.rows import Entry


@dataclass(frozen=True)
class Case:
    """Chunks under the llama.cpp protocol, which reads two tokens for each that it scores, as the default does."""

    model: Model
    chunks: int
    window: int

    def __str__(self) -> str:
        return f"{self.model.name}, {self.chunks} chunks of {self.window}"

    @property
    def rules(self) -> dict[str, Any]:
        return {"protocol": "llama.cpp", "window": self.window}

    @property
    def scored_tokens(self) -> int:
        return self.chunks * (self.window // 2 - 1)

    @property
    def flags(self) -> list[str]:
        return ["--protocol=llama.cpp", f"--window={self.window}", "--device=cpu", "--no-progress"]

    def entry(self, suite: str, contender: str, yardstick: str, **facts: Any) -> Entry:
        facts |= {"model": self.model.name, "window": self.window}
        return Entry(suite, str(self), contender, yardstick, tokens=self.scored_tokens, facts=facts)


@dataclass(frozen=True, eq=False)
class Work:
    """A base, a copy of it with other weights, a text, and a folder for what is saved of them."""

    case: Case
    base: Loaded
    other: Any
    text: str
    folder: Path

    @functools.cached_property
    def chunks(self) -> torch.Tensor:
        ids = self.base.tokenizer(self.text, add_special_tokens=False).input_ids
        return torch.tensor(ids[: self.case.chunks * self.case.window]).view(self.case.chunks, -1)

    @torch.no_grad()
    def logprobs(self, model: Any) -> Iterator[torch.Tensor]:
        for chunk in self.chunks:
            yield model(chunk[None, :-1], logits_to_keep=self.case.window // 2 - 1).logits[0].log_softmax(-1)

    @functools.cached_property
    def kl(self) -> float:
        pairs = zip(self.logprobs(self.base.model), self.logprobs(self.other), strict=True)
        return sum(float((p.exp() * (p - q)).sum()) for p, q in pairs) / self.case.scored_tokens

    @functools.cached_property
    def other_nll(self) -> float:
        pairs = zip(self.logprobs(self.other), self.chunks[:, self.case.window // 2 + 1 :], strict=True)
        return sum(float(torch.nn.functional.nll_loss(*pair)) for pair in pairs) / self.case.chunks

    @functools.cached_property
    def reference(self) -> Path:
        out, base = self.folder / "reference", self.base
        ppl.perplexity(
            base.model, self.text, tokenizer=base.tokenizer, out=out, save_reference=True, **self.case.rules
        )
        return out

    def check(self, kl: float, allowed: float = 1e-3) -> float:
        assert kl == pytest.approx(self.kl, rel=allowed), f"a KL of {kl:.6g}, not {self.kl:.6g}"
        return abs(kl - self.kl)


@functools.lru_cache(maxsize=1)
def prepare(case: Case, scratch: Path, as_gguf: bool = True) -> Work:
    """With gguf, both models are also saved as GGUF files: the base in F16, and the other in Q4_0."""
    base, folder = case.model.build(torch.device("cpu"), torch.float32), Path(tempfile.mkdtemp(dir=scratch))
    # llama.cpp wants a token for each row.
    base.model.resize_token_embeddings(len(base.tokenizer), mean_resizing=False)
    other = copy.deepcopy(base.model)
    if as_gguf and find_spec("gguf"):
        gguf_file.write(folder / "base.gguf", base.model, base.tokenizer, "F16")
        gguf_file.write(folder / "other.gguf", other, base.tokenizer, "Q4_0")
    else:
        for weight in other.parameters():
            weight.data = weight.data.to(torch.float8_e5m2).float()
    (text,) = texts.documents(base.tokenizer, [case.chunks * case.window + 8])
    (folder / "text.txt").write_bytes(text.encode())
    return Work(case, base, other, text, folder)


def require_tools(is_peer: bool) -> None:
    if not find_spec("gguf"):
        raise MissingError("needs gguf")
    if is_peer and not shutil.which(llama_cpp.PROGRAM):
        raise MissingError("needs llama.cpp on the PATH")
