"""Put a saved PEFT adapter on the model that it was trained on."""

import re
import warnings
from dataclasses import dataclass
from typing import Any

from torch import nn

from ppl.checkpoints.locating import Checkpoint
from ppl.errors import PplError, option
from ppl.model.converter import SIDE_PART

# Other ways to initialize a LoRA, such as PiSSA, rewrite the base's weights.
_HARMLESS_INITS = (True, False, "gaussian", "eva", "orthogonal")
# These settings repeat the base's layers, or cut its weights down.
_RESHAPING = ("layer_replication", "kasa_config")


@dataclass(frozen=True)
class SavedAdapter:
    """An adapter's config, and the names and rows of its weights, which tell what its base must be like."""

    checkpoint: Checkpoint
    config: Any
    rows: dict[str, int]

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "SavedAdapter":
        from peft import PeftConfig, load_peft_weights

        source, keywords = checkpoint.locate()
        config = PeftConfig.from_pretrained(source, **keywords)
        _refuse_activated_lora(config)
        weights = load_peft_weights(source, device="cpu", **keywords)
        return cls(checkpoint, config, {name: len(weight) for name, weight in weights.items() if weight.ndim})

    @property
    def is_multimodal(self) -> bool:
        """Whether it was trained on the class that takes images too, whose layers have other names."""
        return any(".language_model." in name for name in self.rows)

    @property
    def changes_its_base(self) -> bool:
        """Whether it grows or overwrites the base's own weights, which switching it off would not undo."""
        whole_layer = re.compile(r"(base_layer|embed_\w+|word_embeddings|wte|lm_head)\.weight$")
        has_tokens = bool(getattr(self.config, "trainable_token_indices", None))
        return has_tokens or any(map(whole_layer.search, self.rows)) or not _leaves_its_base(self.config)

    @property
    def rewrites_its_base(self) -> bool:
        """Whether it needs the matrices of its base's layers in memory, to overwrite or reshape them."""
        return not _keeps_matrices(self.config) or any(
            re.search(r"\.\d+\..*base_layer\.weight$", it) for it in self.rows
        )

    def on(self, model: Any, max_memory: dict[int | str, int] | None = None) -> nn.Module:
        from peft import PeftModel

        name, (source, keywords) = self.checkpoint.name, self.checkpoint.locate()
        self._fit_vocabulary(model)
        is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        unmatched: list[str] = []
        # peft keeps to itself which weights found no layer, but PyTorch tells a hook.
        hook = model.register_load_state_dict_post_hook(
            lambda _, keys: unmatched.extend(keys.unexpected_keys)
        )
        with hook, warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*unexpected adapter keys")
            # Otherwise peft goes on with a fresh adapter, which scores as the base model does.
            warnings.filterwarnings("error", message=".*missing adapter keys")
            try:
                adapted = PeftModel.from_pretrained(
                    model, source, **self._placing(model, max_memory), **keywords
                )
            except UserWarning as warning:
                if "missing adapter keys" not in str(warning):
                    raise
                raise PplError(
                    f'The adapter "{name}" lacks weights that its config calls for on "{model.name_or_path}". '
                    f"If it was trained on another model, name that with {option('base_model')}."
                ) from None
        # Prompt tuning's weights have no layer. A tied head takes its trained tokens from the embedding.
        unused = [
            key
            for key in unmatched
            if "." in key and not (is_tied and "lm_head.token_adapter." in key) and not SIDE_PART.search(key)
        ]
        if unused:
            raise PplError(
                f'The adapter "{name}" holds {len(unused)} weights that match no layer of "{model.name_or_path}", '
                f"such as {unused[0]}. If it was trained on another model, name that with {option('base_model')}."
            )
        return adapted.eval()

    def _placing(self, model: Any, max_memory: dict[int | str, int] | None) -> dict[str, Any]:
        """The keywords that keep peft from loading through the first GPU, or spreading an offloaded model afresh."""
        keywords = {"torch_device": "cpu", "max_memory": max_memory}
        spread = getattr(model, "hf_device_map", None)
        # Prompt tuning adds a layer, which the base's map does not place.
        if spread and not self.config.is_prompt_learning:
            return keywords | {
                "device_map": {f"base_model.model.{name}".rstrip("."): to for name, to in spread.items()}
            }
        return keywords

    def _fit_vocabulary(self, model: Any) -> None:
        """Grow the base by the tokens that were added for training, if the adapter holds all their rows."""
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        names = {module: name for name, module in model.named_modules()}
        layers = [embedding] if head.weight is embedding.weight else [embedding, head]
        rows = len(embedding.weight)
        sizes = {self._size(names[layer], rows, layer is embedding) for layer in layers}
        if len(sizes) > 1 or None in sizes:
            raise PplError(
                f'The adapter "{self.checkpoint.name}" was trained with added tokens, and lacks some of their '
                "rows of the embedding or the head, so the shapes differ from its base's. "
                "Save it again with save_embedding_layers=True."
            )
        if sizes != {rows}:
            model.resize_token_embeddings(*sizes, mean_resizing=False)

    def _size(self, layer: str, base_rows: int, is_embedding: bool) -> int | None:
        """How many rows the layer had in training. None if some of them are in neither adapter nor base."""
        leaves = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
        ends = tuple(f".{layer}.{leaf}" for leaf in leaves)
        if saved := [rows for name, rows in self.rows.items() if name.endswith(ends)]:
            return saved[0]
        trained = getattr(self.config, "trainable_token_indices", None) or []
        if isinstance(trained, dict):
            trained = [id for name, ids in trained.items() if layer.endswith(name) for id in ids]
        elif not is_embedding:
            trained = []
        added = {id for id in trained if id >= base_rows}
        return base_rows + len(added) if added == set(range(base_rows, base_rows + len(added))) else None


def can_switch_off(model: Any) -> bool:
    """Whether this PEFT model is its base again without its adapters. An idle one may have changed that too."""
    is_merged = any(getattr(module, "merged", False) is True for module in model.modules())
    return not is_merged and all(map(_leaves_its_base, model.peft_config.values()))


def _leaves_its_base(config: Any) -> bool:
    return getattr(config, "bias", "none") == "none" and _keeps_matrices(config)


def _keeps_matrices(config: Any) -> bool:
    is_harmless = getattr(config, "init_lora_weights", True) in _HARMLESS_INITS
    return is_harmless and all(getattr(config, name, None) is None for name in _RESHAPING)


def check_live_adapters(model: nn.Module) -> None:
    for module in model.modules():
        for config in (vars(module).get("peft_config") or {}).values():
            _refuse_activated_lora(config)


def _refuse_activated_lora(config: Any) -> None:
    if getattr(config, "alora_invocation_tokens", None):
        raise PplError(
            "This is an activated LoRA (aLoRA), which switches on at the last invocation in its input. "
            "Later tokens would change the scores of earlier ones, so it has no perplexity."
        )
