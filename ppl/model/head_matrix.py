"""A model's LM head as one weight matrix and a bias, which is how a reference stores it."""

from dataclasses import replace

import torch
from torch import Tensor

from fused_logprobs import Head
from ppl.model.checks import Sample
from ppl.model.heads import FusedHead, HeadImpl, ReplayHead, Transform

_PROBED_ROWS = 256
# Relative to a row's largest logit. It is what float32 can lose by adding in another order.
_TOLERANCE = 2e-5


def head_matrix(impl: HeadImpl, context: int | None) -> Head | None:
    """A quantized or adapted head is multiplied out, in float32. None if no matrix gives its logits."""
    if isinstance(impl, FusedHead):
        return impl.weights
    if isinstance(impl, ReplayHead) and isinstance(impl.after, Transform) and not impl.rounded_logits:
        rows = Sample(impl.forward, context).rows
        with impl.held():
            head = _multiplied_out(impl, impl.after, rows)
            # Larger rows too, which expose a clamp that real ones seldom reach.
            if all(_gives(head, impl, rows * scale) for scale in (1, 16)):
                return head
    return None


def _multiplied_out(impl: ReplayHead, after: Transform, like: Tensor) -> Head:
    """What the head makes of 0 is its bias, and each unit vector then gives a column of its weight."""

    def outputs(rows: Tensor) -> Tensor:
        return impl.head_outputs(rows)[0, :, : after.width].float().cpu()

    units = torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)
    (bias,) = outputs(torch.zeros_like(like[:1]))
    weight = torch.empty(after.width, len(units), dtype=torch.float32, device="cpu")
    for columns, some in zip(weight.split(_PROBED_ROWS, 1), units.split(_PROBED_ROWS), strict=True):
        columns.copy_((outputs(some) - bias).T)
    return Head(weight, bias if bias.any() else None, after.scale, after.softcap)


def _gives(head: Head, impl: ReplayHead, rows: Tensor) -> bool:
    expected = impl.logits(rows).cpu()
    errors = FusedHead.of(head, "torch").logits(rows.float().cpu()) - expected
    # A softcap hides how large the product was, but not its rounding.
    uncapped = FusedHead.of(replace(head, softcap=None), "torch").logits(rows.float().cpu())
    return bool((errors.abs() <= _TOLERANCE * uncapped.abs().amax(-1, keepdim=True)).all())
