"""Probe a model's LM head for its fastest right implementation, and for its matrix. No architecture is named."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from fused_logprobs import Head, resolve_backend
from ppl.errors import PplError, first_line, is_out_of_memory, option
from ppl.model.checks import Sample
from ppl.model.forward import Forward
from ppl.model.heads import FusedHead, HeadImpl, LogitsHead, ReplayHead, Transform
from ppl.model.sharding import ShardedForward
from ppl.model.spot_checks import disagreement

# A softcap leaves the tiny value as it is, which shows the scale. It clips the huge one, which shows the cap.
_TINY, _HUGE = 2.0**-20, 2.0**40
# Probing repeats a pattern of this many random values, since drawing one for each logit is slow.
# The length is a prime, so that no two rows get the same values.
_PATTERN = 16381

_Answer = TypeVar("_Answer")
_PROBED_ROWS = 256
# Relative to a row's largest logit. It is what float32 can lose by adding in another order.
_MATRIX_TOLERANCE = 2e-5


def choose_head(forward: Forward, sample: Sample, transform: Transform | None, backend: str) -> HeadImpl:
    # With a NaN nothing can be checked. The model's own logits will show where it arises in the user's text.
    if forward.head is not None and not sample.logits.isnan().any():
        for head in _candidates(forward, sample, transform, backend):
            if _attempt(partial(sample.is_given_by, head)):
                _check_kernel(head, sample, forward.device)
                if isinstance(head, ReplayHead):
                    stages = head.head_outputs(sample.rows), head.logits(sample.rows)
                    head.logits_dtype = sample.narrowest_dtype(*stages)
                return head
    head = LogitsHead(sample.width, backend)
    head.logits_dtype = min(torch.float32, sample.coarsest_dtype, key=lambda dtype: dtype.itemsize)
    return head


def find_transform(forward: Forward, inputs: Tensor) -> Transform | None:
    """The scale, softcap and width that follow the head, or None if they are not all that does."""
    return None if forward.head is None else _attempt(partial(_read_transform, forward, inputs[:1]))


def _candidates(
    forward: Forward, sample: Sample, transform: Transform | None, backend: str
) -> Iterator[HeadImpl]:
    if transform is not None and forward.has_plain_head:
        yield FusedHead(forward.head_parameters, transform, backend)
    if isinstance(forward, ShardedForward):
        # Its head cannot be replayed outside a forward pass, which every process must join.
        return
    models_own = partial(_rest_of_model, forward, sample.inputs[-1:, -1:])
    for widen in (True, False):
        dtype = torch.float32 if widen else None
        if transform or _attempt(partial(_goes_row_by_row, forward, sample, models_own, dtype)):
            yield ReplayHead(forward, sample.width, backend, transform or models_own, widen)


def _rest_of_model(forward: Forward, any_token: Tensor, outputs: Tensor) -> Tensor:
    """The model's own code after its head, which only a forward pass can reach."""
    return forward.after_head(any_token, lambda own: outputs.to(own.device, copy=True))


def _read_transform(forward: Forward, inputs: Tensor) -> Transform | None:
    def chosen(outputs: Tensor) -> Tensor:
        values = _spread(outputs, powers=(-6, 14))
        values[0, -1, 0], values[0, -2, 0] = _TINY, _HUGE
        return values

    fed, answers = _feed(forward, inputs, chosen)
    fed = fed.to(answers.device)
    scale, top = float(answers[0, -1, 0]) / _TINY, float(answers[0, -2, 0])
    if not 0 < scale < _HUGE:
        return None
    transform = Transform(answers.shape[-1], scale, top if top < scale * _HUGE / 2 else None)
    return transform if _same(transform(fed).to(answers.dtype), answers) else None


def _goes_row_by_row(
    forward: Forward, sample: Sample, after: Callable[[Tensor], Tensor], dtype: torch.dtype | None
) -> bool:
    """Whether a row's logits follow from its head outputs alone, whatever its place, tokens and neighbours.

    In 16 bits the sample's own logits are too coarse to show a weak dependence.
    """
    fed, answers = _feed(
        forward, sample.inputs[:1], lambda own: _spread(own, powers=(-6, 5)).to(dtype or own.dtype)
    )
    # Drop a row and reverse the rest, which exposes a model that pools rows or depends on their order.
    return _same(after(fed[:, 1:].flip(1)).flip(1), answers[:, 1:], atol=1e-5)


