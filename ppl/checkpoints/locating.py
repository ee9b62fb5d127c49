"""What a name stands for: a hub repository, a folder, a PEFT adapter or a GGUF file."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers.utils import find_adapter_config_file

from ppl.errors import PplError, first_line, is_out_of_memory, not_causal, option

_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")


def is_name(model: object) -> bool:
    return isinstance(model, str | os.PathLike)


@dataclass(frozen=True)
class Checkpoint:
    """A saved model or tokenizer, as the user named it."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        # transformers takes any true value for consent, "no" too, and asks at the terminal when given None.
        if not isinstance(self.trust_remote_code, bool):
            raise PplError(f"trust_remote_code must be True or False, not {self.trust_remote_code!r}.")

    @property
    def is_gguf(self) -> bool:
        return self.name.lower().endswith(".gguf") and not Path(self.name).is_dir()

    def locate(self) -> tuple[str, dict[str, Any]]:
        """The first argument and the keywords of `from_pretrained`."""
        name = self.name
        keywords: dict[str, Any] = {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
        if not self.is_gguf:
            return name, keywords
        if not find_spec("gguf"):
            raise PplError(f'"{name}" is a GGUF file. Install gguf to load it: pip install gguf')
        path = Path(name)
        if path.is_file():
            return str(path.parent.absolute()), keywords | {"gguf_file": path.name}
        if name.count("/") < 2 or self._is_path:
            raise PplError(f'There is no file "{name}". Name one on the hub as owner/repository/file.gguf.')
        owner, repository, file = name.split("/", 2)
        return f"{owner}/{repository}", keywords | {"gguf_file": file}

    def adapter_base(self, what: str = "model") -> "Checkpoint | None":
        """The model that this adapter was trained on, or None if this is no adapter."""
        with self.explaining_errors(what):
            path = None if self.is_gguf else find_adapter_config_file(self.name, revision=self.revision)
            if path is None:
                return None
            config = json.loads(Path(path).read_text())
            self._check_adapter(config)
        return replace(self, name=config["base_model_name_or_path"], revision=config.get("revision"))

    @contextmanager
    def explaining_errors(self, what: str) -> Iterator[None]:
        """`what` is the thing that is loaded from here, such as "tokenizer"."""
        try:
            yield
        except PplError:
            raise
        # The hub client and each file format have exception types of their own.
        except Exception as error:
            raise PplError(f'Cannot load the {what} "{self.name}". {self._advice(what, error)}') from error

    @property
    def _is_path(self) -> bool:
        """Whether this cannot be a name on the hub."""
        return Path(self.name).is_absolute() or self.name.startswith((".", "~"))

    def _check_adapter(self, config: dict[str, Any]) -> None:
        name = self.name
        if config.get("task_type") not in (None, "CAUSAL_LM"):
            raise not_causal(f'"{name}" is an adapter for {config["task_type"]}')
        if not config.get("base_model_name_or_path"):
            raise PplError(f'The adapter "{name}" names no base model. Set it in its adapter_config.json.')
        if any(any(Path(name).glob(pattern)) for pattern in _WEIGHT_FILES):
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
            return f"It does not fit in memory. Use {option('dtype', 'bfloat16')}, or {option('device_map', 'auto')}."
        if "ignore_mismatched_sizes" in str(error) or "size mismatch" in str(error):
            return "Some of its weights do not have the shapes that its config calls for."
        if self._is_path and not path.exists():
            return "There is no such folder."
        if path.is_file() and not self.is_gguf:
            return "That is a file. Name the folder that holds it."
        if what == "tokenizer":
            return f"Name another with {option('tokenizer')}, or give token ids. {cause}"
        if path.is_dir() and what != "adapter" and not (path / "config.json").exists():
            return "The folder has no config.json. Name one that save_pretrained wrote."
        if path.exists() or not isinstance(error, OSError):
            return cause
        return f"Check the name and the revision, and that you can reach the hub. {cause}"
