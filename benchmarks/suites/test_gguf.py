"""Whole commands on one quantized model: `ppl` from GGUF and from safetensors, and llama.cpp's own program.

Each time runs from the start of the process to its end, so it includes Python's imports and the loading.
"""

import math

import pytest
import torch

from benchmarks.suites import llama_cpp
from benchmarks.suites.commands import run_ppl
from benchmarks.suites.models import SMOLLM2, TINY_MODEL
from benchmarks.suites.quantized import Case, prepare, require_tools
from benchmarks.support import names
from benchmarks.support.harness import Bench


def _rows(short: Case, long: Case) -> list[tuple[Case, str]]:
    """The two formats differ only in loading, so the long text is scored from one."""
    tools = names.FROM_GGUF, llama_cpp.PROGRAM
    return [(short, each) for each in (*tools, names.FROM_SAFETENSORS)] + [(long, each) for each in tools]


# Start-up decides the short case. In the long one, of 16,384 tokens, scoring does.
@pytest.mark.sized(
    "case, contender",
    tiny=_rows(Case(TINY_MODEL, 2, 64), Case(TINY_MODEL, 8, 64)),
    cpu=_rows(Case(SMOLLM2, 3, 512), Case(SMOLLM2, 32, 512)),
    gpu=[],
)
def test_gguf(bench: Bench, tmp_path_factory: pytest.TempPathFactory, case: Case, contender: str) -> None:
    work, is_peer = prepare(case, tmp_path_factory.getbasetemp()), contender == llama_cpp.PROGRAM
    model, text = work.folder / "other.gguf", work.folder / "text.txt"
    if contender == names.FROM_SAFETENSORS:
        model = work.folder / "safetensors"
        for part in (work.other, work.base.tokenizer):
            part.save_pretrained(model)
    entry = case.entry(names.GGUF, contender, names.FROM_GGUF)

    def score() -> float:
        require_tools(is_peer)
        if is_peer:
            return llama_cpp.perplexity(model, text, case.window, "-t", str(torch.get_num_threads()))
        return run_ppl(entry.facts, "score", model, text, *case.flags)["perplexity"]

    def check(perplexity: float) -> float:
        error = abs(math.log(perplexity) - work.other_nll)
        # Some builds of llama.cpp round the activations to 8 bits as well.
        assert error <= (5e-2 if is_peer else 1e-4), f"off by {error:.3g} nats a token"
        return error

    bench(entry, score, check, whole_job=True)
