"""The heads of real models, random inputs of their shapes, and the float64 answers for those inputs."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fused_logprobs import Head, reference

# A float64 answer for every row would take longer than the benchmark.
CHECKED_ROWS = 64


@dataclass(frozen=True)
class Shape:
    """The size of a real model's head."""

    name: str
    hidden_size: int
    vocab_size: int
    softcap: float | None = None


GPT2 = Shape("GPT-2", 768, 50257)
GEMMA_3 = Shape("Gemma 3 270M", 640, 262144)
QWEN_3 = Shape("Qwen3 0.6B", 1024, 151936)
GEMMA_2 = Shape("Gemma 2 2B", 2304, 256000, softcap=30.0)
LLAMA_3 = Shape("Llama 3 8B", 4096, 128256)
SMALL_SHAPES = [GPT2, GEMMA_3, QWEN_3]
SHAPES = [*SMALL_SHAPES, GEMMA_2, LLAMA_3]
TINY = Shape("Tiny", 32, 300)


@dataclass(frozen=True)
class HeadCase:
    """A head, and how many rows it scores."""

    shape: Shape
    rows: int

    def __str__(self) -> str:
        return f"{self.shape.name}, N={self.rows}"

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.shape.hidden_size * self.shape.vocab_size

    def facts(self, dtype: torch.dtype) -> dict[str, Any]:
        return {
            "model": self.shape.name,
            "rows": self.rows,
            "hidden_size": self.shape.hidden_size,
            "vocab_size": self.shape.vocab_size,
            "softcap": self.shape.softcap,
            "dtype": str(dtype).removeprefix("torch."),
        }


@dataclass(frozen=True, eq=False)
class Inputs:
    """The op's arguments for one case, and the checks of a contender's answer."""

    hidden: Tensor
    head: Head
    targets: Tensor

    @functools.cached_property
    def checked_rows(self) -> Tensor:
        """Evenly spaced, with the first and the last."""
        count = len(self.targets)
        return torch.linspace(0, count - 1, min(count, CHECKED_ROWS)).long().to(self.targets.device)

    @functools.cached_property
    def exact_logits(self) -> Tensor:
        """Of the checked rows."""
        starts = range(0, self.head.vocab_size, 16384)
        parts = (self.head.columns(start, start + 16384) for start in starts)
        return torch.cat([reference.head_logits(self.hidden[self.checked_rows], part) for part in parts], 1)

    @functools.cached_property
    def error_bound(self) -> Tensor:
        """Of the checked rows."""
        return reference.error_bound(self.exact_logits, self.head.hidden_size)

    @functools.cached_property
    def perturbed(self) -> "Inputs":
        """A second model that is close to this one, as a quantized copy is."""
        weight = self.head.weight
        noise = torch.empty_like(weight).normal_(generator=torch.Generator(weight.device).manual_seed(1))
        other = noise.mul_(1 / self.head.hidden_size**0.5).add_(weight)
        return Inputs(self.hidden.clone(), replace(self.head, weight=other), self.targets)

    def check_logprobs(self, found: Tensor, *, exact: bool) -> float:
        expected = reference.logit_logprobs(self.exact_logits, self.targets[self.checked_rows])
        return self.check(found, expected, exact=exact)

    def check_variance(self, found: Tensor) -> float:
        error = (found[self.checked_rows] - reference.logprob_variance(self.exact_logits)).abs()
        assert (error <= reference.variance_bound(self.exact_logits, self.head.hidden_size)).all(), (
            f"off by {error.max():.3g}"
        )
        return error.max().item()

    def check_kl(self, found: Tensor, *, exact: bool) -> float:
        log_p, log_q = self.exact_logits.log_softmax(1), self.perturbed.exact_logits.log_softmax(1)
        return self.check(found, (log_p.exp() * (log_p - log_q)).sum(1), exact=exact)

    def check(self, found: Tensor, expected: Tensor, *, exact: bool) -> float:
        """Return the largest error on the checked rows.

        An `exact` contender is held to the op's own bound. The others may round logits to the inputs' dtype.
        """
        assert found.shape == self.targets.shape, f"the result has shape {tuple(found.shape)}"
        assert found.isfinite().all(), "a result is not finite"
        rounding = 0 if exact else 2 * torch.finfo(self.hidden.dtype).eps
        bound = self.error_bound + rounding * self.exact_logits.abs().amax(1)
        error = (found[self.checked_rows] - expected).abs()
        assert (error <= bound).all(), f"off by {error.max():.3g} nats"
        return error.max().item()


def benchmark_dtype(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


@functools.lru_cache(maxsize=1)
def draw_inputs(case: HeadCase, device: torch.device, dtype: torch.dtype) -> Inputs:
    """Logits with a deviation of 3, so that a few tokens carry most of each row, as in a trained model."""
    shape, generator = case.shape, torch.Generator(device).manual_seed(0)
    hidden, weight = (
        torch.randn(count, shape.hidden_size, generator=generator, device=device, dtype=dtype)
        for count in (case.rows, shape.vocab_size)
    )
    targets = torch.randint(shape.vocab_size, (case.rows,), generator=generator, device=device)
    return Inputs(hidden, Head(weight.mul_(3 / shape.hidden_size**0.5), softcap=shape.softcap), targets)