def _feed(forward: Forward, inputs: Tensor, choose: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The head outputs that were chosen in place of the real ones, and the logits that the model made of them."""
    fed = []

    def substitute(outputs: Tensor) -> Tensor:
        fed.append(choose(outputs))
        return fed[-1].clone()

    answers = forward.after_head(inputs, substitute)
    (only,) = fed
    return only, answers


def _spread(like: Tensor, powers: tuple[int, int]) -> Tensor:
    """Values of both signs and many magnitudes, to expose a clamp or a masked token. All are exact in bfloat16."""
    generator = torch.Generator().manual_seed(0)
    power, digits, sign = (
        torch.randint(*ends, (_PATTERN,), generator=generator, dtype=torch.float32, device="cpu")
        for ends in (powers, (128, 256), (0, 2))
    )
    pattern = (2**power * digits / 128 * (2 * sign - 1)).to(like.device)
    return pattern.repeat(like.numel() // _PATTERN + 1)[: like.numel()].view(like.shape)


def _same(values: Tensor, reference: Tensor, atol: float = 0.0) -> bool:
    return values.shape == reference.shape and torch.allclose(
        values.float(), reference.float(), rtol=2e-6, atol=atol
    )


def _check_kernel(head: HeadImpl, sample: Sample, device: torch.device) -> None:
    """Check the op's backend. The head's logits are right, so a wrong score here is the backend's."""
    backend = resolve_backend(head.backend, device, torch.float32)
    try:
        is_right = sample.is_scored_by(head)
    # Triton fails in many ways: it needs a C compiler and Python's headers, which a container may lack.
    except Exception as error:
        if backend == "torch" or isinstance(error, PplError) or is_out_of_memory(error):
            raise
        raise PplError(
            f"The Triton kernels cannot run on {device}. {option('backend', 'torch')} does without them. "
            f"The cause was: {first_line(error)}"
        ) from error
    if not is_right:
        raise disagreement(backend, device)


def _attempt(step: Callable[[], _Answer]) -> _Answer | None:
    """The step's answer, or None. A model may fail in any way on what a hook hands it, which rules out one head."""
    try:
        return step()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None


def head_matrix(head: HeadImpl, context: int | None) -> Head | None:
    """The head as a weight and a bias, or None. A quantized or adapted one is multiplied out, in float32."""
    if isinstance(head, FusedHead):
        return head.weights
    if isinstance(head, ReplayHead) and isinstance(head.after, Transform) and not head.rounded_logits:
        rows = Sample(head.forward, context).rows
        with head.keep_loaded():
            matrix = _multiply_out(head, head.after, rows)
            # Larger rows too, which expose a clamp that real ones seldom reach.
            if all(_gives(matrix, head, rows * scale) for scale in (1, 16)):
                return matrix
    return None


def _multiply_out(head: ReplayHead, after: Transform, like: Tensor) -> Head:
    """Recover a linear head: its output for 0 is the bias, and each unit vector gives a column of the weight."""

    def outputs(rows: Tensor) -> Tensor:
        return head.head_outputs(rows)[0, :, : after.width].float().cpu()

    units = torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)
    (bias,) = outputs(torch.zeros_like(like[:1]))
    weight = torch.empty(after.width, len(units), dtype=torch.float32, device="cpu")
    for columns, some in zip(weight.split(_PROBED_ROWS, 1), units.split(_PROBED_ROWS), strict=True):
        columns.copy_((outputs(some) - bias).T)
    return Head(weight, bias if bias.any() else None, after.scale, after.softcap)


def _gives(matrix: Head, head: ReplayHead, rows: Tensor) -> bool:
    expected = head.logits(rows).cpu()
    errors = FusedHead.of(matrix, "torch").logits(rows.float().cpu()) - expected
    # A softcap hides how large the matmul's result was, but not its rounding.
    uncapped = FusedHead.of(replace(matrix, softcap=None), "torch").logits(rows.float().cpu())
    return bool((errors.abs() <= _MATRIX_TOLERANCE * uncapped.abs().amax(-1, keepdim=True)).all())
