"""Paths as a user gives them."""

import os
import re
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """The path with a leading "~" expanded, which a shell does not do in quotes, after "=", or for Python."""
    # Path.expanduser raises an error for a name such as ~notes.txt.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_url(path: Path) -> bool:
    """Whether it is a URL, whose "//" Path has made one slash. A scheme of one letter is a Windows drive."""
    return re.match(r"[a-z][a-z0-9]+:/", path.as_posix()) is not None
