"""Whole commands on one quantized model: `ppl` from safetensors and from GGUF, and llama.cpp's own program.

Each time runs from the start of the process to its end, so it includes Python's imports and the loading.
"""

import math
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from benchmarks.suites import gguf_file, llama_cpp, texts
from benchmarks.suites.commands import run_ppl
from benchmarks.suites.models import SMOLLM2, TINY_MODEL, Model
from benchmarks.support import names
from benchmarks.support.harness import Bench, MissingError
from benchmarks.support.rows import Entry

# The gguf package can write this one, so the `ppl` rows need no llama.cpp.
QUANTIZATION = "Q4_0"


@dataclass(frozen=True)
class Command:
    model: Model
    chunks: int
    window: int

    def __str__(self) -> str:
        return f"{self.model.name} in {QUANTIZATION}, {self.chunks} chunks of {self.window}"

    @property
    def scored_tokens(self) -> int:
        return self.chunks * (self.window // 2 - 1)


@dataclass(frozen=True)
class Saved:
    """A folder with the text and both forms of the model, and the mean NLL that they should give."""

    folder: Path
    nll: float


@pytest.fixture(scope="module")
def saved_cases() -> dict[Command, Saved]:
    return {}


def _rows(short: Command, long: Command) -> list[tuple[Command, str]]:
    """The two formats differ only in loading, so the long text is scored from one."""
    tools = names.FROM_GGUF, llama_cpp.PROGRAM
    return [(short, each) for each in (*tools, names.FROM_SAFETENSORS)] + [(long, each) for each in tools]


# Start-up decides the short case. In the long one, of 16,384 tokens, scoring does.
@pytest.mark.sized(
    "case, contender",
    tiny=_rows(Command(TINY_MODEL, 2, 64), Command(TINY_MODEL, 8, 64)),
    cpu=_rows(Command(SMOLLM2, 3, 512), Command(SMOLLM2, 32, 512)),
    gpu=[],
)
def test_gguf(
    bench: Bench, saved_cases: dict[Command, Saved], tmp_path: Path, case: Command, contender: str
) -> None:
    is_peer = contender == llama_cpp.PROGRAM
    if case not in saved_cases and find_spec("gguf"):
        saved_cases[case] = _save(case, tmp_path)

    def score() -> float:
        if case not in saved_cases or (is_peer and not shutil.which(contender)):
            raise MissingError("needs llama.cpp on the PATH" if case in saved_cases else "needs gguf")
        folder = saved_cases[case].folder
        model = folder / ("model" if contender == names.FROM_SAFETENSORS else "model.gguf")
        if is_peer:
            return llama_cpp.perplexity(
                model, folder / "text.txt", case.window, "-t", str(torch.get_num_threads())
            )
        flags = "--protocol=llama.cpp", f"--window={case.window}", "--device=cpu"
        return run_ppl(facts, "score", model, folder / "text.txt", *flags)["perplexity"]

    def check(perplexity: float) -> float:
        error = abs(math.log(perplexity) - saved_cases[case].nll)
        # Some builds of llama.cpp round the activations to 8 bits as well.
        assert error <= (5e-2 if is_peer else 1e-4), f"off by {error:.3g} nats a token"
        return error

    facts = {"model": case.model.name, "window": case.window, "quantization": QUANTIZATION}
    entry = Entry(names.GGUF, str(case), contender, names.FROM_GGUF, tokens=case.scored_tokens, facts=facts)
    bench(entry, score, check, whole_job=True)


@torch.no_grad()
def _save(case: Command, folder: Path) -> Saved:
    loaded = case.model.build(torch.device("cpu"), torch.float32)
    model, tokenizer = loaded.model, loaded.tokenizer
    # llama.cpp wants a token for each row.
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    gguf_file.write(folder / "model.gguf", model, tokenizer, QUANTIZATION)
    for part in (model, tokenizer):
        part.save_pretrained(folder / "model")
    (text,) = texts.documents(tokenizer, [case.chunks * case.window + 8])
    (folder / "text.txt").write_bytes(text.encode())
    ids = torch.tensor(tokenizer(text, add_special_tokens=False).input_ids[: case.chunks * case.window])
    half, losses = case.window // 2, []
    for chunk in ids.view(case.chunks, -1):
        logits = model(chunk[None, :-1], logits_to_keep=half - 1).logits[0]
        losses.append(float(torch.nn.functional.cross_entropy(logits, chunk[half + 1 :])))
    return Saved(folder, sum(losses) / case.chunks)
