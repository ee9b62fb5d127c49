"""Paths as a user gives them."""

import os
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """The path with a leading "~" expanded, which a shell does not do in quotes, after "=", or for Python."""
    # Path.expanduser raises an error for a name such as ~notes.txt.
    return Path(os.path.expanduser(path))  # noqa: PTH111
