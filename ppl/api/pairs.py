"""Load the two models of a comparison, once where an adapter and its base can share their weights."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from ppl.api.specs import ModelSpec
from ppl.checkpoints.locating import is_name
from ppl.errors import PplError, option, warn
from ppl.model import live
from ppl.model.adapters import SavedAdapter, can_switch_off
from ppl.model.memory import leaving_room_for_partner
from ppl.model.overrides import without_hub_kernels
from ppl.scoring.run import LoadedModel
from ppl.tokenizing.matching import have_same_vocabulary, tokenizer_difference


def load_pair(base: ModelSpec, other: ModelSpec) -> tuple[LoadedModel, LoadedModel]:
    """Load both models, in one dtype unless the user names two, since rounding would count as a difference."""
    dtype = common_dtype([base, other])
    base, other = with_a_base(base, other).in_dtype(dtype), with_a_base(other, base).in_dtype(dtype)
    if base.reference is not None:
        with leaving_room_for_partner():
            other_model = other.load()
        base_model = base.load(beside=other_model)
    elif _adapts(other, base):
        other_model, base_model = _load_with_base(other, base)
    elif _adapts(base, other):
        base_model, other_model = _load_with_base(base, other)
    else:
        with leaving_room_for_partner():
            base_model = base.load()
        other_model = other.in_dtype(base_model.engine.info.dtype).load(beside=base_model)
    if other.tokenizer is None:
        other_model = _lend_tokenizer(base_model, other_model, was_given=base.tokenizer is not None)
    return base_model, other_model


def common_dtype(specs: Sequence[ModelSpec]) -> str | None:
    """The default dtype of the named models. None leaves it to the base."""
    if any(spec.options.dtype for spec in specs):
        return None
    fixed = set(filter(None, (spec.fixed_dtype for spec in specs)))
    if len(fixed) == 1:
        return fixed.pop()
    # 16 bits would round a GGUF file's weights a second time.
    return "float32" if any(spec.is_gguf for spec in specs) else None


def load_base(base: ModelSpec, others: Sequence[ModelSpec]) -> LoadedModel:
    """Load the base alone. If one of the others is a live adapter that has been put into it, that is switched off."""
    adapter = find_live_adapter(base, others)
    return base.load() if adapter is None else _load_with_base(adapter, base)[1]


def find_live_adapter(base: ModelSpec, others: Sequence[ModelSpec]) -> ModelSpec | None:
    return next((other for other in others if not is_name(other.model) and _adapts(other, base)), None)


def with_a_base(spec: ModelSpec, partner: ModelSpec) -> ModelSpec:
    """The spec with `base_model` only if it is an adapter. One whose own base is gone takes its partner for it."""
    if not spec.is_saved_adapter:
        return spec.with_base_model(None) if partner.is_saved_adapter else spec
    if spec.options.base_model is not None or not is_name(partner.model) or partner.is_saved_adapter:
        return spec
    try:
        named = spec.checkpoint.adapter_base()
    except PplError:
        named = None
    if named is not None and named.exists():
        return spec
    if named is not None and not named.is_path:
        warn(
            f'The base of "{spec.model}", "{named.name}", is neither here nor to be had from the hub, so '
            f'"{partner.model}" is taken for it. Name the base with {option("base_model")} to be sure.'
        )
    return spec.with_base_model(partner.checkpoint)


def _adapts(adapter: ModelSpec, base: ModelSpec) -> bool:
    if is_name(adapter.model) and is_name(base.model):
        under, named = adapter.checkpoint.adapter_base(), base.checkpoint
        if under is None or adapter.options.dtype != base.options.dtype:
            return False
        if (Path(under.name).resolve(), under.revision) != (Path(named.name).resolve(), named.revision):
            return False
        with adapter.checkpoint.explaining_errors("adapter"):
            return not SavedAdapter.read(adapter.checkpoint).changes_its_base
    if not all(isinstance(spec.model, nn.Module) for spec in (adapter, base)):
        return False
    # PEFT puts its layers into the model that it is given, which then no longer runs as the base.
    adapted, module = live.unwrap(adapter.model), live.unwrap(base.model)
    return hasattr(adapted, "disable_adapter") and any(
        module is inner for inner in list(adapted.modules())[1:]
    )


def _load_with_base(adapter: ModelSpec, base: ModelSpec) -> tuple[LoadedModel, LoadedModel]:
    """Load an adapter and its base as one module, which runs with the adapter on or off."""
    if is_name(base.model):
        with without_hub_kernels(adapter.options.trust_remote_code):
            module = adapter.load_weights(adapter.checkpoint, adapter.options)
        adapter, base = (replace(spec, load_weights=lambda *_: module) for spec in (adapter, base))
        return adapter.load(), base.load(without_adapter=True)
    module = live.unwrap(adapter.model)
    if not can_switch_off(module):
        raise PplError(
            "This adapter is merged into its base or has changed the base's own weights or layers, so it cannot be "
            "switched off. Give the base by name, or load a copy of it."
        )
    name = getattr(module, "name_or_path", "") or type(module).__name__
    adapter = replace(adapter, label=adapter.label or f"{name} with its adapter")
    return adapter.load(), replace(base, model=module).load(without_adapter=True)


def _lend_tokenizer(base: LoadedModel, other: LoadedModel, was_given: bool) -> LoadedModel:
    """The other model with the base's tokenizer, unless its own has another vocabulary.

    Two tokenizers allow no KL, and a converter or another version of a library may write one down in another way.
    """
    lent, own = base.tokenizer.for_text_if_any, other.tokenizer.for_text_if_any
    if lent is None:
        return other
    borrowing = replace(other, tokenizer=replace(other.tokenizer, source=lent))
    if own is None:
        if not was_given:
            warn(
                f"{other.engine.info.name} has no tokenizer of its own, "
                f"so it reads with that of {base.engine.info.name}."
            )
        return borrowing
    if not own.gguf_name and not tokenizer_difference(lent, own, ["digest"]):
        return borrowing if was_given else other
    if not have_same_vocabulary(lent, own):
        return other
    # A GGUF file is run with its own tokenizer wherever it goes, so that is checked even if one was given.
    return borrowing if was_given and not own.gguf_name else replace(borrowing, own_tokenizer=own)
