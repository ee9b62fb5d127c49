"""A few rows of real batches, worked out again without the Triton kernels.

The check at load runs one kernel on a few rows. Scoring uses other kernels and other tiles.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fused_logprobs import resolve_backend
from ppl.errors import PplError, option

_ROWS = 16
# Far above the op's own bound, so that only a broken kernel stops a run.
_ABSOLUTE, _RELATIVE = 1e-3, 4e-4

# A column for each score, such as "logprob", on the model's device.
DeviceScores = dict[str, Tensor]
Rows = slice | Tensor


def disagreement(backend: str, device: torch.device) -> PplError:
    return PplError(
        f"The {backend} backend disagrees with the model's own logits on {device}. "
        f"Please report this, and use {option('backend', 'torch')} meanwhile."
    )


class SpotChecks:
    """Checks each kernel once for each size of batch, by powers of two. Every check makes the host wait."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._passed: set[tuple[str, int]] = set()

    def run(
        self,
        kernel: str,
        scores_of: Callable[[Rows, str], DeviceScores],
        logits_of: Callable[[Rows], Tensor],
    ) -> DeviceScores:
        """Score a batch, and check it if its size is new. `scores_of` takes some of its rows, and a backend."""
        scores = scores_of(slice(None), self._backend)
        count, device = len(scores["logprob"]), scores["logprob"].device
        launch = kernel, (count - 1).bit_length()
        if launch in self._passed or resolve_backend(self._backend, device, torch.float32) == "torch":
            return scores
        rows = torch.arange(_ROWS, device=device) * (count - 1) // (_ROWS - 1)
        allowed = _ABSOLUTE + _RELATIVE * logits_of(rows).nan_to_num(0, 0, 0).abs().amax(-1)
        for name, expected in scores_of(rows, "torch").items():
            # Ranks and first choices may differ at near-ties. The loop reports a model's own NaN.
            if expected.is_floating_point():
                scale = 1 + expected if name == "variance" else 1
                is_right = (scores[name][rows] - expected).abs() <= allowed * scale
                if not (is_right | ~expected.isfinite()).all():
                    raise disagreement("triton", device)
        self._passed.add(launch)
        return scores
