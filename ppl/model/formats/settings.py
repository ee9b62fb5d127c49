"""The quantization settings in a model's config, which may stand in an inner config."""

from collections.abc import Iterator
from typing import Any

# Early versions of compressed-tensors used the second name.
_NAMES = ("quantization_config", "compression_config")


def inner_configs(config: Any) -> Iterator[Any]:
    """The config, and all those inside it."""
    yield config
    for name in getattr(config, "sub_configs", ()):
        if (inner := getattr(config, name, None)) is not None:
            yield from inner_configs(inner)


def declared_settings(config: Any) -> dict[str, Any]:
    found = (getattr(part, name, None) for part in inner_configs(config) for name in _NAMES)
    return next((settings for settings in found if settings and isinstance(settings, dict)), {})


def make_plain(config: Any, has_own_head: bool) -> None:
    """Take the settings out, and MLX's with them. A head that was quantized apart is no longer tied."""
    for part in inner_configs(config):
        for name in (*_NAMES, "quantization"):
            vars(part).pop(name, None)
        if has_own_head:
            part.tie_word_embeddings = False
