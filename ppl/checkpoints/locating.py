"""What a name stands for: a hub repository, a folder, a PEFT adapter or a GGUF file."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError
from safetensors import SafetensorError
from transformers.utils import cached_file, find_adapter_config_file
from transformers.utils.hub import cached_files

from ppl.checkpoints.gguf_file import GgufFile, parts_of
from ppl.checkpoints.tensors import FileTensor, read_safetensors
from ppl.errors import PplError, first_line, is_out_of_memory, not_causal, option

_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
# The files that a folder is loaded from, in transformers' order of choice.
_LOADED_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
# A model that is loaded has these as they were saved, whatever is done to it afterwards.
_LASTING = ("model_type", "hidden_size", "num_hidden_layers", "n_embd", "n_layer")


def is_name(model: object) -> bool:
    return isinstance(model, str | os.PathLike)


def has_weights(folder: Path) -> bool:
    """Whether the folder holds a whole model, as save_pretrained writes one."""
    return any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES)


@dataclass(frozen=True)
class Checkpoint:
    """A saved model or tokenizer, as the user named it."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    # For an adapter: its base, in place of the one that its config names.
    base_model: "Checkpoint | None" = None

    def __post_init__(self) -> None:
        # transformers takes any true value for consent, "no" too, and asks at the terminal when given None.
        if not isinstance(self.trust_remote_code, bool):
            raise PplError(
                f"{option('trust_remote_code')} must be True or False, not {self.trust_remote_code!r}."
            )
        object.__setattr__(self, "name", os.path.expanduser(self.name))  # noqa: PTH111

    @property
    def is_path(self) -> bool:
        """Whether this is not a name on the hub."""
        path = Path(self.name)
        return path.is_absolute() or self.name.startswith((".", "~")) or path.exists()

    @property
    def is_gguf(self) -> bool:
        return self._gguf_name is not None

    def locate(self) -> tuple[str, dict[str, Any]]:
        """The first argument of `from_pretrained`, and the keywords that find the files."""
        if self.is_path or self.name.count("/") < 2:
            return self.name, {"revision": self.revision}
        owner, repository, subfolder = self.name.split("/", 2)
        return f"{owner}/{repository}", {"revision": self.revision, "subfolder": subfolder}

    def file(self, name: str) -> Path | None:
        """A file of this checkpoint, downloaded if need be. None if it has no such file."""
        source, keywords = self.locate()
        path = cached_file(source, name, _raise_exceptions_for_missing_entries=False, **keywords)
        return None if path is None else Path(path)

    def optional_file(self, name: str) -> Path | None:
        """A file that the checkpoint may lack. The hub is asked once for each commit, so read the config first."""
        if not self.is_path:
            source, keywords = self.locate()
            within = Path(keywords.get("subfolder", ""), name).as_posix()
            if (known := try_to_load_from_cache(source, within, revision=self.revision)) is not None:
                # Anything but a path is the cache's mark for a file that the commit lacks.
                return Path(known) if isinstance(known, str) else None
        return self.file(name)

    def exists(self) -> bool:
        if self.is_path:
            return Path(self.name).exists()
        try:
            return self.is_gguf or self.file("config.json") is not None
        except (OSError, ValueError):
            return False

    def read_gguf(self) -> GgufFile:
        if not find_spec("gguf"):
            raise PplError(f'"{self.name}" is a GGUF file. Install gguf to load it: pip install gguf')
        return GgufFile.read(self.name, self.gguf_paths())

    def gguf_paths(self) -> list[Path]:
        """The file, or each part of a split one, downloaded if need be."""
        return [self._gguf_part(part) for part in parts_of(str(self._gguf_name))]

    def config_file(self) -> Path | None:
        """The config of a model or an adapter. On the hub, its folder is named for the commit."""
        return self.file("adapter_config.json" if self.is_adapter() else "config.json")

    def weight_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.weight_files())

    def weight_files(self) -> list[Path]:
        """The files that it is loaded from. Those of a repository on the hub are found once it has been loaded."""
        if self.is_gguf:
            return self.gguf_paths()
        config = self.config_file()
        return [] if config is None else _loaded_files(config.parent)

    def read_tensors(self) -> dict[str, FileTensor]:
        """The tensors of its safetensors files, which are downloaded if need be. Other files give none."""
        return dict(self._tensors)

    def is_adapter(self, what: str = "model") -> bool:
        return self._adapter_config(what) is not None

    def adapter_base(self, what: str = "model") -> "Checkpoint | None":
        """The model that this adapter was trained on, or None if this is no adapter."""
        if (config := self._adapter_config(what)) is None:
            return None
        if self.base_model is not None:
            return self.base_model
        if not config.get("base_model_name_or_path"):
            raise PplError(
                f'The adapter "{self.name}" names no base model. Name it with {option("base_model")}.'
            )
        return replace(self, name=config["base_model_name_or_path"], revision=config.get("revision"))

    @contextmanager
    def explaining_errors(self, what: str) -> Iterator[None]:
        """Turn any failure to load `what`, such as "tokenizer", into an error with a remedy."""
        try:
            yield
        except PplError:
            raise
        # The hub client and each file format have exception types of their own.
        except Exception as error:
            raise PplError(f'Cannot load the {what} "{self.name}". {self._advice(what, error)}') from error

    @cached_property
    def _tensors(self) -> dict[str, FileTensor]:
        """Cached, since each format's reader looks, and each look on the hub is a request."""
        if (single := self.optional_file("model.safetensors")) is not None:
            return read_safetensors([single])
        if (index := self.optional_file("model.safetensors.index.json")) is None:
            return {}
        source, keywords = self.locate()
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        return read_safetensors(map(Path, cached_files(source, shards, **keywords) or ()))

    @cached_property
    def _gguf_name(self) -> str | None:
        """The GGUF file that was named, or the only model in the folder that was."""
        folder = Path(self.name)
        if not folder.is_dir():
            return self.name if self.name.lower().endswith(".gguf") else None
        if has_weights(folder) or (folder / "adapter_config.json").exists():
            return None
        # A projector for images, or a quantizer's importance matrix, often lies beside the model.
        files = (file for file in folder.glob("*.gguf") if not re.search(r"mmproj|imatrix\.gguf", file.name))
        names = sorted({parts_of(str(file))[0] for file in files})
        if len(names) > 1:
            raise PplError(f'"{self.name}" holds {len(names)} GGUF models. Name one, such as "{names[0]}".')
        return names[0] if names else None

    def _gguf_part(self, name: str) -> Path:
        if Path(name).is_file():
            return Path(name)
        folder, _, file = name.rpartition("/")
        is_on_hub = "/" in folder and not replace(self, name=folder).is_path
        if is_on_hub and (path := replace(self, name=folder).file(file)):
            return path
        if len(parts_of(name)) > 1:
            raise PplError(
                f'There is no file "{name}". A split GGUF model needs all its parts in one folder.'
            )
        raise PplError(f'There is no file "{name}". Name one on the hub as owner/repository/file.gguf.')

    @cached_property
    def _adapter_config_file(self) -> str | None:
        """The adapter's config, if any. It is cached, since each look on the hub is a request."""
        source, keywords = self.locate()
        return None if self.is_gguf else find_adapter_config_file(source, **keywords)

    def _adapter_config(self, what: str) -> dict[str, Any] | None:
        with self.explaining_errors(what):
            if (path := self._adapter_config_file) is None:
                return None
            config = json.loads(Path(path).read_text())
            self._check_adapter(config)
        return config

    def _check_adapter(self, config: dict[str, Any]) -> None:
        name = self.name
        if config.get("task_type") not in (None, "CAUSAL_LM"):
            raise not_causal(f'"{name}" is an adapter for {config["task_type"]}')
        if has_weights(Path(name)):
            raise PplError(
                f'"{name}" holds both an adapter and a whole model, which may have that adapter merged in '
                "already. Move the one that you mean to a folder of its own."
            )
        if not find_spec("peft"):
            raise PplError(f'"{name}" is a PEFT adapter. Install peft to load it: pip install peft')

    def _advice(self, what: str, error: Exception) -> str:
        path, cause = Path(self.name), f"The cause was: {first_line(error)}"
        if "trust_remote_code" in str(error):
            return f"It needs to run code of its own. If you trust that code, pass {option('trust_remote_code', True)}."
        if is_out_of_memory(error):
            return f"It does not fit in memory. Use {option('stream_layers', True)}, or a 16-bit {option('dtype')}."
        if isinstance(error, SafetensorError):
            # Its message names no file. This raises one that does.
            read_safetensors(self.weight_files())
        if what == "adapter" and re.search("size mismatch|Target modules", str(error)):
            return f"Its layers or their shapes are not its base's. Name the right one with {option('base_model')}."
        if "ignore_mismatched_sizes" in str(error) or "size mismatch" in str(error):
            return "Some of its weights do not have the shapes that its config calls for."
        if any(isinstance(each, GatedRepoError) for each in (error, error.__cause__)):
            return "It is gated. Accept its terms on its page on the hub, then log in with: hf auth login"
        other_base = f" Name the base with {option('base_model')}." * (what == "adapter's base model")
        if self.is_path and not path.exists():
            return f"There is no such folder.{other_base}"
        if path.is_file() and not self.is_gguf:
            return _advice_on_file(path)
        if what == "tokenizer":
            return f"Name another with {option('tokenizer')}, or give token ids. {cause}"
        if path.is_dir() and what != "adapter" and not self.is_gguf and not (path / "config.json").exists():
            return "The folder has no config.json. Name one that save_pretrained wrote."
        if path.exists() or not isinstance(error, OSError):
            return cause
        if "gguf" in self.name.lower() and not self.is_gguf:
            return f"If it is a repository of GGUF files, name one as owner/repository/file.gguf. {cause}"
        return (
            "It is no folder here. Check the name and the revision, and that you can reach the hub."
            f"{other_base} {cause}"
        )


