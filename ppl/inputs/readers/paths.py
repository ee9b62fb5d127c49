"""Finds the files that a path, folder, pattern or URL stands for. A URL's name holds no password and no query."""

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
from typing import Any
from urllib.parse import urlsplit

from ppl.core.paths import user_path
from ppl.errors import PplError
from ppl.inputs.readers.opening import InputFile, find_format, strip_secrets, unreadable_error

# Hidden files, markers such as _SUCCESS, and what Windows and editors leave behind.
_HIDDEN = re.compile(r"[._].*|~\$.*|.*~|thumbs\.db|desktop\.ini", re.IGNORECASE)
ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e)(\.(md|rst|txt))?", re.IGNORECASE)


class MissingFileError(PplError):
    """The error for a path that names nothing. The command line adds a hint of its own."""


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
    shown = _escape_name(strip_secrets(path))
    try:
        files = _find_remote_files(path, format) if is_url else _find_local_files(path, format, exclude)
    except PplError:
        raise
    # Each remote file system has errors of its own.
    except Exception as error:
        name = shown if is_url else _escape_name(str(getattr(error, "filename", None) or shown))
        if isinstance(error, FileNotFoundError):
            raise MissingFileError(f"{name}: no such file or folder. Check the path.") from None
        raise unreadable_error(name, error) from None
    if not files:
        cause = (
            "no file matches this pattern" if glob.has_magic(path) else "this folder holds no file to read"
        )
        raise PplError(f"{shown}: {cause}. Hidden files, names that start with _ and outputs are left out.")
    if all(file.format == "text" for file in files):
        return files
    # Beside tables, a README describes the corpus. Among texts, it is one of them.
    return [file for file in files if not ABOUT_THE_DATA.fullmatch(PurePath(file.name).name)] or files


def _find_local_files(path: str, format: str | None, exclude: Sequence[Path]) -> list[InputFile]:
    """Find local files without fsspec, which cannot open a pipe and skips linked folders."""
    given = user_path(path)
    if not given.exists() and (index := Path(f"{given}.idx")).is_file():
        # Megatron names a pair of files by their common prefix.
        given = index
    if given.exists() and not given.is_dir():
        return [_stat_local_file(_resolve_index(given), format)]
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
    found = {_resolve_index(file) for match in matches for file in _walk(match, excluded)}
    return [_stat_local_file(file, format) for file in sorted(found, key=Path.as_posix)]


def _resolve_index(path: Path) -> Path:
    """The .bin file that an .idx file of Megatron stands for. Any other file stands for itself."""
    is_index = path.suffix == ".idx" and path.with_suffix(".bin").is_file()
    return path.with_suffix(".bin") if is_index else path


def drop_indexes(paths: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Leave out each .idx file whose .bin file is named too, as after a shell has expanded data/*."""
    names = [os.fspath(path) for path in paths]
    named = set(names)
    return [path for path in names if not (path.endswith(".idx") and f"{path[:-4]}.bin" in named)]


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


def _stat_local_file(path: Path, format: str | None) -> InputFile:
    name, status = _escape_name(str(path)), path.stat()
    size = status.st_size if stat.S_ISREG(status.st_mode) else None
    return InputFile(name, format or find_format(name), size, lambda: path.open("rb"), local=path)


def _is_shown(match: PurePath, pattern: PurePath) -> bool:
    """Tell whether a match is read. A hidden name is not, unless the pattern asks for such, as `_*.txt` does."""
    asked = [part for part in pattern.parts if _HIDDEN.fullmatch(part)]
    hidden = [PurePath(part) for part in match.parts if _HIDDEN.fullmatch(part)]
    return all(any(map(name.match, asked)) for name in hidden)


def _escape_name(name: str) -> str:
    """Escapes the bytes of a file name that are not UTF-8, since the name becomes a document's id."""
    return name.encode(errors="backslashreplace").decode()


def _find_remote_files(url: str, format: str | None) -> list[InputFile]:
    if url.startswith(("http://", "https://")):
        return _find_web_files(url, format)
    import fsspec

    filesystem, path = fsspec.url_to_fs(url)
    if filesystem.isfile(path) or not (glob.has_magic(path) or filesystem.isdir(path)):
        entries = {path: filesystem.info(path)}
    else:
        entries = _glob_remote(filesystem, path if glob.has_magic(path) else f"{path.rstrip('/')}/**")
    return [
        _make_remote_file(
            filesystem.unstrip_protocol(path), format, entry["size"], partial(filesystem.open, path)
        )
        for path, entry in entries.items()
    ]


def _find_web_files(url: str, format: str | None) -> list[InputFile]:
    import aiohttp
    import fsspec

    # aiohttp's default would end a download after five minutes, and scoring it may take longer.
    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=300)
    web = fsspec.filesystem("http", client_kwargs={"timeout": timeout})
    address, mark, query = url.partition("?")
    urls = [url]
    if re.search(r"[*\[]", urlsplit(address).path) and not web.isfile(url):
        # An index page also links to itself, with queries that sort it.
        urls = [match + mark + query for match in _glob_remote(web, address) if "?" not in match]
    files, seekable = [], None
    for each in urls:
        try:
            info = web.info(each)
        except FileNotFoundError as error:
            # fsspec reports every failure, such as a refused login, as a missing file.
            raise error.__cause__ or error from None
        is_folder = urlsplit(info.get("url", each)).path[-1:] in ("", "/")
        if is_folder and (format is None or info.get("mimetype") == "text/html"):
            raise PplError(
                f"{strip_secrets(each)} is a folder's index page. "
                "Name a file in it, or give a pattern such as *.jsonl after the last slash."
            )
        seekable = _serves_ranges(web, each) if seekable is None else seekable
        # With no block size, fsspec streams the file from its start.
        opener = partial(web.open, each, block_size=None if seekable else 0)
        files.append(_make_remote_file(each, format, info["size"], opener, seekable))
    return files


def _serves_ranges(web: Any, url: str) -> bool:
    """Tell whether a server serves byte ranges, by asking for one, since it need not say so."""
    try:
        with web.open(url, cache_type="none") as file:
            file.seek(1)
            return len(file.read(1)) == 1
    except ValueError:
        return False


def _glob_remote(filesystem: Any, pattern: str) -> dict[str, Any]:
    entries = sorted(filesystem.glob(pattern, detail=True).items())
    return {
        path: entry
        for path, entry in entries
        if entry["type"] == "file" and _is_shown(PurePath(path), PurePath(pattern))
    }


def _make_remote_file(
    url: str, format: str | None, size: int | None, opener: Any, seekable: bool = True
) -> InputFile:
    name = strip_secrets(url)
    local = Path(url.removeprefix("file://")) if url.startswith("file://") else None
    return InputFile(name, format or find_format(name), size, opener, seekable, local)
