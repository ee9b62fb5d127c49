"""What a GGUF file says of its model, and which of it has not been applied yet."""

from typing import Any, NoReturn

from ppl.checkpoints.gguf_file import GgufFile, StoredTensor
from ppl.errors import PplError

_REQUIRED = object()


class Description:
    """Hands out a file's keys and tensors, and notes which were taken."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.architecture: str = file.keys.get("general.architecture", "")
        prefix = self.architecture + "."
        self._keys = {
            key.removeprefix(prefix): value for key, value in file.keys.items() if key.startswith(prefix)
        }
        self._taken: set[str] = set()

    def has(self, name: str) -> bool:
        return name in self._keys or name in self.file.tensors

    def has_in_a_layer(self, tensor: str) -> bool:
        return any(name.endswith("." + tensor) for name in self.file.tensors)

    def key(self, name: str, default: Any = _REQUIRED) -> Any:
        """A key's value. `name` goes without the architecture in front, as in "block_count"."""
        if name not in self._keys and default is _REQUIRED:
            raise PplError(f'"{self.file.name}" lacks the key {self.architecture}.{name}. Convert it again.')
        self._taken.add(name)
        return self._keys.get(name, default)

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.file.tensors:
            raise PplError(f'"{self.file.name}" lacks the tensor {name}. Convert or download it again.')
        self._taken.add(name)
        return self.file.tensors[name]

    def expect(self, name: str, *values: Any) -> None:
        """Refuse a key that transformers has no setting for, unless it has one of these harmless values."""
        if self.key(name, values[0]) not in values:
            self.refuse(name)

    def pass_over(self, *beginnings: str) -> None:
        """Mark the keys and tensors that change no score as taken."""
        self._taken.update(name for name in (*self._keys, *self.file.tensors) if name.startswith(beginnings))

    def refuse_the_rest(self) -> None:
        for name in (*self._keys, *self.file.tensors):
            if name not in self._taken:
                self.refuse(name)

    def refuse(self, name: str) -> NoReturn:
        what = (
            f"{self.architecture}.{name} = {self._keys[name]}" if name in self._keys else f"the tensor {name}"
        )
        raise PplError(
            f'"{self.file.name}" has {what}, which cannot be applied, and without it the score would be '
            "another model's. Score this file with llama.cpp's llama-perplexity."
        )
