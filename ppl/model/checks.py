"""The self-checks: a sample of the model's own logits, and how far rounding may move them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ppl.errors import PplError, first_line, is_out_of_memory, not_causal
from ppl.model import live
from ppl.model.forward import Forward
from ppl.model.heads import HeadImpl

_LENGTH = 10
# A logit below this marks a forbidden token. It is left out when rounding errors are measured.
_MASKED = -1e4
# The relative error that float32 can make by adding in another order.
_FLOAT32_NOISE = 3e-5
_SAMPLED_COLUMNS = 4096
# The share of a row's logits that counts toward its spread. Tokens that were never trained lie far from the rest.
_CENTRAL_SHARE = 0.9
# An error may be this many times the noise that was measured, but never this share of the spread.
_NOISE_MARGIN, _MOST_NOISE = 4, 0.2


class Sample:
    """The self-check's batch: a row of random tokens, two rows that share only its first half, and a copy of it."""

    def __init__(self, forward: Forward, context: int | None) -> None:
        self._forward = forward
        self._name = type(forward.model).__name__
        self.inputs = _rows_of_tokens(forward.model, max(2, min(_LENGTH, context or _LENGTH)))
        self._shared = self.inputs.shape[1] // 2
        self._head_inputs: list[Tensor] = []
        # The model may have autocast inside it, and round its logits before it widens them.
        self.coarsest_dtype = forward.dtype
        with self._watching_head():
            logits = self._run()
        self._note_dtype(logits)
        self.logits = logits.float().cpu()
        self.width = logits.shape[-1]
        self.eps = max(torch.finfo(self.coarsest_dtype).eps, _matmul_eps(forward.device))

    def check_language_model(self) -> None:
        labels = getattr(getattr(self._forward.model, "config", None), "num_labels", None)
        if labels == self.width and self.width < (live.input_vocabulary(self._forward.model) or 0):
            raise not_causal(f"{self._name} gives scores for {labels} labels, not for tokens")
        # The copy shows how far rounding alone moves a row. Later tokens must not move earlier logits further.
        first, *variants, twin = self.logits[:, : self._shared]
        leak = min(_distance(variant, original) for variant in variants for original in (first, twin))
        if leak > max(4 * _distance(twin, first), self.eps, _FLOAT32_NOISE):
            raise not_causal(f"in {self._name}, as configured, each token sees later ones")

    def survives_batching(self, head: HeadImpl) -> bool:
        """Whether a window's logits are the same alone as when it is padded and has neighbours."""
        if live.rounds_activations(self._forward.model):
            return False
        batched = self.rows.flip(0)[: self._shared]
        tolerance = Tolerance(self._forward, head, self.eps, roundings=32)
        return tolerance.allows(
            batched, lambda: self._forward.head_inputs(self.inputs[:1, : self._shared])[0]
        )

    @property
    def rows(self) -> Tensor:
        """The head's inputs, in reverse order: scoring reorders rows, so a head must not depend on their order.

        They come from the same pass as the logits, since on a GPU a second pass may round differently.
        """
        (hidden,) = self._head_inputs
        return hidden[:, -self.inputs.shape[1] :].flatten(0, 1).flip(0)

    def is_given_by(self, head: HeadImpl) -> bool:
        has_states = self._forward.head_inputs(self.inputs).shape[:2] == self.inputs.shape
        return has_states and self._close(head.logits(self.rows).cpu(), self._expected)

    def is_scored_by(self, head: HeadImpl) -> bool:
        """Whether the backend gives the right log-probabilities, for a head that gives the right logits."""
        # Half are first choices, so that an error in the sum shows as well as one in the target.
        targets = self.inputs.flatten() % self.width
        targets[::2] = self._expected[::2].argmax(-1)
        # This head's logits rather than the model's, whose rounding would hide a small error.
        expected = head.logits(self.rows).cpu().log_softmax(-1).gather(1, targets[:, None])
        actual = head.scores(self.rows, targets, statistics=False)["logprob"].cpu()
        return self._close(actual[:, None], expected, max(1e-4, _matmul_eps(self._forward.device)))

    def narrowest_dtype(self, *stages: Tensor) -> torch.dtype:
        """float32, unless a stage's values all fit in 16 bits. They may have been rounded and then widened."""
        narrow = self.coarsest_dtype
        is_rounded = narrow.itemsize < 4 and any(torch.equal(it.to(narrow).to(it.dtype), it) for it in stages)
        return narrow if is_rounded else torch.float32

    @property
    def _expected(self) -> Tensor:
        return self.logits.flatten(0, 1).flip(0)

    def _close(self, actual: Tensor, expected: Tensor, eps: float | None = None) -> bool:
        """Whether they differ by no more than the rounding error of each row's largest logit."""
        if actual.shape != expected.shape:
            return False
        eps = eps or self.eps
        largest = self._expected.where(self._expected > _MASKED, 0).abs().amax(-1, keepdim=True)
        allowed = _FLOAT32_NOISE + max(4 * eps, 1e-5) * largest + 4 * eps * expected.abs()
        near = ((actual - expected).abs() <= allowed) & expected.isfinite()
        return bool((near | (actual == expected) | (torch.maximum(actual, expected) <= _MASKED)).all())

    def _run(self) -> Tensor:
        try:
            logits = self._forward.logits(self.inputs)
        except Exception as error:
            if isinstance(error, PplError) or is_out_of_memory(error):
                raise
            raise PplError(
                f"Perplexity needs a causal language model that runs on token ids alone, but {self._name} "
                f"fails on them: {first_line(error)}"
            ) from error
        if logits.shape[:2] != self.inputs.shape:
            raise not_causal(f"{self._name} returns no logits for each position")
        return logits

    @contextmanager
    def _watching_head(self) -> Iterator[None]:
        def keep(_: nn.Module, arguments: tuple[Any, ...]) -> None:
            self._head_inputs += arguments[:1]

        with ExitStack() as hooks:
            if (head := self._forward.head) is not None:
                hooks.enter_context(head.register_forward_pre_hook(keep, prepend=True))
                hooks.enter_context(head.register_forward_hook(lambda *call: self._note_dtype(call[-1])))
            yield

    def _note_dtype(self, output: object) -> None:
        if isinstance(output, Tensor) and output.is_floating_point():
            self.coarsest_dtype = max(self.coarsest_dtype, output.dtype, key=lambda it: torch.finfo(it).eps)


