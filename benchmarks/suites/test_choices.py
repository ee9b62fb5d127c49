"""Multiple choice and preference pairs, with and without shared prefixes, beside lm-eval's `hf`."""

import functools
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any
from unittest import mock

import pytest
import torch

import ppl
from benchmarks.suites.jobs import check_total
from benchmarks.suites.loops import Total
from benchmarks.suites.models import QWEN_3_MODEL, SMOLLM2, TINY_MODEL, Loaded, Model, load
from benchmarks.suites.texts import SAMPLE
from benchmarks.support import names
from benchmarks.support.harness import Bench, MissingError
from benchmarks.support.rows import Entry
from ppl.inputs.documents import shared_length
from ppl.tokenizing.tokenizer import FastTokenizer

Item = dict[str, Any]
Words = tuple[int, int]


@dataclass(frozen=True)
class Task:
    """Items of random words. `question` and `choice` are the least and the most words in each."""

    model: Model
    name: str
    items: int
    shots: int
    question: Words
    choices: int
    choice: Words
    batch_size: int

    def __str__(self) -> str:
        return f"{self.model.name}, {self.name}, {self.items} items"


def tasks(model: Model, scale: int, batch_size: int) -> list[Task]:
    return [
        Task(model, names.FIVE_SHOT, 16 * scale, 5, (30, 70), 4, (3, 8), batch_size),
        Task(model, "0-shot", 16 * scale, 0, (4, 10), 4, (8, 20), batch_size),
        Task(model, "preference pairs", 4 * scale, 0, (300, 500), 2, (30, 90), batch_size),
    ]


