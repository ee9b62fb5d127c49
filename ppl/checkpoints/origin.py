"""Where a live model may have been loaded from. It keeps its name, but not its subfolder or its revision."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from ppl.checkpoints.locating import Checkpoint, has_weights

# A model that is loaded has these as they were saved, whatever is done to it afterwards.
_LASTING = ("model_type", "hidden_size", "num_hidden_layers", "n_embd", "n_layer")


@dataclass(frozen=True)
class Origin:
    """What a live model tells of its checkpoint: a name, and a config."""

    named: Checkpoint
    config: Any

    def candidates(self) -> list[Checkpoint]:
        """The checkpoints under that name, on this machine, that the model could have come from."""
        found = {
            replace(
                self.named, name="/".join((self.named.name, *folder.relative_to(root).parts)), revision=commit
            ): (_saved_config(folder))
            for root, commit in self._roots()
            for pattern in ("config.json", "*/config.json", "*/*/config.json")
            for folder in sorted(file.parent for file in root.glob(pattern))
            if has_weights(folder)
        }
        # The vocabulary tells them apart too, unless it has been resized since.
        for names in (_LASTING, ("vocab_size",)):
            found = {each: saved for each, saved in found.items() if self._agrees(saved, names)} or found
        return list(found)

    def _roots(self) -> list[tuple[Path, str | None]]:
        """The named folder, or else each revision that the hub's cache holds, the latest download first."""
        if Path(self.named.name).is_dir():
            return [(Path(self.named.name), None)]
        repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *self.named.name.split("/")]))
        snapshots = sorted(repository.glob("snapshots/*"), key=lambda folder: -folder.stat().st_mtime)
        return [(folder, folder.name) for folder in snapshots]

    def _agrees(self, saved: dict[str, Any], names: tuple[str, ...]) -> bool:
        return all(saved[name] == getattr(self.config, name, None) for name in names if name in saved)


def _saved_config(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / "config.json").read_bytes())
    # A trainer may be writing or deleting this checkpoint right now.
    except (OSError, ValueError):
        return {}
