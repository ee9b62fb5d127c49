"""Facts about a live model, and how to run it without changing it."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from torch import nn

from ppl.errors import PplError
from ppl.model.attention import efficient_attention

_CONTEXT_NAMES = (
    "max_position_embeddings",
    "max_seq_len",
    "max_target_positions",
    "n_positions",
    "max_sequence_length",
    "seq_length",
)


def unwrap(model: Any) -> nn.Module:
    """The model inside torch.compile and the data-parallel wrappers, whose forward would wait for peers."""
    if not isinstance(model, nn.Module):
        raise PplError(
            f"The model must be a hub name, a folder or a torch module, not {type(model).__name__}."
        )
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrap(compiled)


@contextmanager
def eval_mode(model: nn.Module, device: torch.device, without_adapter: bool) -> Iterator[None]:
    """Evaluation mode with no gradients, autocast or compilation. All is put back afterwards."""
    training = [module for module in model.modules() if module.training]
    with ExitStack() as stack:
        # Not inference mode: a buffer that the model cached under it could not be used in training.
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(efficient_attention(device, placement(model)[1]))
        if "torch._dynamo" in sys.modules:
            # Hooks do not fire in code that was traced before they were added.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if without_adapter:
            # PEFT makes an adapter trainable when it switches it back on.
            for parameter in model.parameters():
                stack.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
            stack.enter_context(model.disable_adapter())  # type: ignore[operator]
        for module in training:
            stack.callback(setattr, module, "training", True)
            module.training = False
        for module in model.modules():
            if "dynamic" in str(vars(module).get("rope_type")):
                stack.enter_context(_with_fresh_frequencies(module))
        yield


@contextmanager
def kept_loaded(layer: nn.Module) -> Iterator[None]:
    """Bring the layer's offloaded weights in once, where accelerate would at each call."""
    with ExitStack() as stack:
        for module in filter(has_offloaded_params, layer.modules()):
            hook: Any = module._hf_hook
            stack.enter_context(align_module_device(module))
            stack.callback(setattr, hook, "offload", True)
            hook.offload = False
        yield


def text_config(model: nn.Module) -> Any:
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def head(model: nn.Module) -> nn.Module | None:
    """The layer that the model names as its head, or else its last linear one. A guess, until it is probed."""
    if (named := _named_layer(model, "get_output_embeddings")) is not None:
        return named
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return linears[-1] if linears else None


def embedding(model: nn.Module) -> nn.Module | None:
    return _named_layer(model, "get_input_embeddings")


def _named_layer(model: nn.Module, getter: str) -> nn.Module | None:
    try:
        module = getattr(model, getter)()
    except (AttributeError, NotImplementedError):
        return None
    return module if isinstance(module, nn.Module) else None


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Where the model takes its input, and the dtype in which it computes."""
    table = embedding(model)
    parameters = chain(() if table is None else table.parameters(), model.parameters())
    first = next((parameter for parameter in parameters if parameter.is_floating_point()), torch.zeros(0))
    if not first.is_meta:
        return first.device, first.dtype
    hooks = (getattr(module, "_hf_hook", None) for module in model.modules())
    devices = (getattr(hook, "execution_device", None) for hook in hooks)
    device = next((device for device in devices if device is not None), None)
    if device is None:
        raise PplError("The model's weights are on the meta device, so it has none. Load them first.")
    return torch.device(device), first.dtype


def mean_matrix_size(model: nn.Module) -> float:
    """The mean number of weights in its matrices. Some quantizers keep theirs as buffers."""
    sizes = [tensor.numel() for tensor in chain(model.parameters(), model.buffers()) if tensor.ndim >= 2]
    return max(sum(sizes), 1) / max(len(sizes), 1)


def input_vocabulary(model: nn.Module) -> int | None:
    """How many token ids the model can read, if it says."""
    return getattr(embedding(model), "num_embeddings", None) or getattr(
        text_config(model), "vocab_size", None
    )


def hidden_size(model: nn.Module) -> int:
    return getattr(text_config(model), "hidden_size", None) or getattr(embedding(model), "embedding_dim", 1)


def context_length(model: nn.Module, without_adapter: bool) -> int | None:
    """How many tokens of text the model can read, or None if it has no limit."""
    config = text_config(model)
    limits = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    context = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
    if context is None:
        return None
    for name, module in model.named_modules():
        # RoBERTa and its kin number positions from just past the padding index.
        if "position" in name and getattr(module, "num_embeddings", None) == context:
            padding = getattr(module, "padding_idx", None)
            context -= 0 if padding is None else padding + 1
            break
    return context if without_adapter else context - _virtual_tokens(model)


def scaled_context(model: nn.Module, context: int | None) -> int | None:
    """`context`, widened by RoPE's scaling. A config may state its context with that scaling or without."""
    rope = rope_parameters(model)
    if context is None or rope.get("rope_type") not in ("yarn", "linear", "dynamic"):
        return context
    stated = text_config(model).max_position_embeddings
    original = rope.get("original_max_position_embeddings", stated) if rope["rope_type"] == "yarn" else stated
    return context + max(int(original * (rope.get("factor") or 1)) - stated, 0)


def rope_switches(model: nn.Module) -> list[int]:
    """Input lengths past which RoPE may change for a whole batch, so that padding must not cross them."""
    name = "original_max_position_embeddings"
    lengths = {getattr(text_config(model), name, None), *(kind.get(name) for kind in _rope_kinds(model))}
    return sorted({length - shift for length in lengths if length for shift in (0, _virtual_tokens(model))})


def longest_batched(model: nn.Module) -> int:
    """The longest input that may be batched. Past its context, dynamic RoPE changes with every token of padding."""
    if any(kind.get("rope_type") == "dynamic" for kind in _rope_kinds(model)):
        return text_config(model).max_position_embeddings - _virtual_tokens(model)
    return sys.maxsize


@contextmanager
def _with_fresh_frequencies(rope: nn.Module) -> Iterator[None]:
    """Reset dynamic RoPE. It keeps the frequencies of its longest input, so one window would change the next."""
    attributes, buffers = dict(vars(rope)), dict(rope._buffers)
    forgotten = {name: 0 for name in attributes if name.endswith("max_seq_len_cached")}
    try:
        with rope.register_forward_pre_hook(lambda *_: vars(rope).update(forgotten)):
            yield
    finally:
        for present, earlier in ((vars(rope), attributes), (rope._buffers, buffers)):
            present.clear()
            present.update(earlier)


def rope_parameters(model: nn.Module) -> Mapping[str, Any]:
    return getattr(text_config(model), "rope_parameters", None) or {}


def _rope_kinds(model: nn.Module) -> list[Mapping[str, Any]]:
    """Every set of RoPE parameters. A model such as Gemma 3 has one for each type of layer."""
    rope = rope_parameters(model)
    return [rope, *(value for value in rope.values() if isinstance(value, Mapping))]


def _virtual_tokens(model: nn.Module) -> int:
    """How many positions prompt or prefix tuning takes up."""
    return getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", None) or 0


def special_id(model: nn.Module, name: str) -> int | None:
    value = getattr(text_config(model), name, None)
    return next(iter(value), None) if isinstance(value, list | tuple) else value


def rounds_activations(model: nn.Module) -> bool:
    """Whether its checkpoint has us quantize activations.

    A last bit that differs can then move a value by a whole step, and later layers spread that. So such a model must
    get the same kernels and shapes for an input, whatever else is scored.
    """
    return any(vars(module).get("rounds_activations") is True for module in model.modules())
