"""Live models whose weights are split among processes. FSDP2 is scored, and the other kinds are refused."""

from typing import Any

from torch import Tensor, nn

from ppl.errors import PplError, option
from ppl.model.forward import Forward

_SAVE_IT = "Score a saved checkpoint instead."


def is_sharded(model: nn.Module) -> bool:
    """Whether `fully_shard` has been applied to it. Raises for any other way of splitting a model."""
    managed = {id(parameter) for module in _sharded_modules(model) for parameter in module.parameters()}
    for parameter in model.parameters():
        if kind := _unsupported_kind(parameter, id(parameter) in managed):
            raise PplError(
                f"This model is split by {kind}. Of sharded models, only those under FSDP2 (fully_shard) "
                f"can be scored live. {_SAVE_IT}"
            )
    return bool(managed)


def check_shared_run(model: nn.Module, distributed: bool) -> None:
    """Refuse a sharded model unless every process joins its forward passes. The others would wait for ever."""
    if is_sharded(model) and not distributed:
        raise PplError(
            "This model is sharded by FSDP2, so all processes must score it together. "
            f"Call `score`, `documents` or `completions` on each, with {option('distributed', True)}. {_SAVE_IT}"
        )


class ShardedForward(Forward):
    """The forward pass under FSDP2. The head's weight is whole only while the head runs, so it is copied then."""

    def __init__(self, model: nn.Module, without_adapter: bool, as_loaded: bool = False) -> None:
        super().__init__(model, without_adapter, as_loaded)
        self._sharded = _sharded_modules(model)
        self._copies: list[Tensor | None] = []

    @property
    def has_plain_head(self) -> bool:
        head = self.head
        if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
            return False
        # A head that is sharded by itself has FSDP's own two hooks.
        return len(head._forward_hooks) == len(head._forward_pre_hooks) == (head in self._sharded)

    def head_inputs(self, inputs: Tensor) -> Tensor:
        def copy(head: Any, *_: Any) -> None:
            self._copies = [None if it is None else it.detach().clone() for it in (head.weight, head.bias)]

        assert self.head is not None
        self.release()
        with self.head.register_forward_hook(copy, prepend=True):
            return super().head_inputs(inputs)

    def head_parameters(self) -> list[Any]:
        return self._copies

    def release(self) -> None:
        self._copies = []

    def _call(self, inputs: Tensor) -> Tensor:
        try:
            return super()._call(inputs)
        finally:
            # FSDP keeps some weights whole for a backward pass. None follows, and they would go stale.
            for module in self._sharded:
                module.reshard()


def _sharded_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "unshard") and hasattr(module, "reshard")]


def _unsupported_kind(parameter: Any, is_under_fsdp2: bool) -> str | None:
    if hasattr(parameter, "ds_id"):
        return "DeepSpeed ZeRO-3"
    if hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_is_flat_param"):
        return "FSDP1"
    if not hasattr(parameter, "placements"):
        return None
    # FSDP2 shards along the last dimension of its mesh, and at most replicates along another.
    *outer, last = parameter.placements
    is_fsdp2 = is_under_fsdp2 and last.is_shard() and all(each.is_replicate() for each in outer)
    return None if is_fsdp2 else "tensor parallelism"
