"""Save tensors straight to a file. Their bytes would take as much memory again, and hold up other threads."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ppl.errors import first_line
from ppl.storage import files


@contextmanager
def tensor_draft(
    tensors: dict[str, Tensor], folder: Path, scratch: Path, metadata: dict[str, str] | None = None
) -> Iterator[Path]:
    """A whole, synced file in `scratch`, for the caller to move into `folder`."""
    with files.writing_in(folder), files.temporary(files.draft_in(scratch)) as draft:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            draft.touch()
            mode = draft.stat().st_mode
            save_file({name: each.contiguous() for name, each in tensors.items()}, draft, metadata)
            # safetensors puts a file in the draft's place that only its owner may read. Some mounts have no modes.
            with suppress(OSError):
                draft.chmod(mode)
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            yield draft
        except SafetensorError as error:
            # It gives the system's error only as text, and a full disk gets advice of its own.
            number = re.search(r"os error (\d+)", str(error))
            raise OSError(int(number[1]) if number else None, first_line(error)) from error
