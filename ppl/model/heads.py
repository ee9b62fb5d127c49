"""The implementations of an LM head, which turn hidden states into each token's scores, fastest first."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fused_logprobs import (
    Head,
    InputError,
    logit_logprobs,
    resolve_backend,
    token_divergence,
    token_logprobs,
    token_stats,
)
from ppl.core.options import dtype_name
from ppl.errors import PplError
from ppl.model import float32, live
from ppl.model.forward import Forward
from ppl.model.placement import to_device
from ppl.model.spot_checks import DeviceScores, Rows, SpotChecks

# The most logits that a replay holds at once: 64 MiB in float32.
_CHUNK_LOGITS = 1 << 24
# 256 MiB. With under some 250 rows in a chunk, a GPU spends longer reading the weight than multiplying.
_GPU_CHUNK_LOGITS = 1 << 26
_LEAST_CHUNK_ROWS = 16


@dataclass(frozen=True)
class Transform:
    """The scale, softcap and width that a model applies after its LM head."""

    width: int
    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, outputs: Tensor) -> Tensor:
        logits = outputs[..., : self.width].float() * self.scale
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)


class HeadImpl(ABC):
    """An implementation of an LM head. It scores `rows`, which are the hidden states of single tokens."""

    name: str

    def __init__(self, width: int, backend: str) -> None:
        self.width = width
        self.backend = backend
        # The narrowest dtype that the logits pass through.
        self.logits_dtype = torch.float32

    @property
    def rounded_logits(self) -> str | None:
        """The name of the dtype to which the logits are rounded, unless it is float32."""
        return None if self.logits_dtype is torch.float32 else dtype_name(self.logits_dtype)

    @abstractmethod
    def logits(self, rows: Tensor) -> Tensor:
        """The (rows, V) logits in float32, for a few rows at a time."""

    def keep_loaded(self) -> AbstractContextManager[None]:
        """Keep what `logits` needs in memory, for several calls to it."""
        return nullcontext()

    def scores(self, rows: Tensor, targets: Tensor, statistics: bool, variance: bool = False) -> DeviceScores:
        """Each target's log-probability. `statistics` adds the fields of `token_stats`, with its `variance`."""

        def of_chunk(chunk: slice) -> DeviceScores:
            logits = self.logits(rows[chunk])
            wanted = targets[chunk].to(logits.device)
            scores = {"logprob": logit_logprobs(logits, wanted, backend=self.backend)}
            if statistics:
                scores["entropy"] = torch.special.entr(logits.softmax(-1)).sum(-1)
                scores["rank"] = (logits > logits.gather(1, wanted[:, None])).sum(-1)
                scores["argmax"] = logits.argmax(-1)
            if variance:
                scores["variance"] = _logprob_variance(logits)
            return scores

        with self.keep_loaded():
            return _score_in_chunks(of_chunk, rows, self.width)

    def log_mass(self, rows: Tensor, is_member: np.ndarray, targets: Tensor, logprobs: Tensor) -> Tensor:
        """For each row, the log of the summed probability of the tokens that `is_member` marks.

        `logprobs` are those of `targets` in these rows, which saves a fused head one pass.
        """
        others = to_device(~is_member, logprobs.device)

        def of_chunk(chunk: slice) -> DeviceScores:
            return {
                "mass": self.logits(rows[chunk])
                .log_softmax(-1)
                .masked_fill_(others, -torch.inf)
                .logsumexp(-1)
            }

        with self.keep_loaded():
            return _score_in_chunks(of_chunk, rows, self.width)["mass"]


