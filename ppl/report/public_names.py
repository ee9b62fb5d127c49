"""Names and messages without local paths, for what is published."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from ppl.core.paths import is_url
from ppl.inputs.rows import Source
from ppl.report.characters import make_printable
from ppl.report.notation import format_count
from ppl.storage.board import is_local_name

_MOST_NAMED_FILES = 3
_SEPARATOR = re.compile(r"[/\\]")
_HUB_CACHE = re.compile(r".*models--([^/\\]+?)--([^/\\]+)[/\\]snapshots[/\\]\w+")
_START = r"(?:~|\.\.?|[A-Za-z]:)?[/\\]"
# A path in quotes, one that shows by its start, or a file in a folder.
_PATH = (
    r"""(?<=(?<![^\s(])")[^"<]*[/\\][^"]+(?=")"""
    rf"""|(?<![^\s('`]){_START}[^\s"'`,;)]+|[^\s"'`(]+/[^\s"'`/]+\.[A-Za-z]\w*"""
)


def name_text(texts: Source) -> str | None:
    """The names of the first files without their folders, or that of the data set."""
    paths = [name.partition("?")[0] if is_url(Path(name)) else name for name, _ in texts.files]
    if paths:
        names = list(shorten_paths(paths[:_MOST_NAMED_FILES]).values())
        more = len(paths) - len(names)
        name = ", ".join(names) + f" and {format_count(more, 'more file')}" * (more > 0)
    elif (row := next(texts.rows(), None)) and row.place.file:
        name = row.place.file
        name = Path(name).name if is_local_name(name.partition(" (")[0]) else name
    else:
        return None
    limit = texts.reading.get("limit")
    return name if limit is None else f"{name} (at most {format_count(limit, 'row')})"


def list_folders(texts: Source, others: Iterable[str]) -> tuple[str, ...]:
    """The folders of the text's files and of these other paths, as they were written."""
    local = (str(file) for file in texts.local_files if isinstance(file, Path))
    paths = [*(name for name, _ in texts.files), *local, *others]
    folders = (re.sub(r"[^/\\]*[/\\]*$", "", path, count=1) for path in paths)
    return tuple(sorted({folder for folder in folders if folder.strip("./\\")}))


def shorten_paths(paths: Collection[str]) -> dict[str, str]:
    """Each path's last part, with as many folders before it as tell it from the others."""
    parts = {path: _split(path) for path in paths}

    def shorten(own: list[str]) -> str:
        others = [each for each in parts.values() if each != own]
        counts = (it for it in range(1, len(own)) if all(each[-it:] != own[-it:] for each in others))
        return "/".join(own[-next(counts, len(own)) :])

    return {path: shorten(own) for path, own in parts.items()}


def remove_paths(message: str, names: Mapping[str, str], folders: Iterable[str] = ()) -> str:
    """The message with each of the `names` replaced, and with only the last part of any other path.

    No pattern can tell where a path with spaces ends, so the `folders` that are known are tried first.
    """
    in_folder = rf"""(?:{_match_any(map(make_printable, folders))})[^\s"]+"""
    pattern = rf"(?<![\w/\\.-])(?:(?:{_match_any(names)})(?![\w/\\-]|\.\w)|{in_folder})|{_PATH}"
    return re.sub(pattern, lambda found: names.get(found[0]) or _split(found[0])[-1], message)


def _match_any(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)"


def _split(path: str) -> list[str]:
    """The parts of a path. The hub's cache has a folder for a repository, which goes by the repository's name."""
    cached = _HUB_CACHE.match(path)
    parts = _SEPARATOR.split(path[cached.end() :] if cached else path)
    named = [part for part in parts if part not in ("", ".", "..", "~")]
    return ([f"{cached[1]}/{cached[2]}", *named] if cached else named) or [path]