def random_tokens(model: nn.Module, shape: tuple[int, ...]) -> Tensor:
    choices, generator = _ordinary_tokens(model), torch.Generator().manual_seed(0)
    return choices[torch.randint(len(choices), shape, generator=generator, device="cpu")]


def _rows_of_tokens(model: nn.Module, length: int) -> Tensor:
    choices = _ordinary_tokens(model)
    generator = torch.Generator().manual_seed(0)
    picks = torch.randint(len(choices), (length,), generator=generator, device="cpu").repeat(4, 1)
    # A step of at least 1 changes every token of a variant's second half.
    later = picks[1:3, length // 2 :]
    later += torch.randint(1, max(2, len(choices)), later.shape, generator=generator, device="cpu")
    return choices[picks % len(choices)]


def _ordinary_tokens(model: nn.Module) -> Tensor:
    """Token ids away from both ends of the vocabulary, and from every special token that the config names."""
    size = live.input_vocabulary(model) or 2
    settings = getattr(getattr(model, "config", None), "__dict__", {})
    special = {value for name, value in settings.items() if "token_" in name and isinstance(value, int)}
    ordinary = [id for id in range(size // 8, min(size // 8 + 1000, size - size // 8)) if id not in special]
    return torch.tensor(ordinary if len(ordinary) > 1 else range(size), device="cpu")


def _matmul_eps(device: torch.device) -> float:
    """The rounding of float32 matmuls where the user has allowed TF32 or bfloat16 for them, or else 0."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return {"tf32": 2.0**-10, "bf16": 2.0**-7}.get(backend.matmul.fp32_precision, 0.0)


def _distance(logits: Tensor, reference: Tensor) -> float:
    """The root mean square error over all positions, relative to the logits' spread."""
    return float(_relative_errors(logits, reference)[:, 1].square().mean().sqrt())


class Tolerance:
    """How far rounding may move one model's logits, as `_relative_errors` measures it."""

    def __init__(self, forward: Forward, head: HeadImpl, eps: float, roundings: int) -> None:
        self._forward, self._head, self._eps = forward, head, eps
        self._of_size = self._of_spread = max(roundings * eps, _FLOAT32_NOISE)

    @property
    def is_coarse(self) -> bool:
        return self._eps > _FLOAT32_NOISE

    def allows(self, states: Tensor, recompute: Callable[[], Tensor]) -> bool:
        """Whether these (positions, D) states give the logits of those that `recompute` computes."""
        logits, expected = (self._head.logits(it).cpu() for it in (states, recompute()))
        of_size, of_spread = self._typical(_relative_errors(logits, expected))
        if not torch.equal(logits.isnan(), expected.isnan()) or of_size > self._of_size:
            return False
        if self._of_spread < of_spread <= _MOST_NOISE:
            # Large activations, as in Pythia, magnify rounding. Changing the input's last bit shows how much.
            with self._jitter_embedding():
                jittered = recompute()
            _, noise = self._typical(_relative_errors(self._head.logits(jittered).cpu(), expected))
            self._of_spread = max(self._of_spread, min(_NOISE_MARGIN * noise, _MOST_NOISE))
        return of_spread <= self._of_spread

    def _typical(self, by_position: Tensor) -> list[float]:
        """In 16 bits the worst position is left out, since rounding alone can send a token to another expert."""
        if self.is_coarse and len(by_position) > 1:
            by_position = by_position.sort(0).values[:-1]
        return by_position.square().mean(0).sqrt().tolist()

    def _jitter_embedding(self) -> AbstractContextManager[object]:
        def jitter(_: object, __: object, output: Tensor) -> Tensor:
            return output * (1 + self._eps * (torch.arange(output.shape[-1], device=output.device) % 2)).to(
                output
            )

        embedding = live.embedding(self._forward.model)
        return nullcontext() if embedding is None else embedding.register_forward_hook(jitter)


def _relative_errors(logits: Tensor, reference: Tensor) -> Tensor:
    """For each row on the host, its error relative to its logits' size, and relative to their spread.

    An offset that all logits share changes no probability, so it is no error. Rounding grows with the size. But
    where that is hundreds of times the spread, quite another prediction is a small error beside it.
    """
    step = max(1, reference.shape[-1] // _SAMPLED_COLUMNS)
    logits, reference = logits[:, ::step].double(), reference[:, ::step].double()
    usable = logits.isfinite() & reference.isfinite() & (reference > _MASKED)
    reference = reference.where(usable, torch.nan)
    away = (reference - reference.nanmedian(-1, keepdim=True).values).abs()
    central = reference.where(away <= away.nanquantile(_CENTRAL_SHARE, -1, keepdim=True), torch.nan)
    sizes = torch.stack([_norm(central), _norm(_centred(central))], -1)
    return _norm(_centred(logits - central))[:, None] / sizes.clamp_min(1e-30)


def _centred(rows: Tensor) -> Tensor:
    return rows - rows.nanmean(-1, keepdim=True)


def _norm(rows: Tensor) -> Tensor:
    return rows.square().nansum(-1).sqrt()
