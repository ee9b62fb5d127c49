"""The `Perplexity` metric of torchmetrics, without its softmax."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused_logprobs import Head, InputError, logit_logprobs, token_logprobs
from ppl.compat import importing
from ppl.errors import PplError

with importing("torchmetrics", "torchmetrics"):
    from torchmetrics import Metric, text

# The op always has an ignore_index. No token has this id.
_NOTHING_IGNORED = -(2**30)


class MetricInputError(PplError, ValueError):
    """A ValueError too, as torchmetrics raises."""


class Perplexity(text.Perplexity):
    """exp(mean NLL) over every update, on every process. Nothing is shifted: row i scores `target[i]`."""

    is_differentiable = False

    def __init__(self, ignore_index: int | None = None, **kwargs: Any) -> None:
        super().__init__(ignore_index, **kwargs)
        # float32 stops counting at 2²⁴ tokens, and its sums drift well before.
        self.add_state("total_log_probs", torch.tensor(0.0, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor, *, head: Head | Tensor | None = None) -> None:
        """Add (..., V) logits and (...) token ids. With `head`, `preds` is (..., D) hidden states."""
        ignored = _NOTHING_IGNORED if self.ignore_index is None else self.ignore_index
        self._refuse_unmarked_padding(target)
        try:
            with torch.no_grad():
                if head is None:
                    # torchmetrics takes float64, and the op does not.
                    logits = preds.float() if getattr(preds, "dtype", None) is torch.float64 else preds
                    logprobs = logit_logprobs(logits, target, ignore_index=ignored)
                else:
                    logprobs = token_logprobs(preds, head, target, ignore_index=ignored)
        except InputError as error:
            raise MetricInputError(str(error).replace(f" ({_NOTHING_IGNORED})", "")) from None
        self.total_log_probs -= logprobs.sum(dtype=self.total_log_probs.dtype)
        self.count += (target.long() != ignored).sum()

    def update_hidden(self, hidden: Tensor, head: Head | Tensor, target: Tensor) -> None:
        """Add (..., D) hidden states under a `Head`, or its (V, D) weight alone. No logits are made."""
        # Through `update`, which torchmetrics wraps to count calls and drop its cached result.
        self.update(hidden, target, head=head)

    def compute(self) -> Tensor:
        return (self.total_log_probs / self.count).exp().float()

    def _refuse_unmarked_padding(self, target: Tensor) -> None:
        """Refuse negative targets on the CPU. On a GPU that would make the host wait, so the metric is NaN instead."""
        if self.ignore_index is None and isinstance(target, Tensor) and target.is_cpu and (target < 0).any():
            raise MetricInputError(
                f"Target {int(target.min())} is no token. If it marks padding, pass it as ignore_index."
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], *arguments: Any, **options: Any) -> Metric:
        """Move the sum to a parent module's device, but not to its dtype."""

        def keeping_sum(tensor: Tensor) -> Tensor:
            if tensor.dtype is not torch.float64:
                return fn(tensor)
            device = fn(torch.zeros(0, device=tensor.device)).device
            # Apple GPUs have no float64.
            return tensor.float().to(device) if device.type == "mps" else tensor.to(device)

        return super()._apply(keeping_sum, *arguments, **options)  # type: ignore[return-value]
