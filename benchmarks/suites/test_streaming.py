"""Whole commands on streamed Q4_K_M files: beside llama.cpp, beside the whole model, and as they grow."""

import functools
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pytest
import torch

from benchmarks.suites import large_gguf, llama_cpp, texts
from benchmarks.suites.commands import run_ppl
from benchmarks.suites.models import LLAMA_3_1B_MODEL, LLAMA_3_MODEL, TINY_MODEL, RandomWeights
from benchmarks.suites.quantized import Case, require_tools
from benchmarks.support import heads, names
from benchmarks.support.harness import Bench

# A K-quant's block has 256 values.
_BODY = TINY_MODEL.body | {"intermediate_size": 256, "head_dim": 128}
TINY = Case(RandomWeights(heads.Shape("Tiny", 256, 1024), "llama", _BODY), 2, 64)
_BODY_WIDE = _BODY | {"num_hidden_layers": 8, "num_attention_heads": 8, "intermediate_size": 1024}
WIDE = Case(RandomWeights(heads.Shape("Wide", 1024, 1024), "llama", _BODY_WIDE), 16, 512)


@dataclass(frozen=True)
class Files:
    """A case's model and text, and the perplexity that each of its contenders has found."""

    case: Case
    model: Path
    text: Path
    found: dict[str, float] = field(default_factory=dict)

    def score(self, facts: dict[str, Any], *flags: str) -> float:
        result = run_ppl(facts, "score", self.model, self.text, *self.case.flags, *flags)
        assert (result["tokens"], result["quantization"]) == (self.case.scored_tokens, "Q4_K_M")
        return result["perplexity"]

    def check(self, contender: str, allowed: float, perplexity: float) -> float | None:
        """Hold it against the case's first contender, since no plain model of this size fits in memory."""
        first = next(iter(self.found.values()), None)
        self.found[contender] = perplexity
        error = None if first is None else abs(math.log(perplexity / first))
        assert error is None or error <= allowed, f"off by {error:.3g} nats a token"
        return error


@pytest.fixture(scope="module")
def scratch() -> Iterator[Path]:
    """A folder that is deleted at once. pytest would keep these gigabytes for three more runs."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@functools.lru_cache(maxsize=1)
def prepare(case: Case, scratch: Path) -> Files:
    files = Files(case, scratch / "model.gguf", scratch / "text.txt")
    assert isinstance(case.model, RandomWeights)
    (text,) = texts.documents(large_gguf.write(files.model, case.model), [case.chunks * case.window + 8])
    files.text.write_bytes(text.encode())
    return files


@pytest.mark.parametrize("contender", [llama_cpp.PROGRAM, names.IN_SIX_GIB])
@pytest.mark.sized("case", tiny=[TINY], cpu=[Case(LLAMA_3_MODEL, 8, 512)], gpu=[])
def test_large_model(bench: Bench, scratch: Path, case: Case, contender: str) -> None:
    pytest.importorskip("gguf")
    files, entry = prepare(case, scratch), case.entry(names.LARGE_MODEL, contender, llama_cpp.PROGRAM)

    def score() -> float:
        if contender == names.IN_SIX_GIB:
            return files.score(entry.facts, "--max-memory=6GiB")
        require_tools(is_peer=True)
        return llama_cpp.perplexity(files.model, files.text, case.window, "-t", str(torch.get_num_threads()))

    # llama.cpp rounds the activations to 8 bits as well.
    bench(entry, score, functools.partial(files.check, contender, 2e-2), whole_job=True, once=True)


@pytest.mark.parametrize("contender", [names.HELD_WHOLE, names.STREAMED])
@pytest.mark.sized("case", tiny=[replace(TINY, chunks=3)], cpu=[Case(LLAMA_3_1B_MODEL, 16, 512)], gpu=[])
def test_streamed_beside_whole(bench: Bench, scratch: Path, case: Case, contender: str) -> None:
    pytest.importorskip("gguf")
    files, entry = prepare(case, scratch), case.entry(names.STREAMING, contender, names.HELD_WHOLE)
    flag = "--stream-layers" if contender == names.STREAMED else "--no-stream-layers"
    score = functools.partial(files.score, entry.facts, flag)
    bench(entry, score, functools.partial(files.check, contender, 1e-5), whole_job=True)


@pytest.mark.parametrize("contender", [names.ONE_TEXT, names.TWICE_THE_LAYERS, names.TEN_TEXTS])
@pytest.mark.sized("case", tiny=[], cpu=[WIDE], gpu=[])
def test_streamed_memory(bench: Bench, scratch: Path, case: Case, contender: str) -> None:
    """The limit is so low that the shortest text fills a sweep."""
    pytest.importorskip("gguf")
    entry, model = case.entry(names.STREAMED_MEMORY, contender, names.ONE_TEXT, limit_mib=1200), case.model
    assert isinstance(model, RandomWeights)
    if contender == names.TWICE_THE_LAYERS:
        deeper = model.body | {"num_hidden_layers": 2 * model.body["num_hidden_layers"]}
        case = replace(case, model=replace(model, body=deeper))
    elif contender == names.TEN_TEXTS:
        case = replace(case, chunks=10 * case.chunks)
    flags = "--stream-layers", f"--max-memory={entry.facts['limit_mib']}MiB"

    def check(perplexity: float) -> None:
        # Logits with a deviation of 3 give a random token a loss of about log V + 3²/2.
        assert abs(math.log(perplexity / model.head.vocab_size) - 4.5) < 1

    score = functools.partial(prepare(case, scratch).score, entry.facts, *flags)
    bench(replace(entry, tokens=case.scored_tokens), score, check, whole_job=True, once=True)
