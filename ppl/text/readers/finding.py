"""The files that a path, folder or pattern stands for."""

import glob
import os
import re
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec

from ppl.errors import PplError, first_line
from ppl.text.readers.files import InputFile, format_of, standard_input

# Hidden files, markers such as _SUCCESS, and what Windows and editors leave behind.
_HIDDEN = re.compile(r"(^|/)([._]|~\$|(thumbs\.db|desktop\.ini)$)|~$", re.IGNORECASE)
_ABOUT_THE_DATA = re.compile(r"(^|/)(readme|licen[sc]e)(\.(md|rst|txt))?$", re.IGNORECASE)
Listing = dict[str, dict[str, Any]]


def find_files(path: str, format: str | None, exclude: Sequence[Path]) -> list[InputFile]:
    if path == "-":
        return [standard_input(format)]
    if not path:
        raise PplError("An input's path is empty. Name a file, a folder or a pattern.")
    try:
        filesystem, found = _search(path, exclude)
    except (OSError, ImportError, ValueError) as error:
        raise PplError(f"{path} cannot be read: {first_line(error)}") from error
    return [
        InputFile(
            name,
            format or format_of(name),
            entry["size"] if entry["type"] == "file" else None,
            partial(filesystem.open, entry["name"], "rb"),
        )
        for name, entry in found.items()
    ]


def _search(path: str, exclude: Sequence[Path]) -> tuple[Any, Listing]:
    """Each file's entry in the file system, under the name that the user would give it."""
    local = "://" not in path
    filesystem = fsspec.filesystem("file") if local else fsspec.url_to_fs(path)[0]
    if filesystem.exists(path) and not filesystem.isdir(path):
        return filesystem, {_printable(path): filesystem.info(path)}
    if filesystem.isdir(path):
        folder, pattern = path, ""
    elif glob.has_magic(path):
        folder, pattern = _split_pattern(path)
    else:
        raise PplError(f"{path}: no such file or folder. Check the path; to score words, use --text.")

    root = filesystem._strip_protocol(folder or ".").rstrip("/")
    entries = _matches(filesystem, root, pattern)
    if local:
        entries = _without(entries, Path(root or "/"), exclude)
    inside = _data_files({name[len(root) + 1 :]: entry for name, entry in entries.items()}, pattern)
    if not inside:
        cause = "no file matches this pattern" if pattern else "this folder holds no file to read"
        raise PplError(f"{path}: {cause}. Hidden files, names that start with _ and --out are left out.")
    prefix = folder.removesuffix("/") + "/" if folder else ""
    return filesystem, {_printable(prefix + name): inside[name] for name in sorted(inside)}


def _split_pattern(path: str) -> tuple[str, str]:
    parts = path.replace(os.sep, "/").split("/")
    folder = "".join(f"{part}/" for part in takewhile(lambda part: not glob.has_magic(part), parts))
    return folder, path[len(folder) :].replace(os.sep, "/")


def _matches(filesystem: Any, root: str, pattern: str) -> Listing:
    if not pattern:
        return filesystem.find(root or "/", detail=True, on_error="raise")
    entries: Listing = {}
    for name, entry in filesystem.glob(f"{glob.escape(root)}/{pattern}", detail=True).items():
        entries |= _matches(filesystem, name, "") if entry["type"] == "directory" else {name: entry}
    return entries


def _without(entries: Listing, root: Path, exclude: Sequence[Path]) -> Listing:
    # With `--out .`, the output folder holds the input, which is still to be read.
    excluded = [path for path in exclude if path not in root.resolve().parents]
    return {
        name: entry
        for name, entry in entries.items()
        if not any(Path(name).resolve().is_relative_to(path) for path in excluded)
    }


def _data_files(entries: Listing, pattern: str) -> Listing:
    if not _HIDDEN.search(pattern):
        entries = {name: entry for name, entry in entries.items() if not _HIDDEN.search(name)}
    data = {name: entry for name, entry in entries.items() if not _ABOUT_THE_DATA.search(name)}
    # Beside tables, a README describes the corpus. Among texts, it is one of them.
    beside_tables = {".jsonl", ".json", ".csv", ".tsv", ".parquet"}.intersection(
        suffix for name in data for suffix in PurePosixPath(name.lower()).suffixes
    )
    return data if beside_tables else entries


def _printable(name: str) -> str:
    """A file's name need not be UTF-8, and a document's id must."""
    return name.encode(errors="backslashreplace").decode()
