"""Functions of torch and transformers that are replaced while a model loads or runs, on this thread alone."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, NoReturn

from torch.overrides import TorchFunctionMode
from transformers import masking_utils
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.integrations import hub_kernels

from ppl.errors import PplError, option

# The settings of a model that choose a kernel, and those of their values that are built in.
KERNEL_SETTINGS = {
    "attn_implementation": ("eager", "sdpa", "flex_attention"),
    "experts_implementation": ("eager", "batched_mm", "grouped_mm"),
}


class HubKernelError(PplError, FileNotFoundError):
    """A refused download. It is a missing file too, so that transformers falls back to PyTorch where it can."""


class TorchOverride(TorchFunctionMode):
    """A context in which calls of one torch function go to a replacement."""

    def __init__(self, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        super().__init__()
        self._original, self._replacement = original, replacement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._replacement if func is self._original else func)(*args, **(kwargs or {}))


@contextmanager
def without_hub_kernels(is_trusted: bool) -> Iterator[None]:
    """Refuse the kernels that quantizers, architectures and configs download, whatever `use_kernels` says."""

    def refuse(repository: Any, *_: Any, **__: Any) -> NoReturn:
        raise HubKernelError(
            f'This model needs the kernel "{getattr(repository, "_repo_id", repository)}", which is code from the '
            f"hub. If you trust that code, pass {option('trust_remote_code', True)}."
        )

    # transformers has imported that package, if it is installed.
    kernels = sys.modules.get("kernels")
    downloaders = [(hub_kernels, "get_kernel_hub"), (kernels, "get_kernel")]
    downloaders += [(getattr(kernels, name, None), "load") for name in ("LayerRepository", "FuncRepository")]
    with ExitStack() as stack:
        for owner, name in () if is_trusted else downloaders:
            stack.enter_context(replaced(owner, name, refuse))
        yield


def needs_download(setting: str, value: object) -> bool:
    """Whether this value of one of the `KERNEL_SETTINGS` may name a kernel on the hub."""
    return value not in (None, *KERNEL_SETTINGS[setting])


@contextmanager
def without_needless_waits() -> Iterator[None]:
    """Skip two steps of transformers that make the host wait until the device has finished the pass before."""
    with (
        # Given no mask, transformers fetches the positions to see whether they start again. Ours never do.
        replaced(masking_utils, "find_packed_sequence_indices", lambda *_, **__: None),
        # Each layer of a new KV cache copies its window's size to the device, where only DataParallel reads it.
        replaced(DynamicSlidingWindowLayer, "lazy_initialization", DynamicLayer.lazy_initialization),
    ):
        yield


@contextmanager
def replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace a function of a module or a class, for this block and this thread."""
    switch = _switch(owner, name)
    token = switch.set(replacement)
    try:
        yield
    finally:
        switch.reset(token)


@cache
def _switch(owner: Any, name: str) -> ContextVar[Callable[..., Any] | None]:
    switch = ContextVar[Callable[..., Any] | None](name, default=None)
    # Without the `kernels` package, transformers has no function that downloads.
    if original := getattr(owner, name, None):

        @wraps(original)
        def either(*arguments: Any, **keywords: Any) -> Any:
            return (switch.get() or original)(*arguments, **keywords)

        setattr(owner, name, either)
    return switch