def _loaded_files(folder: Path) -> list[Path]:
    found = [folder / name for name in _LOADED_FILES if (folder / name).is_file()]
    if not found or found[0].suffix != ".json":
        return found[:1]
    try:
        shards = json.loads(found[0].read_bytes())["weight_map"].values()
    # Loading the model says what is wrong with it.
    except (ValueError, KeyError):
        return []
    return [folder / name for name in sorted(set(shards))]


def _advice_on_file(path: Path) -> str:
    """Advice for a named file. Naming the folder of model-int8.safetensors would score another file."""
    with suppress(OSError), path.open("rb") as file:
        # As Ollama keeps its models.
        if file.read(4) == b"GGUF":
            return "That is a GGUF file. Give it, or a link to it, a name that ends in .gguf."
    if path in _loaded_files(path.parent) or path.suffix == ".json":
        return "That is a file. Name the folder that holds it."
    return (
        "That is a file, and not the one that its folder is loaded from. Save its model with save_pretrained."
    )


@dataclass(frozen=True)
class Origin:
    """Where a live model came from. It keeps its name and its config, but not its subfolder or its revision."""

    named: Checkpoint
    config: Any

    def candidates(self) -> list[Checkpoint]:
        """The checkpoints under that name, on this machine, that the model could have come from."""
        found = {}
        for root, commit in self._roots():
            for pattern in ("config.json", "*/config.json", "*/*/config.json"):
                for folder in filter(has_weights, sorted(file.parent for file in root.glob(pattern))):
                    name = "/".join((self.named.name, *folder.relative_to(root).parts))
                    found[replace(self.named, name=name, revision=commit)] = _saved_config(folder)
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
