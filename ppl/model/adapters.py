"""A PEFT adapter's folder or repository, and the model that it was trained on."""

import json
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers.utils import find_adapter_config_file

from ppl.errors import PplError
from ppl.model.live import not_causal

_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True)
class Adapter:
    name: str
    revision: str | None
    base: str
    base_revision: str | None

    @classmethod
    def find(cls, name: str, revision: str | None) -> "Adapter | None":
        """None if `name` is no adapter."""
        path = find_adapter_config_file(name, revision=revision)
        if path is None:
            return None
        config = json.loads(Path(path).read_text())
        if config.get("task_type") not in (None, "CAUSAL_LM"):
            raise not_causal(f'"{name}" is an adapter for {config["task_type"]}')
        if not config.get("base_model_name_or_path"):
            raise PplError(f'The adapter "{name}" names no base model. Set it in its adapter_config.json.')
        if any(any(Path(name).glob(pattern)) for pattern in _WEIGHT_FILES):
            raise PplError(
                f'"{name}" holds both an adapter and a whole model, which may have that adapter merged in '
                "already. Move the one that you mean to a folder of its own."
            )
        if not find_spec("peft"):
            raise PplError(f'"{name}" is a PEFT adapter. Install peft to load it: pip install peft')
        return cls(name, revision, config["base_model_name_or_path"], config.get("revision"))

    def applied_to(self, model: Any) -> nn.Module:
        from peft import PeftModel, load_peft_weights

        _fit_vocabulary(model, load_peft_weights(self.name, device="cpu", revision=self.revision))
        with warnings.catch_warnings():
            # peft goes on with a fresh adapter, which would score as the base model does.
            warnings.filterwarnings("error", message=".*missing adapter keys")
            try:
                return PeftModel.from_pretrained(model, self.name, revision=self.revision).eval()
            except UserWarning as warning:
                if "missing adapter keys" not in str(warning):
                    raise
        raise PplError(
            f'The adapter "{self.name}" lacks weights that its config calls for on "{self.base}". '
            "Check that this is the model that it was trained on."
        )


def _fit_vocabulary(model: Any, weights: dict[str, Tensor]) -> None:
    """An adapter that was trained with added tokens holds the whole of the grown embedding and head."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = {module: name for name, module in model.named_modules()}

    def saved_rows(module: nn.Module) -> int | None:
        ends = tuple(f".{names.get(module)}.{leaf}" for leaf in ("weight", "base_layer.weight"))
        return next((len(weight) for key, weight in weights.items() if key.endswith(ends)), None)

    rows = saved_rows(embedding)
    if rows not in (None, len(embedding.weight)) and (
        head.weight is embedding.weight or saved_rows(head) == rows
    ):
        model.resize_token_embeddings(rows, mean_resizing=False)
