"""Put a saved PEFT adapter on the model that it was trained on."""

import warnings
from typing import Any

from torch import Tensor, nn

from ppl.checkpoints.locating import Checkpoint
from ppl.errors import PplError


def apply_adapter(adapter: Checkpoint, model: Any) -> nn.Module:
    from peft import PeftModel, load_peft_weights

    _fit_vocabulary(model, load_peft_weights(adapter.name, device="cpu", revision=adapter.revision))
    with warnings.catch_warnings():
        # Otherwise peft goes on with a fresh adapter, which scores as the base model does.
        warnings.filterwarnings("error", message=".*missing adapter keys")
        try:
            return PeftModel.from_pretrained(model, adapter.name, revision=adapter.revision).eval()
        except UserWarning as warning:
            if "missing adapter keys" not in str(warning):
                raise
    raise PplError(
        f'The adapter "{adapter.name}" lacks weights that its config calls for on "{model.name_or_path}". '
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
