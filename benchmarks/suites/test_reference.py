"""Models against a saved reference: one more of them, six in a leaderboard, and one beside llama.cpp's KL."""

import copy
import functools
import os
import shutil
import tempfile
from collections import deque
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pytest
import torch

import ppl
from benchmarks.suites import gguf_file, llama_cpp, texts
from benchmarks.suites.commands import run_ppl
from benchmarks.suites.models import SMOLLM2, TINY_MODEL, Loaded, Model, RandomWeights, load
from benchmarks.support import heads, names
from benchmarks.support.harness import Bench, MissingError
from benchmarks.support.rows import Entry
from fused_logprobs.chunked.blocks import CPU_BLOCK, product_blocks

MIB = 2**20
CPU = torch.device("cpu")
# Its hidden states are most of what it costs, so they would show if they piled up.
WIDE = RandomWeights(heads.Shape("Wide", 512, 1024), "llama", TINY_MODEL.body)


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
    @torch.no_grad()
    def kl(self) -> float:
        """From the models' own logits."""
        ids = self.base.tokenizer(self.text, add_special_tokens=False).input_ids
        chunks = torch.tensor(ids[: self.case.chunks * self.case.window]).view(self.case.chunks, -1)
        total = 0.0
        for chunk in chunks:
            p, q = (
                model(chunk[None, :-1], logits_to_keep=self.case.window // 2 - 1).logits.log_softmax(-1)
                for model in (self.base.model, self.other)
            )
            total += float((p.exp() * (p - q)).sum())
        return total / self.case.scored_tokens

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
    base, folder = case.model.build(CPU, torch.float32), Path(tempfile.mkdtemp(dir=scratch))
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
            deque(product_blocks(rows, head, rows.new_zeros(len(rows))), maxlen=0)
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
    entry, threads = (
        case.entry(names.KL_COMMAND, contender, names.SCORE_COMMAND),
        f"{torch.get_num_threads()}",
    )
    is_peer = contender == names.LLAMA_CPP_KL
    lacks = "gguf" if not model.exists() else "llama.cpp" * (is_peer and not shutil.which(llama_cpp.PROGRAM))
    if is_peer and not lacks:
        flags = "-t", threads, "--kl-divergence-base", str(logits)
        llama_cpp.perplexity(work.folder / "base.gguf", text, case.window, *flags)
        entry.facts["stored_mib"] = logits.stat().st_size / MIB
    elif contender == names.COMPARE_COMMAND:
        head = work.base.model.lm_head.weight
        entry.facts["stored_mib"] = sum(each.stat().st_size for each in work.reference.rglob("*.*")) / MIB
        entry.facts["head_mib"] = head.nbytes / MIB
        entry.facts["needed_mib"] = (head.nbytes + case.scored_tokens * head[0].nbytes) / MIB

    def command() -> dict[str, Any]:
        if lacks:
            raise MissingError(f"needs {lacks}")
        if is_peer:
            return {"kl": llama_cpp.mean_kl(model, text, case.window, logits, "-t", threads)}
        verb = ["score"] if contender == names.SCORE_COMMAND else ["compare", work.reference]
        flags = "--protocol=llama.cpp", f"--window={case.window}", "--device=cpu", "--no-progress"
        return run_ppl(entry.facts, *verb, model, text, *flags)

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
