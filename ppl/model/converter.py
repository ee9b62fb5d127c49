"""Feed saved weights to transformers' converter, which renames them and fuses experts.

The converter is private to transformers, and this is the only file that calls it.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import core_model_loading, modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping

from ppl.checkpoints.tensors import allocate
from ppl.errors import PplError, option
from ppl.model.overrides import replaced
from ppl.model.weights import SavedWeight

# Towers for images and sound, and draft heads, take no part in scoring a text.
SIDE_PART = re.compile(r"vision|visual|image|audio|speech|multi_modal|projector|\b(mtp|draft|medusa|eagle)")


@dataclass(frozen=True)
class _Slice:
    """A weight as the converter takes it. It is read and decoded when it is indexed."""

    weight: SavedWeight
    device: torch.device
    dtype: torch.dtype | None

    def __getitem__(self, _: object) -> Tensor:
        if self.device.type == "meta":
            return torch.empty(self.weight.shape, device="meta")
        values = self.weight.read(self.device)
        # The converter would widen it too, but into memory that is slower to fill.
        if self.dtype is torch.float32 and values.dtype in (torch.float16, torch.bfloat16):
            return allocate(tuple(values.shape), self.dtype, self.device).copy_(values)
        return values


@dataclass(frozen=True)
class Converter:
    """The loading of one model, at the moment when it has its layers and none of its weights."""

    model: Any
    # What transformers has opened, by the names on disk.
    state_dict: Mapping[str, Any]
    load_config: Any
    disk_offload_index: Any
    # Makes room on a GPU for the whole model at once, which speeds up loading.
    warm_up: Callable[[], None]

    @property
    def has_quantizer(self) -> bool:
        return self.load_config.hf_quantizer is not None

    def targets(self, weights: Mapping[str, SavedWeight]) -> dict[str, str]:
        """For each saved name that the model takes, the name of a tensor that it goes into."""
        rules, wanted = self.load_config.weight_mapping or [], self.model.state_dict()
        renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
        fusions = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
        found = {}
        for key in sorted(weights, key=core_model_loading.dot_natural_key):
            name, _ = core_model_loading.rename_source_key(
                key, renamings, fusions, self.model.base_model_prefix, wanted
            )
            if name in wanted or key in wanted:
                found[key] = name if name in wanted else key
        return found

    def load_as_opened(self) -> Any:
        """Load the model as transformers would have."""
        self.warm_up()
        return self._convert(self.model, self.state_dict, self.load_config)

    def load_whole(self, weights: Mapping[str, SavedWeight], device: torch.device) -> Any:
        """Load the model from these weights, in place of those that transformers has opened."""
        # accelerate would read offloaded weights from the checkpoint as they are, still packed.
        if "disk" in (self.load_config.device_map or {}).values():
            raise PplError(
                f"{option('device_map')} would leave some quantized weights on disk, where they cannot be decoded. "
                "Leave it out, and a model that does not fit is streamed."
            )
        self.warm_up()
        return self.load(weights, device)

    def load(
        self, weights: Mapping[str, SavedWeight], device: torch.device, into: nn.Module | None = None
    ) -> Any:
        """Decode these weights on `device`, and put them into the model or its twin. "meta" only checks them."""
        config = self.load_config
        if into is not None or device.type == "meta":
            config = replace(config, device_map={"": device})
        slices = {key: _Slice(weight, device, config.dtype) for key, weight in weights.items()}
        with (
            # torch decodes on every core already, and a pool would hold all of a model's experts twice.
            replaced(core_model_loading, "ThreadPoolExecutor", lambda **_: None),
            replaced(core_model_loading, "tqdm", lambda items, **_: items),
        ):
            return self._convert(self.model if into is None else into, slices, config)

    def _convert(self, model: Any, state_dict: Mapping[str, Any], config: Any) -> Any:
        return core_model_loading.convert_and_load_state_dict_in_model(
            model=model,
            state_dict=dict(state_dict),
            load_config=config,
            disk_offload_index=self.disk_offload_index,
        )


@contextmanager
def loading_through(load: Callable[[Converter], Any]) -> Iterator[None]:
    """In this block, `from_pretrained` leaves the weights to `load`, which returns what the converter does."""
    warm_ups: list[tuple[Any, ...]] = []

    def warm_up() -> None:
        for arguments in warm_ups:
            modeling_utils.caching_allocator_warmup.__wrapped__(*arguments)  # type: ignore[attr-defined]

    def convert(
        model: Any, state_dict: Any, load_config: Any, disk_offload_index: Any = None, **_: Any
    ) -> Any:
        return load(Converter(model, state_dict, load_config, disk_offload_index, warm_up))

    with (
        replaced(modeling_utils, "convert_and_load_state_dict_in_model", convert),
        replaced(modeling_utils, "caching_allocator_warmup", lambda *arguments: warm_ups.append(arguments)),
    ):
        yield


def bits_per_weight(
    weights: Mapping[str, SavedWeight], targets: Mapping[str, str], model: nn.Module
) -> float | None:
    """The mean size on disk of the language model's weights, with their scales. Saved masks and towers do not count."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    used = [
        weights[key] for key, name in targets.items() if name in parameters and not SIDE_PART.search(name)
    ]
    count = sum(math.prod(weight.shape) for weight in used)
    return 8 * sum(weight.nbytes for weight in used) / count if count else None


def targets_in(model: Any, weights: Mapping[str, SavedWeight]) -> dict[str, str]:
    """`Converter.targets` for a model that has been loaded."""
    rules: Any = get_model_conversion_mapping(model)
    config = modeling_utils.LoadStateDictConfig(weight_mapping=rules)
    return Converter(model, {}, config, None, lambda: None).targets(weights)
