"""lm-eval's models `fused` and `hf` on the requests of a rolling task, at equal batch sizes."""

import functools
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import pytest
import torch

from benchmarks.suites.jobs import Prepared, WholeJob, check_total, prepare
from benchmarks.suites.loops import Total, reference_loop
from benchmarks.suites.models import DISTILGPT2, GEMMA_3_MODEL, TINY_MODEL, Model
from benchmarks.support import names
from benchmarks.support.harness import Bench
from benchmarks.support.rows import Entry

# Documents fill their windows. `hf` would also make logits for padding and for a last window's overlap.
WINDOWS_IN_A_DOCUMENT = 2


@dataclass(frozen=True)
class RollingTask:
    model: Model
    documents: int
    window: int
    batch_size: int

    def __str__(self) -> str:
        return f"{self.model.name}, rolling, window {self.window}, batch size {self.batch_size}"

    @property
    def job(self) -> WholeJob:
        lengths = (WINDOWS_IN_A_DOCUMENT * self.window,) * self.documents
        return WholeJob(self.model, lengths, self.window, self.window)


@pytest.mark.parametrize("contender", [names.HF, names.FUSED])
@pytest.mark.sized(
    "case",
    tiny=[RollingTask(TINY_MODEL, 2, 64, 2)],
    cpu=[RollingTask(DISTILGPT2, 2, 1024, 4)],
    gpu=[RollingTask(GEMMA_3_MODEL, 16, 2048, batch_size) for batch_size in (1, 8)],
)
def test_lm_eval(bench: Bench, device: torch.device, case: RollingTask, contender: str) -> None:
    prepared = prepare(case.job, device)
    # Without lm-eval, the import in `score` gives a row that says so.
    model = _model(contender, prepared, case.batch_size) if find_spec("lm_eval") else None

    def score() -> list[float]:
        from lm_eval.api.instance import Instance

        requests = [Instance("loglikelihood_rolling", {}, (text,), 0) for text in prepared.texts]
        return model.loglikelihood_rolling(requests, disable_tqdm=True)

    def check(logprobs: list[float]) -> float:
        # `hf` sums each window in the model's dtype. Its float32 setting would only slow it.
        dtype, rounded_sum = prepared.loaded.model.dtype, contender == names.HF
        return max(
            check_total(Total(-logprob, length), expected, dtype, rounded_sum)
            for logprob, length, expected in zip(logprobs, case.job.lengths, _expected(prepared), strict=True)
        )

    facts = prepared.facts | {"batch_size": case.batch_size}
    entry = Entry(names.LM_EVAL, str(case), contender, names.HF, tokens=sum(case.job.lengths), facts=facts)
    bench(entry, score, check, whole_job=True)


def _model(contender: str, prepared: Prepared, batch_size: int) -> Any:
    from lm_eval.models.huggingface import HFLM

    from ppl.compat.lm_eval import FusedLM

    return (FusedLM if contender == names.FUSED else HFLM)(
        prepared.loaded.model,
        tokenizer=prepared.loaded.tokenizer,
        max_length=prepared.job.window,
        batch_size=batch_size,
    )


@functools.lru_cache(maxsize=1)
def _expected(prepared: Prepared) -> list[Total]:
    """After the prefix token, each window's inputs predict as many tokens, one place on."""
    loaded, window = prepared.loaded, prepared.job.window
    prefix = loaded.tokenizer.eos_token
    return [reference_loop(loaded, [prefix + text], window + 1, window) for text in prepared.texts]
