"""Find the fastest path that gives a model's own logits. No architecture is known by name."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from ppl.errors import PplError
from ppl.model.checks import Sample, is_out_of_memory
from ppl.model.float32 import is_dense
from ppl.model.forward import Forward
from ppl.model.paths import FusedPath, LogitsPath, Path, ReplayPath, Transform

# Too small for a softcap to bend, and large enough to hit any.
_TINY, _HUGE = 2.0**-20, 2.0**40
_OP_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def find_path(forward: Forward, sample: Sample, backend: str) -> Path:
    # With a NaN nothing can be checked. The last path will report where it arises in the user's text.
    if forward.head is not None and not sample.logits.isnan().any():
        for path in _candidates(forward, sample, backend):
            if _attempt(partial(sample.is_given_by, path)):
                _check_kernel(path, sample)
                return path
    path = LogitsPath(forward, sample.width, backend)
    path.logits_dtype = min(sample.coarsest_dtype, torch.float32, key=lambda dtype: dtype.itemsize)
    return path


def is_plain_linear(head: nn.Module | None) -> bool:
    """Whether its weight and bias are all there is to it: no adapter, quantizer, offloading or hook."""
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        return False
    # accelerate replaces forward only to move inputs, unless it has offloaded the weight.
    replaced = "forward" in vars(head) and not hasattr(head, "_hf_hook")
    hooked = head._forward_hooks or head._forward_pre_hooks
    present = is_dense(head.weight) and not head.weight.is_meta and head.weight.dtype in _OP_DTYPES
    return present and not replaced and not hooked


def _candidates(forward: Forward, sample: Sample, backend: str) -> Iterator[Path]:
    def models_own(outputs: Tensor) -> Tensor:
        return forward.after_head(sample.inputs[:1, :2], lambda _: outputs)

    transform = _attempt(partial(_transform, forward, sample))
    if isinstance(transform, Transform) and is_plain_linear(forward.head):
        yield FusedPath(forward, transform, backend)
    after = transform if isinstance(transform, Transform) else models_own
    for widen in (True, False):
        yield ReplayPath(forward, sample.width, backend, after, widen)


def _transform(forward: Forward, sample: Sample) -> Transform | None:
    """Feed the rest of the model chosen head outputs, and read a scale and a softcap off its answers."""
    fed = torch.zeros(0)

    def chosen(outputs: Tensor) -> Tensor:
        nonlocal fed
        # Both signs and every magnitude in every column, to expose a clamp or a masked token.
        # Powers of two survive a cast to bfloat16.
        generator = torch.Generator().manual_seed(0)
        powers, signs = (
            torch.randint(*ends, outputs.shape, generator=generator) for ends in ((-4, 14), (0, 2))
        )
        fed = (2.0**powers * (2 * signs - 1)).float()
        fed[0, -1, 0], fed[0, -2, 0] = _TINY, _HUGE
        return fed.to(outputs.device, copy=True)

    answers = forward.after_head(sample.inputs[:1], chosen).cpu()
    scale, top = float(answers[0, -1, 0]) / _TINY, float(answers[0, -2, 0])
    if not 0 < scale < _HUGE:
        return None
    transform = Transform(answers.shape[-1], scale, top if top < scale * _HUGE / 2 else None)
    fits = torch.allclose(
        transform(fed), answers.float(), rtol=8 * torch.finfo(answers.dtype).eps + 1e-6, atol=0
    )
    return transform if fits else None


def _check_kernel(path: Path, sample: Sample) -> None:
    """The path is right, so a wrong figure here is the backend's."""
    if not sample.is_scored_by(path):
        raise PplError(
            f"The {path.backend} backend disagrees with the model's own logits on {path.forward.device}. "
            "Please report this, and use --backend torch meanwhile."
        )


def _attempt(step: Callable[[], object]) -> object:
    """A model may fail in any way on what a hook hands it. That only rules out the path."""
    try:
        return step()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None
