"""What the host does for a job, under a model that costs nothing. A GPU can go no faster than this."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import pytest
import torch
from torch import Tensor, nn

import ppl
from benchmarks.suites import texts
from benchmarks.suites.models import DISTILGPT2, TINY_MODEL, Model, load
from benchmarks.support import names
from benchmarks.support.harness import Bench
from benchmarks.support.rows import Entry
from ppl.model.batches import GPU_BATCH_TOKENS

CPU = torch.device("cpu")
SCORING, SAVING = "scoring", "saving a reference too"


class FreeModel(nn.Module):
    """Its hidden states are a view of one number for each token."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, 1), nn.Linear(width, vocabulary, bias=False)

    def get_input_embeddings(self) -> nn.Module:
        return self.embedding

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.head(self.embedding(input_ids).expand(-1, -1, self.head.in_features))


@contextmanager
def free_head() -> Iterator[list[float]]:
    """Every token gets a loss of one nat. The list gets the time of each call."""
    times = []

    def logprobs(rows: Tensor, *_: Any, **__: Any) -> Tensor:
        times.append(time.perf_counter())
        return torch.full((len(rows),), -1.0)

    with mock.patch("ppl.model.heads.token_logprobs", logprobs):
        yield times


@contextmanager
def one_core() -> Iterator[None]:
    """Threads that start meanwhile inherit it. The libraries' own pools are older, so they are switched off."""
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, cores := os.sched_getaffinity(0))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(mock.patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"))
        os.sched_setaffinity(0, [min(cores)])
        torch.set_num_threads(1)
        yield


def _scorer(tokenizer: Any, width: int) -> ppl.Scorer:
    return ppl.Scorer(
        FreeModel(len(tokenizer), width), tokenizer, bos="document", batch_tokens=GPU_BATCH_TOKENS
    )


@pytest.mark.parametrize("contender", [names.TOKENIZER_ALONE, names.HOST_ON_ONE_CORE, names.HOST])
@pytest.mark.parametrize("form", [names.SHORT_DOCUMENTS, names.LONG_TEXT])
@pytest.mark.sized("model, count", tiny=[(TINY_MODEL, 50)], cpu=[(DISTILGPT2, 30_000)], gpu=[])
def test_host(bench: Bench, model: Model, count: int, form: str, contender: str) -> None:
    tokenizer, rows = load(model, CPU).tokenizer, texts.short_texts(count, median_words=40)
    rows = ["\n\n".join(rows)] if form == names.LONG_TEXT else rows
    scorer, facts = _scorer(tokenizer, width=1), {"form": form}

    def tokenize() -> int:
        return sum(map(len, tokenizer(rows, verbose=False).input_ids))

    def score() -> int:
        start = time.perf_counter()
        with free_head() as calls:
            result = scorer.score(rows)
        facts["share_before_first_pass"] = (calls[0] - start) / (time.perf_counter() - start)
        return round(result.nll)

    run = {names.TOKENIZER_ALONE: one_core()(tokenize), names.HOST_ON_ONE_CORE: one_core()(score)}
    tokens = tokenize()
    entry = Entry(
        names.HOST_SUITE, f"{model.name}, {form}", contender, names.TOKENIZER_ALONE, None, tokens, facts
    )
    bench(entry, run.get(contender, score), _is(tokens), whole_job=True)


@pytest.mark.parametrize("contender", [SCORING, SAVING])
@pytest.mark.sized("width, tokens", tiny=[(8, 500)], cpu=[(2048, 65_536)], gpu=[])
def test_saving(bench: Bench, tmp_path: Path, width: int, tokens: int, contender: str) -> None:
    """The thread that launches the passes should spend little more time when the states are saved."""
    tokenizer, facts = load(TINY_MODEL, CPU).tokenizer, {}
    scorer, ids = _scorer(tokenizer, width), torch.randint(1, len(tokenizer), (tokens,)).tolist()

    def score() -> int:
        with free_head(), TemporaryDirectory(dir=tmp_path) as out:
            start = time.thread_time()
            result = scorer.score([ids], out=out, save_reference=contender == SAVING)
            facts["launching_seconds"] = time.thread_time() - start
        return round(result.nll)

    entry = Entry(
        names.SAVING, f"{4 * width:,} bytes a token", contender, SCORING, tokens=tokens, facts=facts
    )
    bench(entry, score, _is(tokens), whole_job=True)


def _is(expected: int) -> Callable[[int], None]:
    def check(found: int) -> None:
        assert found == expected, f"scored {found:,} tokens, not {expected:,}"

    return check
