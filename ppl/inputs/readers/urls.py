"""Finds the remote files that a URL stands for. Their names hold no password and no query."""

import glob
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import urlsplit

from ppl.errors import PplError
from ppl.inputs.readers.opening import InputFile, format_of, without_secrets

# Whether a path that a pattern matched is to be read.
Filter = Callable[[PurePath, PurePath], bool]


def remote_files(url: str, format: str | None, is_shown: Filter) -> list[InputFile]:
    if url.startswith(("http://", "https://")):
        return _web_files(url, format, is_shown)
    import fsspec

    filesystem, path = fsspec.url_to_fs(url)
    if filesystem.isfile(path) or not (glob.has_magic(path) or filesystem.isdir(path)):
        entries = {path: filesystem.info(path)}
    else:
        entries = _matches(filesystem, path if glob.has_magic(path) else f"{path.rstrip('/')}/**", is_shown)
    return [
        _file(filesystem.unstrip_protocol(path), format, entry["size"], partial(filesystem.open, path))
        for path, entry in entries.items()
    ]


def _web_files(url: str, format: str | None, is_shown: Filter) -> list[InputFile]:
    import aiohttp
    import fsspec

    # aiohttp's default would end a download after five minutes, and scoring it may take longer.
    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=300)
    web = fsspec.filesystem("http", client_kwargs={"timeout": timeout})
    address, mark, query = url.partition("?")
    urls = [url]
    if re.search(r"[*\[]", urlsplit(address).path) and not web.isfile(url):
        # An index page also links to itself, with queries that sort it.
        urls = [match + mark + query for match in _matches(web, address, is_shown) if "?" not in match]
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
                f"{without_secrets(each)} is a folder's index page. "
                "Name a file in it, or give a pattern such as *.jsonl after the last slash."
            )
        seekable = _serves_ranges(web, each) if seekable is None else seekable
        # With no block size, fsspec streams the file from its start.
        opener = partial(web.open, each, block_size=None if seekable else 0)
        files.append(_file(each, format, info["size"], opener, seekable))
    return files


def _serves_ranges(web: Any, url: str) -> bool:
    """Tries one, since a server need not say whether it does."""
    try:
        with web.open(url, cache_type="none") as file:
            file.seek(1)
            return len(file.read(1)) == 1
    except ValueError:
        return False


def _matches(filesystem: Any, pattern: str, is_shown: Filter) -> dict[str, Any]:
    entries = sorted(filesystem.glob(pattern, detail=True).items())
    return {
        path: entry
        for path, entry in entries
        if entry["type"] == "file" and is_shown(PurePath(path), PurePath(pattern))
    }


def _file(url: str, format: str | None, size: int | None, opener: Any, seekable: bool = True) -> InputFile:
    name = without_secrets(url)
    local = Path(url.removeprefix("file://")) if url.startswith("file://") else None
    return InputFile(name, format or format_of(name), size, opener, seekable, local)
