"""From text to perplexity, beside the loop of Hugging Face's guide.

Every contender's time includes tokenizing. None includes loading the model, or `Scorer`'s check of it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.suites.jobs import Prepared, WholeJob, prepare, scoring, short_documents
from benchmarks.suites.loops import Total, batched_loop, guide_loop
from benchmarks.suites.models import DISTILGPT2, GEMMA_3_MODEL, LLAMA_3_MODEL, QWEN_3_MODEL, TINY_MODEL
from benchmarks.support import names
from benchmarks.support.harness import Bench
from benchmarks.support.rows import Entry
from ppl.model.batches import default_batch_tokens

CONTENDERS = [names.GUIDE_LOOP, names.BATCHED_LOOP, names.SCORER]
# PyTorch prefers cuDNN's attention on Hopper, and `ppl` turns it off. These two make the other choice.
ATTENTION = {
    names.GUIDE_LOOP_WITHOUT_CUDNN: SDPBackend.FLASH_ATTENTION,
    names.SCORER_WITH_CUDNN: SDPBackend.CUDNN_ATTENTION,
}


@pytest.mark.parametrize("contender", [names.ONE_TEXT, names.TEN_TEXTS])
# Windows do not overlap here, so ten times the text is ten times the windows. Under the tiny model, nearly all
# the time is the driver's own.
@pytest.mark.sized(
    "job",
    tiny=[WholeJob(TINY_MODEL, (128,), 64, 64)],
    cpu=[WholeJob(TINY_MODEL, (32768,), 256, 256)],
    gpu=[WholeJob(GEMMA_3_MODEL, (32768,), 2048, 2048)],
)
def test_scaling(bench: Bench, device: torch.device, job: WholeJob, contender: str) -> None:
    times = 10 if contender == names.TEN_TEXTS else 1
    prepared = prepare(replace(job, lengths=(times * job.lengths[0],)), device)
    _measure(bench, Entry(names.SCALING, str(job), contender), prepared, scoring(prepared))


@pytest.mark.sized(
    "contender",
    tiny=[*CONTENDERS, *ATTENTION],
    cpu=[names.GUIDE_LOOP, names.SCORER],
    gpu=[*CONTENDERS, *ATTENTION],
)
@pytest.mark.sized(
    "job",
    tiny=[WholeJob(TINY_MODEL, (300,), 64, 32), short_documents(TINY_MODEL, 12, 64)],
    cpu=[
        WholeJob(DISTILGPT2, (4096,), 1024, 512),
        short_documents(DISTILGPT2, 32, 128),
        WholeJob(GEMMA_3_MODEL, (2048,), 1024, 512),
    ],
    # The most telling first, should time run out.
    gpu=[
        WholeJob(GEMMA_3_MODEL, (65536,), 2048, 1024),
        short_documents(GEMMA_3_MODEL, 192, 256),
        WholeJob(QWEN_3_MODEL, (49152,), 2048, 1024),
        WholeJob(LLAMA_3_MODEL, (17408,), 2048, 1024),
    ],
)
def test_end_to_end(bench: Bench, device: torch.device, job: WholeJob, contender: str) -> None:
    prepared = prepare(job, device)
    arguments = prepared.loaded, prepared.texts, job.window, job.stride
    if contender in (names.GUIDE_LOOP, names.GUIDE_LOOP_WITHOUT_CUDNN):
        score = partial(guide_loop, *arguments)
    elif contender == names.BATCHED_LOOP:
        score = partial(batched_loop, *arguments, default_batch_tokens(device))
    else:
        score = scoring(prepared)
    if contender in ATTENTION:
        kernels = [ATTENTION[contender], SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        score = sdpa_kernel(kernels, set_priority=True)(score)
    _measure(bench, Entry(names.END_TO_END, str(job), contender, names.GUIDE_LOOP), prepared, score)


def _measure(bench: Bench, entry: Entry, prepared: Prepared, score: Callable[[], Total]) -> None:
    entry = replace(entry, tokens=prepared.expected.tokens, facts=prepared.facts)
    bench(entry, score, prepared.check, whole_job=True)