@pytest.mark.parametrize("contender", [names.HF, names.FUSED, names.UNSHARED, names.CHOOSE])
@pytest.mark.sized(
    "case",
    tiny=[Task(TINY_MODEL, names.FIVE_SHOT, 3, 5, (8, 12), 4, (3, 8), 2)],
    cpu=[*tasks(SMOLLM2, 1, 4), Task(SMOLLM2, names.FIVE_SHOT, 6, 5, (30, 70), 4, (3, 8), 4)],
    gpu=tasks(QWEN_3_MODEL, 8, 16),
)
def test_choices(bench: Bench, device: torch.device, case: Task, contender: str) -> None:
    loaded, items = load(case.model, device), _items(case)
    inputs = [ids[:-1] for item in items for ids, _ in _encoded(loaded, item)]
    facts = {"model": case.model.name, "task": case.name, "distinct_tokens": _distinct(inputs)}
    run = _contender(contender, loaded, items, case.batch_size)

    def count(_: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        facts["positions"] += arguments[0].numel()

    def score() -> list[list[float]]:
        facts["positions"] = 0
        with loaded.model.get_input_embeddings().register_forward_pre_hook(count):
            logprobs = run()
        # Only the first call checks the model's cache.
        facts.setdefault("first_positions", facts["positions"])
        return logprobs

    entry = Entry(names.CHOICES, str(case), contender, names.HF, tokens=sum(map(len, inputs)), facts=facts)
    bench(entry, score, functools.partial(_check, case, device, contender == names.HF), whole_job=True)


@pytest.mark.sized(
    "case",
    tiny=[Task(TINY_MODEL, names.FIVE_SHOT, 3, 5, (8, 12), 4, (3, 8), 1)],
    cpu=[Task(SMOLLM2, f"{shots}-shot", 20, shots, (30, 70), 4, (3, 8), 1) for shots in (5, 48)],
    gpu=[],
)
def test_new_scorer(bench: Bench, device: torch.device, case: Task) -> None:
    """Counts what a first call reads and tokenizes, with its checks. One real branch is always read again."""
    loaded, items = load(case.model, device), _items(case)
    inputs = [ids[:-1] for item in items for ids, _ in _encoded(loaded, item)]
    texts = [(item["prompt"] + choice).encode() for item in items for choice in item["choices"]]
    facts = {"distinct_tokens": _distinct(inputs), "distinct_bytes": _distinct(texts)}
    facts["input_bytes"] = sum(map(len, texts))

    def score() -> list[list[float]]:
        scorer, batches = ppl.Scorer(loaded.model, loaded.tokenizer, window=max(map(len, inputs)) + 1), []
        embedding, encode = loaded.model.get_input_embeddings(), FastTokenizer._in_one_call
        with (
            embedding.register_forward_pre_hook(lambda _, arguments: batches.append(arguments[0])),
            mock.patch.object(FastTokenizer, "_in_one_call", autospec=True, side_effect=encode) as calls,
        ):
            found = scorer.choose(items)
        branch = next((batch.numel() for batch in batches if batch[0].tolist() in inputs), 0)
        facts["unchecked_positions"] = sum(batch.numel() for batch in batches) - branch
        facts["tokenized_bytes"] = sum(len(text) for call in calls.call_args_list for text in call.args[-1])
        return [list(item.logprobs) for item in found.items]

    header = shared_length(min(inputs), max(inputs))
    entry = Entry(names.FEW_SHOT, f"{case}, a header of {header:,} tokens", names.CHOOSE, facts=facts)
    bench(entry, score, functools.partial(_check, case, device, False), whole_job=True, once=True)


def _check(task: Task, device: torch.device, rounded_sum: bool, logprobs: list[list[float]]) -> float:
    dtype = load(task.model, device).model.dtype
    return max(
        _error(Total(-logprob, expected.tokens), expected, dtype, rounded_sum)
        for at in (0, -1)
        for logprob, expected in zip(logprobs[at], _expected(task, at, device), strict=True)
    )


def _error(found: Total, expected: Total, dtype: torch.dtype, rounded_sum: bool) -> float:
    if dtype is torch.float32:
        return check_total(found, expected, dtype, rounded_sum)
    # A choice has too few tokens for the model's own rounding to average out.
    error = abs(found.nll - expected.nll) / expected.tokens
    assert error <= 0.25, f"off by {error:.3g} nats a token"
    return error


def _contender(
    name: str, loaded: Loaded, items: list[Item], batch_size: int
) -> Callable[[], list[list[float]]]:
    if name in (names.CHOOSE, names.UNSHARED):
        scorer = ppl.Scorer(loaded.model, loaded.tokenizer, share_prefixes=name == names.CHOOSE)
        return lambda: [list(item.logprobs) for item in scorer.choose(items).items]
    if not find_spec("lm_eval"):
        return _missing
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from ppl.compat.lm_eval import FusedLM

    model = (FusedLM if name == names.FUSED else HFLM)(
        loaded.model, tokenizer=loaded.tokenizer, batch_size=batch_size
    )
    pairs = [(item["prompt"], choice) for item in items for choice in item["choices"]]

    def run() -> list[list[float]]:
        requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
        answers = iter(model.loglikelihood(requests, disable_tqdm=True))
        return [[next(answers)[0] for _ in item["choices"]] for item in items]

    return run


def _missing() -> Any:
    raise MissingError("needs lm-eval")


def _items(task: Task) -> list[Item]:
    words, generator = [word for word in SAMPLE.read_text().split() if word.isalpha()], random.Random(0)

    def some(count: Words) -> str:
        return "".join(f" {word}" for word in generator.choices(words, k=generator.randint(*count)))

    def question() -> str:
        return f"Question:{some(task.question)}?\nAnswer:"

    header = "".join(f"{question()}{some(task.choice)}\n\n" for _ in range(task.shots))
    return [
        {"prompt": header + question(), "choices": [some(task.choice) for _ in range(task.choices)]}
        for _ in range(task.items)
    ]


def _encoded(loaded: Loaded, item: Item) -> list[tuple[list[int], int]]:
    """Each choice's ids with its prompt's, and how many of them are its own."""
    prompt, *wholes = loaded.tokenizer([item["prompt"] + each for each in ("", *item["choices"])]).input_ids
    return [(ids, len(ids) - len(prompt)) for ids in wholes]


def _distinct(inputs: Iterable[Iterable[int]]) -> int:
    """How many different beginnings the inputs have."""
    numbers: dict[tuple[int, int], int] = {}
    for ids in inputs:
        beginning = -1
        for id in ids:
            beginning = numbers.setdefault((beginning, id), len(numbers))
    return len(numbers)


@functools.cache
def _expected(task: Task, at: int, device: torch.device) -> list[Total]:
    """From the model's own logits, for each choice of one item."""
    loaded, totals = load(task.model, device), []
    for ids, count in _encoded(loaded, _items(task)[at]):
        logits = loaded.model(torch.tensor([ids[:-1]], device=device), use_cache=False).logits[0, -count:]
        targets = torch.tensor(ids[-count:], device=device)
        totals.append(
            Total(float(torch.nn.functional.cross_entropy(logits.double(), targets)) * count, count)
        )
    return totals
