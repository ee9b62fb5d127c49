"""Finds the files that a path, folder, pattern or URL stands for."""

import glob
import os
import re
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import takewhile
from pathlib import Path, PurePath

from ppl.core.paths import user_path
from ppl.errors import PplError
from ppl.inputs.readers.opening import InputFile, format_of, unreadable, without_secrets
from ppl.inputs.readers.urls import remote_files

# Hidden files, markers such as _SUCCESS, and what Windows and editors leave behind.
_HIDDEN = re.compile(r"[._].*|~\$.*|.*~|thumbs\.db|desktop\.ini", re.IGNORECASE)
ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e)(\.(md|rst|txt))?", re.IGNORECASE)


class MissingFileError(PplError):
    """A path names nothing. The command line adds a hint of its own to this error."""


def find_files(path: str, format: str | None, exclude: Sequence[Path]) -> list[InputFile]:
    if path == "-":
        return [
            InputFile(
                "standard input", format or "text", None, lambda: nullcontext(sys.stdin.buffer), local=0
            )
        ]
    if not path:
        raise PplError("An input's path is empty. Name a file, a folder or a pattern.")
    is_url = "://" in path
    shown = _printable(without_secrets(path))
    try:
        files = remote_files(path, format, _is_shown) if is_url else _local_files(path, format, exclude)
    except PplError:
        raise
    # Each remote file system has errors of its own.
    except Exception as error:
        name = shown if is_url else _printable(str(getattr(error, "filename", None) or shown))
        if isinstance(error, FileNotFoundError):
            raise MissingFileError(f"{name}: no such file or folder. Check the path.") from None
        raise unreadable(name, error) from None
    if not files:
        cause = (
            "no file matches this pattern" if glob.has_magic(path) else "this folder holds no file to read"
        )
        raise PplError(f"{shown}: {cause}. Hidden files, names that start with _ and outputs are left out.")
    if all(file.format == "text" for file in files):
        return files
    # Beside tables, a README describes the corpus. Among texts, it is one of them.
    return [file for file in files if not ABOUT_THE_DATA.fullmatch(PurePath(file.name).name)] or files


def _local_files(path: str, format: str | None, exclude: Sequence[Path]) -> list[InputFile]:
    """fsspec is not used here, because it cannot open a pipe and skips linked folders."""
    given = user_path(path)
    if given.exists() and not given.is_dir():
        return [_local_file(given, format)]
    if given.is_dir():
        root, matches = given, [given]
    elif glob.has_magic(path):
        root = Path(*takewhile(lambda part: not glob.has_magic(part), given.parts))
        pattern = given.relative_to(root)
        matches = [match for match in root.glob(str(pattern)) if _is_shown(match.relative_to(root), pattern)]
    else:
        raise FileNotFoundError
    # An output folder that contains the input, as `--out .` does, must not hide that input.
    excluded = [each for each in exclude if each not in root.resolve().parents]
    found = {file for match in matches for file in _walk(match, excluded)}
    return [_local_file(file, format) for file in sorted(found, key=Path.as_posix)]


def _walk(path: Path, excluded: Sequence[Path], above: tuple[Path, ...] = ()) -> Iterator[Path]:
    real = Path(os.path.realpath(path))
    # A link may lead back to a folder that it lies in.
    if real in above or any(real.is_relative_to(each) for each in excluded):
        return
    if not path.is_dir():
        yield path
        return
    for child in path.iterdir():
        if not _HIDDEN.fullmatch(child.name):
            yield from _walk(child, excluded, (*above, real))


def _local_file(path: Path, format: str | None) -> InputFile:
    name, status = _printable(str(path)), path.stat()
    size = status.st_size if stat.S_ISREG(status.st_mode) else None
    return InputFile(name, format or format_of(name), size, lambda: path.open("rb"), local=path)


def _is_shown(match: PurePath, pattern: PurePath) -> bool:
    """A hidden file or folder is left out, unless the pattern asks for hidden names, as `_*.txt` does."""
    asked = [part for part in pattern.parts if _HIDDEN.fullmatch(part)]
    hidden = [PurePath(part) for part in match.parts if _HIDDEN.fullmatch(part)]
    return all(any(map(name.match, asked)) for name in hidden)


def _printable(name: str) -> str:
    """Escapes the bytes of a file name that are not UTF-8, since the name becomes a document's id."""
    return name.encode(errors="backslashreplace").decode()
