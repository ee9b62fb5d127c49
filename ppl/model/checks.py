"""A few of the model's own logits, against which everything is checked at load."""

from contextlib import nullcontext

import torch
from torch import Tensor

from ppl.errors import PplError, first_line
from ppl.model import live
from ppl.model.forward import Forward
from ppl.model.paths import Path

_LENGTH = 10
_VARIANTS = 2
# Below this, a logit stands for a forbidden token and says nothing of the others' rounding.
_MASKED = -1e4


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # The CPU's and Apple's allocators raise a plain RuntimeError.
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


class Sample:
    """A row of random tokens, its twin, and variants that share only its first half."""

    def __init__(self, forward: Forward, context: int | None) -> None:
        self._forward = forward
        length = min(_LENGTH, context or _LENGTH)
        self._shared = length // 2
        self.inputs = _ordinary_tokens(forward, (2 + _VARIANTS, length))
        self.inputs[1] = self.inputs[0]
        self.inputs[2:, : self._shared] = self.inputs[0, : self._shared]

        dtypes = [forward.dtype]
        watching = (
            nullcontext()
            if forward.head is None
            else forward.head.register_forward_hook(
                lambda _, __, output: dtypes.append(getattr(output, "dtype", forward.dtype))
            )
        )
        try:
            with watching:
                logits = forward.logits(self.inputs)
        except Exception as error:
            if isinstance(error, PplError) or is_out_of_memory(error):
                raise
            raise PplError(
                f"{type(forward.model).__name__} does not run on token ids alone, as a causal language model "
                f"must: {first_line(error)}"
            ) from error
        if logits.shape[:2] != self.inputs.shape:
            raise live.not_causal(f"{type(forward.model).__name__} returns no logits for each position")
        self.logits = logits.float().cpu()
        self.width = logits.shape[-1]
        # The model may have autocast inside it, and round its logits before it widens them.
        self.coarsest_dtype = max([*dtypes, logits.dtype], key=lambda dtype: torch.finfo(dtype).eps)
        self._eps = torch.finfo(self.coarsest_dtype).eps
        if forward.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            self._eps = max(self._eps, torch.finfo(torch.float16).eps)

    def check_causal(self) -> None:
        """Later tokens must move earlier logits no more than running the same row twice does."""
        first, twin, *variants = self.logits[:, : self._shared]
        leak = min(_distance(variant, first) for variant in variants)
        if leak > max(4 * _distance(twin, first), self._eps, 2e-5):
            raise live.not_causal(
                f"in {type(self._forward.model).__name__}, as configured, each token sees later ones"
            )

    def survives_batching(self) -> bool:
        """Whether a window's logits are the same alone as when it is padded and has neighbours."""
        alone = self._forward.logits(self.inputs[:1, : self._shared])[0].float().cpu()
        return _distance(alone, self.logits[0, : self._shared]) <= max(32 * self._eps, 2e-5)

    def is_given_by(self, path: Path) -> bool:
        """Rows are reversed, since scoring does not keep a row in its place."""
        states = path.states(self.inputs)
        self._rows = states.flatten(0, 1).flip(0)
        self._expected = self.logits.flatten(0, 1).flip(0)
        actual = path.logits(self._rows).cpu()
        return states.shape[:2] == self.inputs.shape and self._close(actual, self._expected)

    def is_scored_by(self, path: Path) -> bool:
        """Whether the backend gives the right log-probabilities, on the path that `is_given_by` took last."""
        # Half are first choices, so that an error in the sum shows as well as one in the target.
        targets = self.inputs.flatten() % self.width
        targets[::2] = self._expected[::2].argmax(-1)
        expected = self._expected.log_softmax(-1).gather(1, targets[:, None])
        actual = path.figures(self._rows, targets, statistics=False)["logprob"].cpu()
        return self._close(actual[:, None], expected, slack=2)

    def _close(self, actual: Tensor, expected: Tensor, slack: int = 1) -> bool:
        """Within what rounding each row's largest logit explains."""
        largest = self._expected.where(self._expected > _MASKED, 0).abs().amax(-1, keepdim=True)
        allowed = slack * (2e-5 + max(4 * self._eps, 1e-5) * largest)
        near = (actual - expected).abs() <= allowed + 4 * self._eps * expected.abs()
        masked = (actual <= _MASKED) & (expected <= _MASKED)
        return actual.shape == expected.shape and bool((near | masked).all())


def _ordinary_tokens(forward: Forward, shape: tuple[int, int]) -> Tensor:
    """Away from both ends of the vocabulary and from every special token that the config names."""
    size = live.input_vocabulary(forward.model) or 2
    settings = getattr(getattr(forward.model, "config", None), "__dict__", {})
    special = {value for name, value in settings.items() if "token_" in name and isinstance(value, int)}
    ordinary = [id for id in range(size // 8, min(size // 8 + 1000, size - size // 8)) if id not in special]
    choices = torch.tensor(ordinary if len(ordinary) > 1 else range(size))
    return choices[torch.randint(len(choices), shape, generator=torch.Generator().manual_seed(0))]


def _distance(logits: Tensor, reference: Tensor) -> float:
    """The size of the difference, relative to the reference."""
    usable = logits.isfinite() & reference.isfinite() & (reference > _MASKED)
    logits, reference = logits[usable].double(), reference[usable].double()
    return float((logits - reference).norm() / reference.norm().clamp_min(1e-30))
