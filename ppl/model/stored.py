"""A model of which only the head is left, as a matrix. Its hidden states come from disk."""

from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fused_logprobs import Head
from ppl.errors import PplError, option
from ppl.model.causal import CausalModel, backend_for
from ppl.model.checks import Sample
from ppl.model.heads import FusedHead, ReplayHead, Transform

_PROBED_ROWS = 256
# Relative to a row's largest logit. It is what float32 can lose by adding in another order.
_TOLERANCE = 2e-5


def head_matrix(model: CausalModel) -> Head:
    """The model's head as a weight and a bias. A quantized or adapted one is multiplied out, in float32."""
    path = model.path
    if isinstance(path, FusedHead):
        return path.head
    if isinstance(path, ReplayHead) and isinstance(path.after, Transform) and not model.rounded_logits:
        rows = Sample(path.forward, model.context).rows
        with path.held():
            head = _multiplied_out(path, path.after, rows)
            # Larger rows too, which expose a clamp that real ones seldom reach.
            if all(_gives(head, path, rows * scale) for scale in (1, 16)):
                return head
    remedy = f"Try {option('dtype', 'float32')}, or compare" if model.rounded_logits else "Compare"
    raise PplError(
        f"{model.name} cannot be saved as a reference, since its logits are not the product of its hidden states "
        f"and one matrix. {remedy} it with one model at a time, with both in memory."
    )


def _multiplied_out(path: ReplayHead, after: Transform, like: Tensor) -> Head:
    """What the head makes of 0 is its bias, and each unit vector then gives a column of its weight."""

    def outputs(rows: Tensor) -> Tensor:
        return path.head_outputs(rows)[0, :, : after.width].float().cpu()

    units = torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)
    (bias,) = outputs(torch.zeros_like(like[:1]))
    weight = torch.empty(after.width, len(units), dtype=torch.float32, device="cpu")
    for columns, some in zip(weight.split(_PROBED_ROWS, 1), units.split(_PROBED_ROWS), strict=True):
        columns.copy_((outputs(some) - bias).T)
    return Head(weight, bias if bias.any() else None, after.scale, after.softcap)


def _gives(head: Head, path: ReplayHead, rows: Tensor) -> bool:
    expected = path.logits(rows).cpu()
    errors = _fused_head(head, "torch").logits(rows.float().cpu()) - expected
    # A softcap hides how large the product was, but not its rounding.
    uncapped = _fused_head(replace(head, softcap=None), "torch").logits(rows.float().cpu())
    return bool((errors.abs() <= _TOLERANCE * uncapped.abs().amax(-1, keepdim=True)).all())


def _fused_head(head: Head, backend: str) -> FusedHead:
    return FusedHead(
        lambda: (head.weight, head.bias), Transform(head.vocab_size, head.scale, head.softcap), backend
    )


@dataclass
class ModelFacts:
    """What a run asks of a model besides its logits. A reference saves these fields under their names."""

    name: str
    dtype: str
    context: int | None
    input_vocabulary: int
    model_bytes: int | None
    bits_per_weight: float | None

    @classmethod
    def of(cls, model: "Model") -> "ModelFacts":
        return cls(**{field.name: getattr(model, field.name) for field in fields(cls)})


class StoredModel(ModelFacts):
    """Stands in a run for the model that a reference was saved from."""

    # A head that rounds its logits is never saved.
    rounded_logits = None

    def __init__(
        self,
        folder: Path,
        facts: ModelFacts,
        identity: dict[str, Any],
        head: Head,
        device: torch.device,
        backend: str,
    ) -> None:
        super().__init__(**asdict(facts))
        self.folder, self.identity, self.device = folder, identity, device
        self.backend = backend_for(backend, device, head.weight.dtype)
        bias = None if head.bias is None else head.bias.to(device)
        self.path = _fused_head(replace(head, weight=head.weight.to(device), bias=bias), backend)


# Any model of a run.
Model = CausalModel | StoredModel
