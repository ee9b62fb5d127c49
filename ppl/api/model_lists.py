"""The models of a leaderboard, from a list of names, patterns and live models."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ppl.api.specs import ModelSpec
from ppl.checkpoints.gguf_file import parts_of
from ppl.checkpoints.locating import Checkpoint, is_name
from ppl.core.options import Options
from ppl.core.paths import user_path
from ppl.errors import PplError


def list_models(models: Any) -> list[Any]:
    return [models] if is_name(models) or not isinstance(models, Iterable) else list(models)


def model_specs(
    models: Any, options: Options, out: str | os.PathLike[str] | None, least: int = 2
) -> list[ModelSpec]:
    """The base and then the others, with patterns expanded. `options.revision` is the base's."""
    shared = replace(options, revision=None)
    if isinstance(models, Mapping):
        specs = [replace(_spec(model, shared), label=str(label)) for label, model in models.items()]
    else:
        # The shell may have expanded a pattern already.
        found = enumerate(_expanded(list_models(models), out))
        specs = [_spec(model, shared) for at, model in found if not (at and _is_companion(model))]
    if len(specs) < least:
        raise PplError("A leaderboard needs a base, and then at least one model to rank against it.")
    if specs[0].options.revision is None:
        specs[0] = replace(specs[0], options=options)
    return list(_with_distinct_labels(specs))


def _expanded(models: list[Any], out: str | os.PathLike[str] | None) -> Iterator[Any]:
    """The names that a pattern matches, less those named besides, so `base.gguf *.gguf` has its base once."""
    taken = {user_path(each).resolve() for each in (*models, out) if each is not None and is_name(each)}
    for model in models:
        if not (is_name(model) and glob.has_magic(name := str(model)) and not _exists(name)):
            yield model
            continue
        matches = {parts_of(match)[0] for match in glob.glob(os.path.expanduser(name))}  # noqa: PTH111, PTH207
        if not matches:
            raise PplError(
                f'No file or folder matches "{name}". Check the pattern, and where you run it from.'
            )
        for match in sorted(matches, key=_natural):
            if (path := Path(match).resolve()) not in taken and (path.is_dir() or _is_gguf_file(match)):
                taken.add(path)
                yield match


def _is_gguf_file(model: Any) -> bool:
    return is_name(model) and str(model).lower().endswith(".gguf") and _exists(str(model))


def _is_companion(model: Any) -> bool:
    """Whether this is an importance matrix or a vision projector. Models have "imatrix" in their names too."""
    if not _is_gguf_file(model):
        return False
    try:
        keys = Checkpoint(str(model)).read_gguf().keys
    except (PplError, OSError, ValueError):
        return re.search(r"mmproj|imatrix\.gguf", Path(model).name) is not None
    return keys.get("general.type") in ("imatrix", "mmproj") or keys.get("general.architecture") == "clip"


def _natural(name: str) -> list[Any]:
    """A sort key that puts checkpoint-500 before checkpoint-1000."""
    return [(int(part), part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", name))]


def _spec(model: Any, options: Options) -> ModelSpec:
    if not is_name(model):
        return ModelSpec(
            model, None, options, label=getattr(model, "name_or_path", "") or type(model).__name__
        )
    label = str(model)
    name, _, revision = label.partition("@")
    # Only a repository has revisions. A folder would ignore one, and its row would claim it.
    is_on_hub = name and revision and not _exists(label) and not Checkpoint(name).is_path
    return ModelSpec(
        name if is_on_hub else label,
        None,
        replace(options, revision=revision if is_on_hub else None),
        label=label,
    )


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111


def _with_distinct_labels(specs: list[ModelSpec]) -> Iterator[ModelSpec]:
    """Give each model a label of its own, since live models often share a name."""
    seen = Counter[str | None]()
    for spec in specs:
        seen[spec.label] += 1
        is_repeat = seen[spec.label] > 1 and not is_name(spec.model)
        yield replace(spec, label=f"{spec.label} ({seen[spec.label]})") if is_repeat else spec
