"""Drop-ins for other evaluators. Each is imported on first use, since it may need an optional library."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from ppl.errors import PplError

_DROP_INS = ("evaluate", "lm_eval", "torchmetrics", "trainer")


def __getattr__(name: str) -> ModuleType:
    if name in _DROP_INS:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


class MissingLibraryError(PplError, ModuleNotFoundError):
    """An import error to Python code, and a plain message on the command line."""


@contextmanager
def importing(module: str, distribution: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module:
            raise
        raise MissingLibraryError(
            f"This drop-in needs {distribution}. Install it with: pip install {distribution}"
        ) from error
