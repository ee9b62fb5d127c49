"""Models against a saved reference: one more of them, six in a leaderboard, and one beside llama.cpp's KL."""

import functools
import os
import shutil
from collections import deque
from pathlib import Path
from typing import Any

import pytest
import torch

import ppl
from benchmarks.suites import llama_cpp, texts
from benchmarks.suites.commands import run_ppl
from benchmarks.suites.models import SMOLLM2, TINY_MODEL, RandomWeights, load
from benchmarks.suites.quantized import Case, prepare, require_tools
from benchmarks.support import heads, names
from benchmarks.support.harness import Bench
from benchmarks.support.rows import Entry
from fused_logprobs.chunked.blocks import CPU_BLOCK, matmul_blocks

MIB = 2**20
CPU = torch.device("cpu")
# Its hidden states are most of what it costs, so they would show if they piled up.
WIDE = RandomWeights(heads.Shape("Wide", 512, 1024), "llama", TINY_MODEL.body)
# llama.cpp gives no KL for under 100 tokens.
SIZES = {"tiny": [Case(TINY_MODEL, 4, 64)], "cpu": [Case(SMOLLM2, 5, 512)], "gpu": []}


@pytest.mark.parametrize("contender", [names.ALONE_AND_MATMUL, names.AGAINST_REFERENCE])
@pytest.mark.sized("case", **SIZES)
def test_one_more_model(
    bench: Bench, tmp_path_factory: pytest.TempPathFactory, case: Case, contender: str
) -> None:
    """The model is loaded already. Opening and verifying the reference counts."""
    work = prepare(case, tmp_path_factory.getbasetemp())
    tokenizer, reference, head = work.base.tokenizer, work.reference, work.base.model.lm_head.weight.detach()
    hidden = torch.randn(case.scored_tokens, head.shape[1])

    def alone() -> int:
        for rows in hidden.split(CPU_BLOCK[0]):
            deque(matmul_blocks(rows, head, rows.new_zeros(len(rows))), maxlen=0)
        return ppl.perplexity(work.other, work.text, tokenizer=tokenizer, **case.rules).tokens

    def against_reference() -> float | None:
        return ppl.compare(reference, work.other, work.text, other_tokenizer=tokenizer).kl

    def check_count(tokens: int) -> None:
        assert tokens == case.scored_tokens

    calls = (alone, check_count) if contender == names.ALONE_AND_MATMUL else (against_reference, work.check)
    bench(case.entry(names.ONE_MORE, contender, names.ALONE_AND_MATMUL), *calls, whole_job=True)


@pytest.mark.parametrize("contender", [names.SCORE_COMMAND, names.COMPARE_COMMAND, names.LLAMA_CPP_KL])
@pytest.mark.sized("case", **SIZES)
def test_kl_command(
    bench: Bench, tmp_path_factory: pytest.TempPathFactory, case: Case, contender: str
) -> None:
    """From a process's start to its end, on the same GGUF file. Each tool has saved its base beforehand."""
    work = prepare(case, tmp_path_factory.getbasetemp())
    model, text, logits = (work.folder / name for name in ("other.gguf", "text.txt", "logits.bin"))
    entry = case.entry(names.KL_COMMAND, contender, names.SCORE_COMMAND)
    is_peer, threads = contender == names.LLAMA_CPP_KL, str(torch.get_num_threads())
    if is_peer and model.exists() and shutil.which(llama_cpp.PROGRAM):
        flags = "-t", threads, "--kl-divergence-base", str(logits)
        llama_cpp.perplexity(work.folder / "base.gguf", text, case.window, *flags)
        entry.facts["stored_mib"] = logits.stat().st_size / MIB
    elif contender == names.COMPARE_COMMAND:
        head = work.base.model.lm_head.weight
        entry.facts["stored_mib"] = sum(each.stat().st_size for each in work.reference.rglob("*.*")) / MIB
        entry.facts["head_mib"] = head.nbytes / MIB
        entry.facts["needed_mib"] = (head.nbytes + case.scored_tokens * head[0].nbytes) / MIB

    def command() -> dict[str, Any]:
        require_tools(is_peer)
        if is_peer:
            return {"kl": llama_cpp.mean_kl(model, text, case.window, logits, "-t", threads)}
        verb = ["score"] if contender == names.SCORE_COMMAND else ["compare", work.reference]
        return run_ppl(entry.facts, *verb, model, text, *case.flags)

    def check(figures: dict[str, Any]) -> float | None:
        if contender == names.SCORE_COMMAND:
            assert figures["tokens"] == case.scored_tokens
            return None
        entry.facts["kl"] = figures["kl"]
        # Some builds of llama.cpp round the activations to 8 bits as well.
        return work.check(figures["kl"], 0.1 if is_peer else 1e-3)

    bench(entry, command, check, whole_job=True)


@pytest.mark.parametrize("contender", [names.SIX_COMPARES, names.ONE_LEADERBOARD])
@pytest.mark.sized("case", **SIZES | {"cpu": [Case(SMOLLM2, 2, 256)]})
def test_leaderboard(
    bench: Bench, tmp_path_factory: pytest.TempPathFactory, case: Case, contender: str
) -> None:
    """In one process, from folders. The six have the same weights, but each is loaded and scored by itself."""
    work = prepare(case, tmp_path_factory.getbasetemp(), as_gguf=False)
    base, *six = folders = [work.folder / name for name in ("base", *"123456")]
    if not base.exists():
        for model, folder in zip((work.base.model, work.other), folders, strict=False):
            model.save_pretrained(folder)
            work.base.tokenizer.save_pretrained(folder)
        for folder in six[1:]:
            shutil.copytree(six[0], folder, copy_function=os.link)

    def comparisons() -> list[Any]:
        if contender == names.SIX_COMPARES:
            return [ppl.compare(base, other, work.text, device="cpu", **case.rules) for other in six]
        return ppl.leaderboard(folders, work.text, device="cpu", **case.rules).comparisons

    entry = case.entry(names.LEADERBOARD, contender, names.SIX_COMPARES)
    bench(entry, comparisons, lambda found: max(work.check(each.kl) for each in found), whole_job=True)


@pytest.mark.parametrize("contender", [names.ONE_TEXT, names.TEN_TEXTS])
@pytest.mark.sized("case", tiny=[Case(TINY_MODEL, 2, 64)], cpu=[Case(WIDE, 16, 512)], gpu=[])
def test_reference_scaling(bench: Bench, tmp_path: Path, case: Case, contender: str) -> None:
    """A model against its own reference."""
    base, times = load(case.model, CPU), 10 if contender == names.TEN_TEXTS else 1
    (text,) = texts.documents(base.tokenizer, [times * case.chunks * case.window + 8])
    saved = ppl.perplexity(
        base.model, text, tokenizer=base.tokenizer, out=tmp_path, save_reference=True, **case.rules
    )

    def check(found: ppl.Comparison) -> float | None:
        assert (found.other.tokens, found.kl) == (saved.tokens, pytest.approx(0, abs=1e-6))
        return found.kl

    entry = Entry(names.REFERENCE_SCALING, str(case), contender, tokens=saved.tokens)
    compare = functools.partial(ppl.compare, tmp_path, base.model, text, other_tokenizer=base.tokenizer)
    bench(entry, compare, check, whole_job=True)
