"""The models of a leaderboard as the user names them, and how each is known again without being loaded."""

import glob
import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ppl.api.loading import checkpoint_of
from ppl.checkpoints.gguf_file import parts_of
from ppl.checkpoints.locating import Checkpoint, is_name
from ppl.core.options import Options
from ppl.core.paths import user_path
from ppl.errors import PplError
from ppl.model.placement import choose_device

_DIGEST_CHARACTERS = 10
# Besides the weights, these decide what a folder's model computes.
_SETTINGS = ("*config.json", "tokenizer*", "chat_template*", "vocab*", "merges.txt", "*.py")


@dataclass(frozen=True)
class Entrant:
    """A name or a live model, with what its row calls it."""

    label: str
    model: Any
    revision: str | None = None

    def options(self, shared: Options) -> Options:
        """`base_model` is for the adapters alone."""
        own = replace(shared, revision=self.revision)
        is_adapter = is_name(self.model) and checkpoint_of(self.model, own).is_adapter()
        return own if is_adapter else replace(own, base_model=None)

    def key(self, options: Options, *facts: object) -> str:
        """A folder's name for this model, loaded in this way. Its files' state is no part of it."""
        place = self.label
        if is_name(self.model):
            named = Checkpoint(str(self.model))
            # A relative path that has been deleted looks like a name on the hub, so every name is resolved.
            place = f"{Path(named.name).resolve()}@{self.revision}"
        stem = re.sub(r"[^A-Za-z0-9_.@]+", "-", Path(place).name.removesuffix("@None")).strip("-.")[-40:]
        # Without a dtype, the device decides it.
        return f"{stem or 'model'}-{digest(place, options.dtype or choose_device(options).type, *facts)}"

    def state(self, shared: Options) -> str | None:
        """Changes when the model's files do. None for a live model, and for one that is not to be found."""
        if not is_name(self.model):
            return None
        try:
            checkpoint = checkpoint_of(self.model, self.options(shared))
            stamps = _stamps(checkpoint)
            base = checkpoint.adapter_base() if stamps else None
            return digest(stamps, base and base.exists() and _stamps(base)) if stamps else None
        except (PplError, OSError, ValueError):
            return None

    @property
    def is_gone(self) -> bool:
        """Given that it has no state: whether that is because it is not here, rather than because it is broken."""
        return is_name(self.model) and not _exists(self.model)


def digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:_DIGEST_CHARACTERS]


def _stamps(checkpoint: Checkpoint) -> list[object]:
    if not checkpoint.is_path:
        # The hub's cache has a folder for each commit.
        file = checkpoint.weight_files()[0] if checkpoint.is_gguf else checkpoint.config_file()
        return [] if file is None else [str(file)]
    files = checkpoint.weight_files()
    if files and not checkpoint.is_gguf:
        files += sorted({file for pattern in _SETTINGS for file in files[0].parent.glob(pattern)})
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def entrants_of(models: Any, revision: str | None, out: str | os.PathLike[str] | None) -> list[Entrant]:
    """The base and then the others, with patterns expanded. `revision` is the base's."""
    if isinstance(models, Mapping):
        entrants = [replace(_entrant(model), label=str(label)) for label, model in models.items()]
    elif is_name(models) or not isinstance(models, Iterable):
        entrants = list(_expanded([models], out))
    else:
        entrants = list(_expanded(list(models), out))
    if len(entrants) < 2:
        raise PplError("A leaderboard needs a base, and then at least one model to rank against it.")
    entrants[0] = replace(entrants[0], revision=entrants[0].revision or revision)
    return list(_told_apart(entrants))


def _expanded(models: list[Any], out: str | os.PathLike[str] | None) -> Iterator[Entrant]:
    """A pattern leaves out the models that are named besides, so that `base.gguf *.gguf` has its base once."""
    taken = {user_path(each).resolve() for each in (*models, out) if each is not None and is_name(each)}
    for model in models:
        if not (is_name(model) and glob.has_magic(name := str(model)) and not _exists(name)):
            yield _entrant(model)
            continue
        matches = {parts_of(match)[0] for match in glob.glob(os.path.expanduser(name))}  # noqa: PTH111, PTH207
        if not matches:
            raise PplError(
                f'No file or folder matches "{name}". Check the pattern, and where you run it from.'
            )
        for match in sorted(matches, key=_natural):
            if (path := Path(match).resolve()) not in taken:
                taken.add(path)
                yield Entrant(match, match)


def _natural(name: str) -> list[Any]:
    """So that checkpoint-500 comes before checkpoint-1000."""
    return [(int(part), part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", name))]


def _entrant(model: Any) -> Entrant:
    if not is_name(model):
        return Entrant(getattr(model, "name_or_path", "") or type(model).__name__, model)
    label = str(model)
    name, _, revision = label.partition("@")
    # Only a repository has revisions. A folder would ignore one, and its row would claim it.
    is_on_hub = name and revision and not _exists(label) and not Checkpoint(name).is_path
    return Entrant(label, name, revision) if is_on_hub else Entrant(label, label)


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111


def _told_apart(entrants: list[Entrant]) -> Iterator[Entrant]:
    """Live models often share a name."""
    seen = Counter[str]()
    for entrant in entrants:
        seen[entrant.label] += 1
        is_repeat = seen[entrant.label] > 1 and not is_name(entrant.model)
        yield replace(entrant, label=f"{entrant.label} ({seen[entrant.label]})") if is_repeat else entrant
