"""Load the two models of a comparison, once where an adapter and its base can share their weights."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ppl.api.loading import checkpoint_of, load
from ppl.checkpoints.locating import Checkpoint, is_name
from ppl.core.options import DTYPES, Options, dtype_name
from ppl.errors import PplError, option, warn
from ppl.model import live
from ppl.model.adapters import SavedAdapter, can_switch_off
from ppl.model.causal import CausalModel
from ppl.model.heads import FusedHead
from ppl.model.placement import choose_device
from ppl.scoring.run import LoadedModel
from ppl.tokenizing.tokenizer import TextTokenizer

if TYPE_CHECKING:
    from ppl.api.kept_weights import KeptWeights
    from ppl.storage.reference import Reference


@dataclass(frozen=True)
class Side:
    """One model of a comparison, as the caller gave it."""

    model: Any
    tokenizer: Any
    options: Options
    # Stands for the model, which is then None.
    reference: "Reference | None" = None
    kept: "KeptWeights | None" = None

    @property
    def checkpoint(self) -> Checkpoint:
        return checkpoint_of(self.model, self.options)

    @property
    def is_saved_adapter(self) -> bool:
        return is_name(self.model) and self.checkpoint.is_adapter()

    @property
    def is_gguf(self) -> bool:
        # A folder of several GGUF models is refused when it is loaded.
        with suppress(PplError):
            return (
                self.reference.from_gguf
                if self.reference
                else is_name(self.model) and self.checkpoint.is_gguf
            )
        return False

    @property
    def fixed_dtype(self) -> str | None:
        """That of a reference or a live model, which no option changes."""
        if self.reference is not None:
            return self.reference.model.dtype
        # A name has none, and nor has what is no model, which is refused when it is loaded.
        with suppress(PplError):
            return dtype_name(live.placement(live.unwrap(self.model))[1])
        return None

    def in_dtype(self, dtype: str | None) -> "Side":
        """Unless it has one already."""
        if dtype not in DTYPES or self.options.dtype or not is_name(self.model):
            return self
        if self.is_gguf and dtype != "float32":
            warn(
                f'"{self.model}" runs in {dtype}, like the model that it is compared with, which rounds its weights '
                "a second time. To avoid that, save the reference or load the live model in float32."
            )
        return replace(self, options=replace(self.options, dtype=dtype))

    def with_base_model(self, base_model: Any) -> "Side":
        return replace(self, options=replace(self.options, base_model=base_model))

    def load(self, beside: LoadedModel | None = None) -> LoadedModel:
        """A reference's head goes where that of the model `beside` it is."""
        if self.reference is not None:
            device = choose_device(self.options) if beside is None else _device_of_head(beside)
            return self.reference.loaded(device, self.options.backend)
        if self.kept is not None:
            return load(self.model, self.tokenizer, self.options, load_weights=self.kept.load)
        return load(self.model, self.tokenizer, self.options)


def load_pair(base: Side, other: Side) -> tuple[LoadedModel, LoadedModel]:
    """Both compute in one dtype unless the user has named two, or else their rounding would count as a difference."""
    dtype = common_dtype([base, other])
    base, other = with_a_base(base, other).in_dtype(dtype), with_a_base(other, base).in_dtype(dtype)
    if base.reference is not None:
        other_model = other.load()
        base_model = base.load(beside=other_model)
    elif _adapts(other, base):
        other_model, base_model = _with_its_base(other, base)
    elif _adapts(base, other):
        base_model, other_model = _with_its_base(base, other)
    else:
        base_model = base.load()
        other_model = other.in_dtype(base_model.model.dtype).load(beside=base_model)
    if other.tokenizer is None:
        other_model = _with_lent_tokenizer(base_model, other_model, was_given=base.tokenizer is not None)
    return base_model, other_model


def common_dtype(sides: Sequence[Side]) -> str | None:
    """What the named models are loaded in by default. None leaves it to the base."""
    if any(side.options.dtype for side in sides):
        return None
    fixed = set(filter(None, (side.fixed_dtype for side in sides)))
    if len(fixed) == 1:
        return fixed.pop()
    # 16 bits would round a GGUF file's weights a second time.
    return "float32" if any(side.is_gguf for side in sides) else None


