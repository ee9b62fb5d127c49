"""A model as the user names it, and how it is known again without being loaded."""

import copy
import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from ppl.api.loading import checkpoint_of, load
from ppl.checkpoints.locating import Checkpoint, is_name
from ppl.core.options import DTYPES, Options, dtype_name
from ppl.core.paths import user_path
from ppl.errors import PplError, warn
from ppl.model import live
from ppl.model.loading import load_model
from ppl.model.placement import choose_device
from ppl.scoring.run import LoadedModel

if TYPE_CHECKING:
    from ppl.storage.reference import Reference

_DIGEST_CHARACTERS = 10
# Besides the weights, these decide what a folder's model computes.
_SETTINGS = ("*config.json", "tokenizer*", "chat_template*", "vocab*", "merges.txt", "*.py")


@dataclass(frozen=True)
class ModelSpec:
    """A name, a live model or a reference, with the options and the tokenizer that it is to be loaded with."""

    model: Any
    tokenizer: Any
    options: Options
    # Stands for the model, which is then None.
    reference: "Reference | None" = None
    # What results call it, if not by its name.
    label: str | None = None
    load_weights: Callable[[Checkpoint, Options], nn.Module] = load_model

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
                self.reference.info.from_gguf
                if self.reference
                else is_name(self.model) and self.checkpoint.is_gguf
            )
        return False

    @property
    def fixed_dtype(self) -> str | None:
        """The dtype of a reference or a live model, which no option changes."""
        if self.reference is not None:
            return self.reference.info.dtype
        # A name has none, and nor has what is no model, which is refused when it is loaded.
        with suppress(PplError):
            return dtype_name(live.placement(live.unwrap(self.model))[1])
        return None

    def in_dtype(self, dtype: str | None) -> "ModelSpec":
        """This spec with a dtype, unless it has one already."""
        if dtype not in DTYPES or self.options.dtype or not is_name(self.model):
            return self
        if self.is_gguf and dtype != "float32":
            warn(
                f'"{self.model}" runs in {dtype}, like the model that it is compared with, which rounds its weights '
                "a second time. To avoid that, save the reference or load the live model in float32."
            )
        return replace(self, options=replace(self.options, dtype=dtype))

    def in_bfloat16(self) -> "ModelSpec":
        """The same model, rounded. A live one is copied, and keeps its buffers as `from_pretrained` does."""
        model = self.model
        if not is_name(model):
            module = live.unwrap(model)
            rounded = {
                id(it): nn.Parameter(it.detach().bfloat16())
                for it in module.parameters()
                if it.is_floating_point()
            }
            model = copy.deepcopy(module, rounded)
        return replace(self, model=model, options=replace(self.options, dtype="bfloat16"))

    def with_base_model(self, base_model: Any) -> "ModelSpec":
        return replace(self, options=replace(self.options, base_model=base_model))

    def for_its_kind(self) -> "ModelSpec":
        """This spec without `base_model`, unless it is an adapter."""
        return self if self.is_saved_adapter else self.with_base_model(None)

    def load(self, beside: LoadedModel | None = None, without_adapter: bool = False) -> LoadedModel:
        """Load the model. A reference's head goes to the device of the head of the model `beside` it."""
        if self.reference is not None:
            device = choose_device(self.options) if beside is None else beside.engine.head_device
            return self.reference.loaded(device, self.options.backend)
        return load(
            self.model, self.tokenizer, self.options, without_adapter, self.load_weights, label=self.label
        )

    def key(self, *facts: object) -> str:
        """A folder's name for this model, loaded in this way. Its files' state is no part of it."""
        place = str(self.label)
        if is_name(self.model):
            named = Checkpoint(str(self.model))
            # A relative path that has been deleted looks like a name on the hub, so every name is resolved.
            place = f"{Path(named.name).resolve()}@{self.options.revision}"
        stem = re.sub(r"[^A-Za-z0-9_.@]+", "-", Path(place).name.removesuffix("@None")).strip("-.")[-40:]
        # Without a dtype, the device decides it.
        return f"{stem or 'model'}-{digest(place, self.options.dtype or choose_device(self.options).type, *facts)}"

    def state(self) -> str | None:
        """A digest of the sizes and times of the model's files. None for a live model, or one that is not found."""
        if not is_name(self.model):
            return None
        try:
            checkpoint = self.for_its_kind().checkpoint
            stamps = _stamps(checkpoint)
            base = checkpoint.adapter_base() if stamps else None
            if not stamps:
                return None
            has_base = base is not None and base.exists()
            # Only a quantized model depends on this option, and so only its rows are scored again.
            settings = [self.options.quantize_activations] * _is_quantized(
                base if base and has_base else checkpoint
            )
            return digest(stamps, base and has_base and _stamps(base), *settings)
        except (PplError, OSError, ValueError):
            return None

    @property
    def lasting_name(self) -> str | None:
        """A name that loads it from any working directory. None for a live model, or one that is gone."""
        if self.state() is None:
            return None
        named = Checkpoint(str(self.model))
        return str(Path(named.name).resolve()) if named.is_path else named.name

    @property
    def is_gone(self) -> bool:
        """Whether a model that has no `state` is missing, rather than broken."""
        return is_name(self.model) and not user_path(self.model).exists()


def digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:_DIGEST_CHARACTERS]


def _is_quantized(checkpoint: Checkpoint) -> bool:
    """Whether a safetensors checkpoint declares a quantization, in its config or in a file beside that."""
    if checkpoint.is_gguf or (config := checkpoint.config_file()) is None:
        return False
    return b'"quantization' in config.read_bytes() or any(config.parent.glob("*quant*config.json"))


def _stamps(checkpoint: Checkpoint) -> list[object]:
    if not checkpoint.is_path:
        # The hub's cache has a folder for each commit.
        file = checkpoint.weight_files()[0] if checkpoint.is_gguf else checkpoint.config_file()
        return [] if file is None else [str(file)]
    files = checkpoint.weight_files()
    if files and not checkpoint.is_gguf:
        files += sorted({file for pattern in _SETTINGS for file in files[0].parent.glob(pattern)})
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
