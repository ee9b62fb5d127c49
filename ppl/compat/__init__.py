"""Drop-ins for other evaluators. Each is imported on first use, since it may need an optional library."""

from importlib import import_module
from types import ModuleType

_DROP_INS = ("evaluate", "lm_eval", "torchmetrics", "trainer")


def __getattr__(name: str) -> ModuleType:
    if name in _DROP_INS:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
