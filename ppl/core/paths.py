"""Paths as a user gives them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """The path with a leading "~" expanded, which a shell does not do in quotes, after "=", or for Python."""
    # Path.expanduser raises an error for a name such as ~notes.txt.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_url(path: Path) -> bool:
    """Whether it is a URL, whose "//" Path has made one slash. A scheme of one letter is a Windows drive."""
    return re.match(r"[a-z][a-z0-9]+:/", path.as_posix()) is not None


def relative_names(names: Sequence[str]) -> list[str]:
    """The paths below their common folder, which machines may mount in different places."""
    parts = [name.replace(os.sep, "/").split("/") for name in names]
    common = len(os.path.commonprefix([each[:-1] for each in parts]))  # noqa: RUF071
    return ["/".join(each[common:]) for each in parts]