def load_base(base: Side, others: Sequence[Side]) -> LoadedModel:
    """The base alone. If one of the others is a live adapter that has been put into it, that is switched off."""
    adapter = next((other for other in others if not is_name(other.model) and _adapts(other, base)), None)
    return base.load() if adapter is None else _with_its_base(adapter, base)[1]


def _device_of_head(loaded: LoadedModel) -> torch.device:
    path = loaded.model.path
    return path.head.weight.device if isinstance(path, FusedHead) else loaded.model.device


def with_a_base(side: Side, partner: Side) -> Side:
    """`base_model` is for the side that is an adapter. One whose own base is gone takes its partner for it."""
    if not side.is_saved_adapter:
        return side.with_base_model(None) if partner.is_saved_adapter else side
    if side.options.base_model is not None or not is_name(partner.model) or partner.is_saved_adapter:
        return side
    try:
        named = side.checkpoint.adapter_base()
    except PplError:
        named = None
    if named is not None and named.exists():
        return side
    if named is not None and not named.is_path:
        warn(
            f'The base of "{side.model}", "{named.name}", is neither here nor to be had from the hub, so '
            f'"{partner.model}" is taken for it. Name the base with {option("base_model")} to be sure.'
        )
    return side.with_base_model(partner.checkpoint)


def _adapts(adapter: Side, base: Side) -> bool:
    if is_name(adapter.model) and is_name(base.model):
        under, named = adapter.checkpoint.adapter_base(), base.checkpoint
        if under is None or adapter.options.dtype != base.options.dtype:
            return False
        if (Path(under.name).resolve(), under.revision) != (Path(named.name).resolve(), named.revision):
            return False
        with adapter.checkpoint.explaining_errors("adapter"):
            return not SavedAdapter.read(adapter.checkpoint).changes_its_base
    if any(side.reference or is_name(side.model) for side in (adapter, base)):
        return False
    # PEFT puts its layers into the model that it is given, which then no longer runs as the base.
    adapted, module = live.unwrap(adapter.model), live.unwrap(base.model)
    return hasattr(adapted, "disable_adapter") and any(
        module is inner for inner in list(adapted.modules())[1:]
    )


def _with_its_base(adapter: Side, base: Side) -> tuple[LoadedModel, LoadedModel]:
    """The base is the adapter's own module, run with the adapter switched off."""
    adapted = adapter.load()
    assert isinstance(adapted.model, CausalModel)
    module = adapted.model.module
    if is_name(base.model):
        return adapted, load(
            base.model, base.tokenizer, base.options, without_adapter=True, load_weights=lambda *_: module
        )
    if not can_switch_off(module):
        raise PplError(
            "This adapter is merged into its base or has changed the base's own weights or layers, so it cannot be "
            "switched off. Give the base by name, or load a copy of it."
        )
    adapted.model.name += " with its adapter"
    return adapted, load(module, base.tokenizer, base.options, without_adapter=True)


def _with_lent_tokenizer(base: LoadedModel, other: LoadedModel, was_given: bool) -> LoadedModel:
    """The base's tokenizer serves both, unless the other model's own has another vocabulary.

    Two tokenizers allow no KL, and a converter or another version of a library may write one down in another way.
    """
    lent, own = base.tokenizer.loaded_if_any, other.tokenizer.loaded_if_any
    if lent is None:
        return other
    borrowing = replace(other, tokenizer=replace(other.tokenizer, source=lent))
    if own is None:
        if not was_given:
            warn(
                f"{other.model.name} has no tokenizer of its own, so it reads with that of {base.model.name}."
            )
        return borrowing
    if own.digest == lent.digest and not own.gguf_name:
        return borrowing if was_given else other
    if not _have_one_vocabulary(lent, own):
        return other
    # A GGUF file is run with its own tokenizer wherever it goes, so that is checked even if one was given.
    return borrowing if was_given and not own.gguf_name else replace(borrowing, own_tokenizer=own)


def _have_one_vocabulary(*tokenizers: TextTokenizer) -> bool:
    """A converter to GGUF pads the vocabulary, and may write the spaces in an added token plainly."""
    is_converted = bool(tokenizers[0].gguf_name) != bool(tokenizers[1].gguf_name)
    fewer, more = sorted(
        (
            {
                (token.replace("▁", " "), id)
                for token, id in each.hf.get_vocab().items()
                if is_converted or id not in each.special_tokens
            }
            for each in tokenizers
        ),
        key=len,
    )
    return fewer <= more if is_converted else fewer == more
