"""Finds the files that a path, folder, pattern or URL stands for."""

import glob
import os
import re
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import takewhile
from pathlib import Path, PurePath

from ppl.errors import PplError, first_line
from ppl.inputs.readers.opening import InputFile, format_of

# Hidden files, markers such as _SUCCESS, and what Windows and editors leave behind.
_HIDDEN = re.compile(r"[._].*|~\$.*|.*~|thumbs\.db|desktop\.ini", re.IGNORECASE)
_ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e)(\.(md|rst|txt))?", re.IGNORECASE)


def find_files(path: str, format: str | None, exclude: Sequence[Path]) -> list[InputFile]:
    if path == "-":
        return [InputFile("standard input", format or "text", None, lambda: nullcontext(sys.stdin.buffer))]
    if not path:
        raise PplError("An input's path is empty. Name a file, a folder or a pattern.")
    try:
        files = _remote_files(path, format) if "://" in path else _local_files(path, format, exclude)
    except PplError:
        raise
    # Each remote file system has errors of its own.
    except Exception as error:
        name = getattr(error, "filename", None) or path
        cause = getattr(error, "strerror", None) or first_line(error)
        raise PplError(f"{_printable(str(name))} cannot be read: {cause.rstrip('.')}.") from error
    if not files:
        cause = (
            "no file matches this pattern" if glob.has_magic(path) else "this folder holds no file to read"
        )
        raise PplError(
            f"{path}: {cause}. Hidden files, names that start with _ and the run's own output are left out."
        )
    if all(file.format == "text" for file in files):
        return files
    # Beside tables, a README describes the corpus. Among texts, it is one of them.
    return [file for file in files if not _ABOUT_THE_DATA.fullmatch(PurePath(file.name).name)] or files


def _local_files(path: str, format: str | None, exclude: Sequence[Path]) -> list[InputFile]:
    """fsspec is not used here, because it cannot open a pipe and skips linked folders."""
    given = Path(path).expanduser() if path.startswith("~/") else Path(path)
    if given.exists() and not given.is_dir():
        return [_local_file(given, format)]
    if given.is_dir():
        root, matches = given, [given]
    elif glob.has_magic(path):
        root = Path(*takewhile(lambda part: not glob.has_magic(part), given.parts))
        pattern = given.relative_to(root)
        matches = [match for match in root.glob(str(pattern)) if _is_shown(match.relative_to(root), pattern)]
    else:
        raise MissingFileError(path)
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
    return InputFile(name, format or format_of(name), size, lambda: path.open("rb"))


def _remote_files(url: str, format: str | None) -> list[InputFile]:
    import fsspec

    filesystem, path = fsspec.url_to_fs(url)
    if filesystem.isfile(path):
        entries = {path: filesystem.info(path)}
    else:
        if not glob.has_magic(path) and not filesystem.isdir(path):
            raise MissingFileError(url)
        pattern = PurePath(path if glob.has_magic(path) else f"{path}/**")
        matches = filesystem.glob(pattern.as_posix(), detail=True)
        entries = {
            name: entry
            for name, entry in sorted(matches.items())
            if entry["type"] == "file" and _is_shown(PurePath(name), pattern)
        }
    return [
        InputFile(
            filesystem.unstrip_protocol(name),
            format or format_of(name),
            entry["size"],
            partial(filesystem.open, name, "rb"),
        )
        for name, entry in entries.items()
    ]


def _is_shown(match: PurePath, pattern: PurePath) -> bool:
    """A hidden file or folder is left out, unless the pattern asks for hidden names, as `_*.txt` does."""
    asked = [part for part in pattern.parts if _HIDDEN.fullmatch(part)]
    hidden = [PurePath(part) for part in match.parts if _HIDDEN.fullmatch(part)]
    return all(any(map(name.match, asked)) for name in hidden)


class MissingFileError(PplError):
    """A path that names nothing. The command line adds a hint of its own to this error."""

    def __str__(self) -> str:
        return f"{_printable(self.args[0])}: no such file or folder. Check the path."


def _printable(name: str) -> str:
    """Escapes the bytes of a file name that are not UTF-8, since the name becomes a document's id."""
    return name.encode(errors="backslashreplace").decode()
