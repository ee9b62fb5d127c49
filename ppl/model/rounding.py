"""Tell whether two computations of the same logits differ by more than rounding."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ppl.model import live
from ppl.model.forward import Forward
from ppl.model.heads import HeadImpl

# A logit below this marks a forbidden token. It is left out when rounding errors are measured.
MASKED = -1e4
# The relative error that float32 can make by adding in another order.
FLOAT32_NOISE = 3e-5
_SAMPLED_COLUMNS = 4096
# The share of a row's logits that counts toward its spread. Tokens that were never trained lie far from the rest.
_CENTRAL_SHARE = 0.9
# An error may be this many times the noise that was measured, but never this share of the spread.
_NOISE_MARGIN, _MOST_NOISE = 4, 0.2


class Tolerance:
    """How far rounding may move one model's logits, as `errors` measures it."""

    def __init__(self, forward: Forward, impl: HeadImpl, eps: float, roundings: int) -> None:
        self._forward, self._impl, self._eps = forward, impl, eps
        self._of_size = self._of_spread = max(roundings * eps, FLOAT32_NOISE)

    @property
    def is_coarse(self) -> bool:
        return self._eps > FLOAT32_NOISE

    def allows(self, states: Tensor, read_again: Callable[[], Tensor]) -> bool:
        """Whether these (positions, D) states give the logits of those that `read_again` computes."""
        logits, expected = (self._impl.logits(it).cpu() for it in (states, read_again()))
        of_size, of_spread = self._typical(errors(logits, expected))
        if not torch.equal(logits.isnan(), expected.isnan()) or of_size > self._of_size:
            return False
        if self._of_spread < of_spread <= _MOST_NOISE:
            # Large activations, as in Pythia, magnify rounding. Changing the input's last bit shows how much.
            with self._jittered():
                jittered = read_again()
            _, noise = self._typical(errors(self._impl.logits(jittered).cpu(), expected))
            self._of_spread = max(self._of_spread, min(_NOISE_MARGIN * noise, _MOST_NOISE))
        return of_spread <= self._of_spread

    def _typical(self, by_position: Tensor) -> list[float]:
        """In 16 bits the worst position is left out, since rounding alone can send a token to another expert."""
        if self.is_coarse and len(by_position) > 1:
            by_position = by_position.sort(0).values[:-1]
        return by_position.square().mean(0).sqrt().tolist()

    def _jittered(self) -> AbstractContextManager[object]:
        def jitter(_: object, __: object, output: Tensor) -> Tensor:
            return output * (1 + self._eps * (torch.arange(output.shape[-1], device=output.device) % 2)).to(
                output
            )

        embedding = live.embedding(self._forward.model)
        return nullcontext() if embedding is None else embedding.register_forward_hook(jitter)


def errors(logits: Tensor, reference: Tensor) -> Tensor:
    """For each row on the host, its error relative to its logits' size, and relative to their spread.

    An offset that all logits share changes no probability, so it is no error. Rounding grows with the size. But
    where that is hundreds of times the spread, quite another prediction is a small error beside it.
    """
    step = max(1, reference.shape[-1] // _SAMPLED_COLUMNS)
    logits, reference = logits[:, ::step].double(), reference[:, ::step].double()
    usable = logits.isfinite() & reference.isfinite() & (reference > MASKED)
    reference = reference.where(usable, torch.nan)
    away = (reference - reference.nanmedian(-1, keepdim=True).values).abs()
    central = reference.where(away <= away.nanquantile(_CENTRAL_SHARE, -1, keepdim=True), torch.nan)
    sizes = torch.stack([_norm(central), _norm(_centred(central))], -1)
    return _norm(_centred(logits - central))[:, None] / sizes.clamp_min(1e-30)


def _centred(rows: Tensor) -> Tensor:
    return rows - rows.nanmean(-1, keepdim=True)


def _norm(rows: Tensor) -> Tensor:
    return rows.square().nansum(-1).sqrt()
