"""Inputs, and the comparison with the float64 reference."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

import fused_logprobs
from fused_logprobs import Head, reference

ROOT = Path(__file__).parents[2]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@dataclass(frozen=True)
class Backend:
    """Calls the op with CPU tensors, wherever it runs."""

    name: str
    device: str

    def __call__(self, function, *arguments, **options):
        result = function(*map(self.move, arguments), backend=self.name, **options)
        return result.cpu() if torch.is_tensor(result) else type(result)(*(field.cpu() for field in result))

    def move(self, value):
        """Unlike `to`, this keeps strides and alignment."""
        if value is None or self.device == "cpu":
            return value
        if isinstance(value, Head):
            return replace(value, weight=self.move(value.weight), bias=self.move(value.bias))
        storage = value.new_empty(0).set_(value.untyped_storage()).to(self.device)
        return storage.as_strided(value.shape, value.stride(), value.storage_offset())


def printed_by(*command):
    """The JSON that a module prints in a process that compiles kernels. This one interprets them."""
    paths = os.pathsep.join(filter(None, [str(ROOT / "kernels"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output([sys.executable, "-m", *command], cwd=ROOT, env=environment))


def draw(rows=70, width=700, size=72, dtype=torch.float32, *, bias=False, spread=4.0, seed=0, **options):
    """Hidden states, a head whose logits have a deviation of `spread`, and targets.

    No default size is a multiple of a tile. Every other target is the row's first choice.
    """
    generator = torch.Generator().manual_seed(seed)
    hidden = torch.randn(rows, size, generator=generator).to(dtype)
    weight = (torch.randn(width, size, generator=generator) * spread / size**0.5).to(dtype)
    head = Head(weight, torch.randn(width, generator=generator).to(dtype) if bias else None, **options)
    targets = torch.randint(width, (rows,), generator=generator)
    targets[::2] = reference.head_logits(hidden[::2], head).argmax(-1)
    return hidden, head, targets


def bound(logits, head=None):
    """The promised error of each row. Without a head, the logits were given to the op."""
    return reference.error_bound(logits, head.hidden_size if head else 0)


def assert_within(found, expected, tolerance):
    assert found.dtype == torch.float32
    assert found.shape == expected.shape
    error = (found - expected).abs().masked_fill(found == expected, 0)
    assert (error <= tolerance).all(), f"off by {(error / tolerance).max():.3g} times the bound"


def assert_first_choice(argmax, logits, scored, head):
    """Near-ties may go either way."""
    assert argmax.dtype == torch.int64
    chosen = logits.gather(-1, argmax.unsqueeze(-1)).squeeze(-1)
    assert (chosen >= logits.amax(-1) - bound(logits, head))[scored].all()
    assert not argmax[~scored].any()


def check_logprobs(backend, hidden, head, targets):
    found = backend(fused_logprobs.token_logprobs, hidden, head, targets)
    expected = reference.token_logprobs(hidden, head, targets)
    assert_within(found, expected, bound(reference.head_logits(hidden, head), head))
    assert (found <= 0).all()


def check_stats(backend, hidden, head, targets, variance=False):
    found = backend(partial(fused_logprobs.token_stats, variance=variance), hidden, head, targets)
    expected = reference.token_stats(hidden, head, targets, variance=variance)
    logits, scored = reference.head_logits(hidden, head), targets != -100
    assert found._fields == ("logprob", "entropy", "argmax", "rank", *["variance"] * variance)
    if variance:
        assert_within(found.variance, expected.variance, reference.variance_bound(logits, head.hidden_size))
        assert (found.variance >= 0).all()
    assert_within(found.logprob, expected.logprob, bound(logits, head))
    assert_within(found.entropy, expected.entropy, bound(logits, head))
    assert (found.logprob <= 0).all()
    assert_first_choice(found.argmax, logits, scored, head)

    target_logit, slack = (
        logits.gather(-1, targets.clamp_min(0).unsqueeze(-1)),
        bound(logits, head).unsqueeze(-1),
    )
    fewest = (logits > target_logit + slack).sum(-1)
    most = ((logits > target_logit - slack).sum(-1) - 1).clamp_min(fewest)
    assert ((fewest <= found.rank) & (found.rank <= most))[scored].all()
    assert not found.rank[~scored].any()


def check_head(backend, hidden, head, targets):
    check_logprobs(backend, hidden, head, targets)
    check_stats(backend, hidden, head, targets, variance=True)


def check_divergence(backend, base_hidden, base_head, hidden, head, targets):
    found = backend(fused_logprobs.token_divergence, base_hidden, base_head, hidden, head, targets)
    expected = reference.token_divergence(base_hidden, base_head, hidden, head, targets)
    base_logits, logits = reference.head_logits(base_hidden, base_head), reference.head_logits(hidden, head)
    assert_within(found.kl, expected.kl, torch.maximum(bound(base_logits, base_head), bound(logits, head)))
    assert (found.kl >= 0).all()
    assert_within(found.base_logprob, expected.base_logprob, bound(base_logits, base_head))
    assert_within(found.logprob, expected.logprob, bound(logits, head))
    assert_first_choice(found.base_argmax, base_logits, targets != -100, base_head)
    assert_first_choice(found.argmax, logits, targets != -100, head)
    return found, expected


def given_logits(logits, dtype=torch.float32, **options):
    """Hidden states and a head whose products are exactly these (rows, V) numbers. At most 8 rows."""
    logits = torch.as_tensor(logits, dtype=dtype)
    weight = torch.zeros(logits.shape[1], 8, dtype=dtype)
    weight[:, : len(logits)] = logits.T
    return torch.eye(8, dtype=dtype)[: len(logits)], Head(weight, **options)