class FusedHead(HeadImpl):
    """An LM head whose weight the fused op reads, so that no logits are stored."""

    name = "fused"

    def __init__(
        self, weight_and_bias: Callable[[], Sequence[Any]], transform: Transform, backend: str
    ) -> None:
        super().__init__(transform.width, backend)
        self._weight_and_bias = weight_and_bias
        self.transform = transform
        self.spot_checks = SpotChecks(backend)

    @classmethod
    def of(cls, head: Head, backend: str = "auto") -> "FusedHead":
        """A fused head on fixed weights."""
        transform = Transform(head.vocab_size, head.scale, head.softcap)
        return cls(
            lambda: (head.weight, head.bias),
            transform,
            backend_for(backend, head.weight.device, head.weight.dtype),
        )

    @property
    def weights(self) -> Head:
        weight, bias = self._weight_and_bias()
        bias = None if bias is None else bias.detach()
        return Head(weight.detach(), bias, self.transform.scale, self.transform.softcap).columns(
            0, self.width
        )

    def logits(self, rows: Tensor) -> Tensor:
        head = self.weights
        return self.transform(float32.linear(rows.to(head.weight.device), head.weight, head.bias))

    def scores(self, rows: Tensor, targets: Tensor, statistics: bool, variance: bool = False) -> DeviceScores:
        head = self.weights
        rows, targets = rows.to(head.weight.device), targets.to(head.weight.device)

        def of_rows(some: Rows, backend: str) -> DeviceScores:
            if variance:
                return token_stats(rows[some], head, targets[some], backend=backend, variance=True)._asdict()
            if statistics:
                return token_stats(rows[some], head, targets[some], backend=backend)._asdict()
            return {"logprob": token_logprobs(rows[some], head, targets[some], backend=backend)}

        kernel = "variance" if variance else "stats" if statistics else "logprobs"
        return self.spot_checks.run(kernel, of_rows, lambda some: self.logits(rows[some]))

    def log_mass(self, rows: Tensor, is_member: np.ndarray, targets: Tensor, logprobs: Tensor) -> Tensor:
        marks = to_device(is_member, logprobs.device)
        rows, targets = rows.to(marks.device), targets.to(marks.device)
        members = self._log_sum_exp(rows, marks)
        # A bias may rule a target out, and its -inf then says nothing of the sum.
        if self.weights.bias is not None:
            return members - self._log_sum_exp(rows, torch.ones_like(marks))
        return members - (self._gather_logits(self.weights, rows, targets) - logprobs)

    def _log_sum_exp(self, rows: Tensor, marks: Tensor) -> Tensor:
        """The logsumexp of the marked logits: one logit less its log-probability, once a bias hides the rest."""
        head = self.weights
        bias = torch.zeros(len(marks), device=marks.device) if head.bias is None else head.bias.float()
        bias = bias.masked_fill(~marks, -torch.inf)
        head, targets = replace(head, bias=bias), bias.argmax().expand(len(rows))
        total = self._gather_logits(head, rows, targets) - token_logprobs(
            rows, head, targets, backend=self.backend
        )
        if not head.softcap:
            return total
        # A softcap lifts each hidden column to -cap. No marked one is lower, so taking them out loses little precision.
        return total + torch.log1p(-(~marks).sum() * torch.exp(-head.softcap - total))

    def _gather_logits(self, head: Head, rows: Tensor, columns: Tensor) -> Tensor:
        """One logit of each row."""
        outputs = (rows.float() * head.weight[columns]).sum(-1, keepdim=True)
        return self.transform(outputs if head.bias is None else outputs + head.bias[columns, None])[:, 0]


class ReplayHead(HeadImpl):
    """The model's own LM head, run on a few rows at a time."""

    name = "replay"

    def __init__(
        self, forward: Forward, width: int, backend: str, after: Callable[[Tensor], Tensor], widen: bool
    ) -> None:
        super().__init__(width, backend)
        self.forward = forward
        self.after = after
        self._widen = widen

    def keep_loaded(self) -> AbstractContextManager[None]:
        assert self.forward.head is not None
        # Without a Transform the whole model runs for each chunk, and its layers need the memory.
        return live.kept_loaded(self.forward.head) if isinstance(self.after, Transform) else nullcontext()

    def head_outputs(self, rows: Tensor) -> Tensor:
        """The head's (1, rows, V) outputs, before whatever the model does after its head."""
        assert self.forward.head is not None
        with self.forward.eval_mode(), float32.widen_linears() if self._widen else nullcontext():
            outputs = self.forward.head(rows[None])
        return outputs.float() if self._widen else outputs

    def logits(self, rows: Tensor) -> Tensor:
        return self.after(self.head_outputs(rows))[0].float()


