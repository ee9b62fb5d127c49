"""A model that has been checked to be causal, with the path that scores it."""

import warnings
from functools import cached_property
from typing import Any

import torch

from fused_logprobs import InputError, resolve_backend
from ppl.core.options import Options, dtype_name
from ppl.errors import PplError, PplWarning
from ppl.model import live
from ppl.model.checks import Sample
from ppl.model.forward import Forward
from ppl.model.loading import choose_device, is_name, load_model, load_tokenizer
from ppl.model.paths import LogitsPath
from ppl.model.probe import find_path, find_transform, is_plain_linear
from ppl.tokenizing.encoder import Encoder


class CausalModel:
    def __init__(self, model: Any, tokenizer: Any, options: Options, without_adapter: bool = False) -> None:
        """`without_adapter` scores the base of a PEFT model, on the weights that the two share."""
        self._options = options
        self._tokenizer = tokenizer
        self.without_adapter = without_adapter
        self._is_live = not is_name(model)
        if tokenizer is not None:
            # Before the model, which may take minutes to load.
            _ = self.encoder
        if is_name(model):
            self.name = self._source = str(model)
            self.module = load_model(self.name, options)
        else:
            self.module = live.unwrap(model)
            self._source = getattr(self.module, "name_or_path", "")
            self.name = self._source or type(self.module).__name__
            self._refuse_load_options()
        if getattr(getattr(self.module, "config", None), "is_encoder_decoder", False):
            raise live.not_causal(f"{type(self.module).__name__} is an encoder-decoder model")
        self.context = live.context_length(self.module, without_adapter)
        self._check(Forward(self.module, without_adapter))

        # Token ids need no tokenizer, but one that is at hand knows the special tokens best.
        encoder = None if self._is_live and tokenizer is None else self.encoder_if_any()
        bos, eos = (live.special_id(self.module, name) for name in ("bos_token_id", "eos_token_id"))
        self.bos = bos if encoder is None else encoder.bos
        self.prefix = (eos if bos is None else bos) if encoder is None else encoder.prefix

    @cached_property
    def encoder(self) -> Encoder:
        options, tokenizer = self._options, self._tokenizer
        if tokenizer is None and not self._source:
            raise PplError(
                "This model has no tokenizer to read text with. Pass tokenizer=, or give token ids."
            )
        if tokenizer is None:
            tokenizer = load_tokenizer(self._source, options.revision, options.trust_remote_code)
        elif is_name(tokenizer):
            tokenizer = load_tokenizer(str(tokenizer), None, options.trust_remote_code)
        return Encoder.of(tokenizer)

    def encoder_if_any(self) -> Encoder | None:
        try:
            return self.encoder
        except PplError:
            if self._tokenizer is not None:
                raise
            return None

    def refresh(self) -> None:
        """Check the model again if its owner has moved it, adapted its head or changed what follows that."""
        forward = Forward(self.module, self.without_adapter)
        # A scale or a bias after the head may be learned, and only a probe shows that it has moved.
        if _layout(forward) != self._layout or (
            self._is_live and find_transform(forward, self._probe_inputs) != self._transform
        ):
            self._check(forward)

    def _check(self, forward: Forward) -> None:
        self.device = forward.device
        self.backend = self._backend(forward)
        sample = Sample(forward, self.context)
        sample.check_language_model()
        transform = find_transform(forward, sample.inputs)
        self.path = find_path(forward, sample, transform, self._options.backend)
        self.batches = not isinstance(self.path, LogitsPath) and sample.survives_batching()
        self.dtype = dtype_name(min(forward.dtype, sample.coarsest_dtype, key=lambda dtype: dtype.itemsize))
        self.readable = live.input_vocabulary(self.module) or self.path.width
        self.rope_switches = live.rope_switches(self.module)
        self._layout, self._probe_inputs, self._transform = _layout(forward), sample.inputs, transform
        if self.rounded_logits:
            warnings.warn(
                f"This head gives only {self.rounded_logits} logits, whose rounding can raise the perplexity. "
                "The signature says so. Load the model in float32 to avoid it.",
                PplWarning,
                stacklevel=2,
            )

    @property
    def rounded_logits(self) -> str | None:
        return None if self.path.logits_dtype is torch.float32 else dtype_name(self.path.logits_dtype)

    def _backend(self, forward: Forward) -> str:
        dtype = forward.dtype if forward.dtype.itemsize <= 4 else torch.float32
        try:
            return resolve_backend(self._options.backend, forward.device, dtype)
        except InputError as error:
            raise PplError(str(error)) from error

    def _refuse_load_options(self) -> None:
        """Ignoring one would put a figure under a name that it does not have."""
        options = self._options
        device, dtype = live.placement(self.module)
        wanted = None if options.device is None else choose_device(options)
        conflicts = {
            "dtype": options.dtype not in (None, dtype_name(dtype)),
            "device": wanted is not None
            and (wanted.type != device.type or wanted.index not in (None, device.index or 0)),
            "device_map": options.device_map is not None,
        }
        for name, conflicting in conflicts.items():
            if conflicting:
                raise PplError(
                    f"A live model keeps its own device and dtype ({device}, {dtype_name(dtype)}), so {name} "
                    "cannot apply. Convert a copy of the model yourself, or pass its name."
                )


def _layout(forward: Forward) -> tuple[object, ...]:
    """All that the choice of a path rests on and that can be read without running the model."""
    weight = getattr(forward.head, "weight", None)
    facts = (type(weight), getattr(weight, "shape", None), is_plain_linear(forward.head))
    return (forward.head, *facts, vars(forward.model).get("forward"), forward.device, forward.dtype)
