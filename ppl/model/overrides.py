"""Two functions of transformers that are replaced while we load or run a model. Other threads keep the originals."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, wraps
from types import ModuleType
from typing import Any, NoReturn

from transformers import masking_utils
from transformers.integrations import hub_kernels

from ppl.errors import PplError, option


class HubKernelError(PplError, FileNotFoundError):
    """Also a missing file, since transformers then falls back to PyTorch where it can."""


def without_hub_kernels(is_trusted: bool) -> AbstractContextManager[None]:
    """Quantizers, some architectures and a config's own settings download kernels, whatever `use_kernels` says."""

    def refuse(repository: str, *_: Any, **__: Any) -> NoReturn:
        raise HubKernelError(
            f'This model needs the kernel "{repository}", which is code from the hub. '
            f"If you trust that code, pass {option('trust_remote_code', True)}."
        )

    return nullcontext() if is_trusted else _replaced(hub_kernels, "get_kernel_hub", refuse)


def without_search_for_packed_sequences() -> AbstractContextManager[None]:
    """Given no mask, transformers reads the positions on the host, and so waits for the device in every pass."""
    return _replaced(masking_utils, "find_packed_sequence_indices", lambda *_, **__: None)


@contextmanager
def _replaced(module: ModuleType, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    switch = _switch(module, name)
    token = switch.set(replacement)
    try:
        yield
    finally:
        switch.reset(token)


@cache
def _switch(module: ModuleType, name: str) -> ContextVar[Callable[..., Any] | None]:
    switch = ContextVar[Callable[..., Any] | None](name, default=None)
    # Without the `kernels` package, transformers has no function that downloads.
    if original := getattr(module, name, None):

        @wraps(original)
        def either(*arguments: Any, **keywords: Any) -> Any:
            return (switch.get() or original)(*arguments, **keywords)

        setattr(module, name, either)
    return switch