class LogitsHead(HeadImpl):
    """The model's own logits, one window at a time: right for any model, but all the window's logits are in memory."""

    name = "logits"

    def logits(self, rows: Tensor) -> Tensor:
        return rows.float()


def backend_for(wanted: str, device: torch.device, dtype: torch.dtype) -> str:
    try:
        return resolve_backend(wanted, device, dtype if dtype.itemsize <= 4 else torch.float32)
    except InputError as error:
        raise PplError(str(error)) from error


def scores_by_model(
    heads: Sequence[HeadImpl],
    rows: Sequence[Tensor],
    targets: Tensor,
    statistics: bool,
    variance: bool = False,
) -> list[DeviceScores]:
    """Each model's scores. With several models, each also has its first choices and KL(first model ‖ itself)."""
    first, *others = zip(heads, rows, strict=True)
    if not others:
        return [heads[0].scores(rows[0], targets, statistics, variance)]
    pairs = [_score_pair(*first, *other, targets) for other in others]
    base = {"logprob": pairs[0]["base_logprob"], "argmax": pairs[0]["base_argmax"]}
    base["kl"] = torch.zeros_like(pairs[0]["kl"])
    by_model = [base, *({name: pair[name] for name in base} for pair in pairs)]
    return [
        head.scores(own, targets, True, variance) | paired if statistics else paired
        for head, own, paired in zip(heads, rows, by_model, strict=True)
    ]


def _score_pair(
    base: HeadImpl, base_rows: Tensor, other: HeadImpl, rows: Tensor, targets: Tensor
) -> DeviceScores:
    """The fields of a `TokenDivergence`, for any two kinds of head."""
    if isinstance(base, FusedHead) and isinstance(other, FusedHead):
        device = other.weights.weight.device
        if base.weights.weight.device == device:
            return _score_fused_pair(base, base_rows.to(device), other, rows.to(device), targets.to(device))

    def of_chunk(chunk: slice) -> DeviceScores:
        logits = other.logits(rows[chunk])
        both = (base.logits(base_rows[chunk]).to(logits.device), logits)
        wanted = targets[chunk].to(logits.device)
        p, q = (side[:, : min(base.width, other.width)].log_softmax(-1) for side in both)
        scores = {"kl": torch.where(p == -torch.inf, 0.0, p.exp() * (p - q)).sum(-1).clamp_min(0)}
        for prefix, side in zip(("base_", ""), both, strict=True):
            scores[prefix + "logprob"] = logit_logprobs(side, wanted, backend=other.backend)
            scores[prefix + "argmax"] = side.argmax(-1)
        return scores

    with base.keep_loaded(), other.keep_loaded():
        return _score_in_chunks(of_chunk, rows, base.width + other.width)


def _score_fused_pair(
    base: FusedHead, base_rows: Tensor, other: FusedHead, rows: Tensor, targets: Tensor
) -> DeviceScores:
    def of_rows(some: Rows, backend: str) -> DeviceScores:
        sides = base_rows[some], base.weights, rows[some], other.weights
        return token_divergence(*sides, targets[some], backend=backend)._asdict()

    def logits_of(some: Rows) -> Tensor:
        return torch.cat([base.logits(base_rows[some]), other.logits(rows[some])], -1)

    return other.spot_checks.run("divergence", of_rows, logits_of)


def _logprob_variance(logits: Tensor) -> Tensor:
    """The variance of log p under p. A token that is ruled out gives 0 · inf, and adds nothing."""
    p, shifted = logits.softmax(-1), logits - logits.amax(-1, keepdim=True)
    shifted -= (p * shifted).nansum(-1, keepdim=True)
    return p.mul_(shifted).mul_(shifted).nansum(-1)


def _score_in_chunks(scores_of: Callable[[slice], DeviceScores], rows: Tensor, width: int) -> DeviceScores:
    step = max(_LEAST_CHUNK_ROWS, (_GPU_CHUNK_LOGITS if rows.is_cuda else _CHUNK_LOGITS) // width)
    chunks = [scores_of(slice(start, start + step)) for start in range(0, len(rows), step)]
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}
