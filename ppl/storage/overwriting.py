"""The one rule for outputs: only what is empty, or an earlier output of its kind, is written over. Never an input."""

import os
import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from ppl.core.paths import is_url
from ppl.errors import PplError, option
from ppl.inputs.readers.opening import is_named_like_a_file
from ppl.storage import files
from ppl.storage.manifest import Manifest, is_saved_run, named_folder

# The local files that a job reads, as paths or open descriptors.
Inputs = Sequence[Path | int]

_SIDE = (files.MANIFEST, files.RESULT, files.DOCUMENTS, files.BLOCKS, files.TOKENS)
# What each kind of job writes in the folder of `out`. Anything else may lie beside these.
_RUN = (*_SIDE, files.TOTALS, files.PARTS)
COMPARISON = (files.MANIFEST, files.RESULT, files.PARTS, *files.SIDES)
LEADERBOARD = (files.BASE, files.BASE_ON_EVERY_BYTE, files.MODELS, files.BOARD)

# What a killed run or the system leaves in a folder that is otherwise empty.
_LEFTOVER = re.compile(r"\.lock|\.\w+\.draft|\.tmp\w+|\.nfs\w+|\.DS_Store|\._.+|desktop\.ini|Thumbs\.db")
# A tool that syncs folders may add a copy, such as "00000001 (1)".
_CHUNK = re.compile(r"\d{8,}\b.*")
_LEADERBOARD_ROW = re.compile(r".+-[0-9a-f]{10}-[0-9a-f]{10}(-\w+)?")


def run_names(save_reference: bool, out: object) -> tuple[str, ...]:
    """What one model's run writes in `out`."""
    if save_reference and out is None:
        raise PplError(
            f"{option('save_reference')} needs a folder to save it in. Give one with {option('out')}."
        )
    return (*_RUN, files.REFERENCE) if save_reference else _RUN


def check_file(path: Path, is_earlier: Callable[[Path], bool], inputs: Inputs, what: str, flag: str) -> None:
    """Refuse to replace the file with `what`, unless it is empty or `is_earlier` knows its content."""
    if not path.exists():
        return
    if _find_input([path], inputs):
        cause = "is among the inputs"
    elif path.is_file() and (not path.stat().st_size or is_earlier(path)):
        return
    else:
        cause = "is no earlier output of this kind"
    raise PplError(f'"{path}" {cause}, and {what} would overwrite it. Give {flag} another name.')


def check_folder(out: str | os.PathLike[str], names: Sequence[str], inputs: Inputs = ()) -> Path:
    """Refuse to write these names in `out`, unless each is free or an earlier run's. Returns the folder."""
    folder = named_folder(out)
    if not folder.is_dir():
        _check_new_folder(folder)
        return folder
    taken = [folder / name for name in names if os.path.lexists(folder / name)]
    remedy = f"Choose another {option('out')} folder."
    if path := _find_input(taken, inputs):
        raise PplError(f'"{path}" is among the inputs or holds one, and could be overwritten. {remedy}')
    is_earlier = _is_of_leaderboard if names == LEADERBOARD else _is_of_run
    for path in taken:
        if not (_list_folder(path) == [] or is_earlier(path)):
            raise PplError(f'"{path}" is no earlier output of this kind, and could be overwritten. {remedy}')
    return folder


def _check_new_folder(folder: Path) -> None:
    if is_url(folder):
        raise PplError(
            f"{option('out')} is a URL, and a run is saved only in a folder. Give a local or mounted one."
        )
    with files.writing_in(folder):
        nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
        tempfile.TemporaryFile(dir=nearest).close()
    if is_named_like_a_file(folder):
        raise PplError(
            f'{option("out")} names a folder, and "{folder}" looks like a file. Give it a name such as '
            f'"{folder.name.partition(".")[0]}", or make the folder first. The scores are saved in it as Parquet.'
        )


def _is_of_run(path: Path) -> bool:
    if not (path.parent / files.MANIFEST).is_file():
        return False
    manifest, entries = Manifest.read(path.parent), _list_folder(path)
    if path.name == files.PARTS:
        # It is deleted whole.
        return entries is not None and all(map(_CHUNK.fullmatch, entries))
    if path.name in files.SIDES:
        if (path / files.MANIFEST).exists():
            return Manifest.read(path).mark == manifest.mark
        # A comparison that is killed while it merges its parts has written only the tables.
        return entries is not None and set(entries) <= set(_SIDE)
    return True


def _is_of_leaderboard(path: Path) -> bool:
    if path.name == files.MODELS:
        return any(map(is_row_folder, _list_folder(path) or ()))
    if path.name == files.BOARD:
        with suppress(PplError):
            return "base_result" in files.read_json(path)
        return False
    # A comparison has a run of that name too.
    return is_saved_run(str(path)) and (
        Manifest.read(path).reference is not None or not (path.parent / files.MANIFEST).exists()
    )


def is_row_folder(name: str) -> bool:
    return _LEADERBOARD_ROW.fullmatch(name) is not None


def is_saved_leaderboard(name: str | os.PathLike[str]) -> bool:
    """Whether this names a leaderboard's folder. A model's folder can hold one too, and then counts as the model."""
    folder = named_folder(name)
    with suppress(OSError):
        is_model = any(folder.glob("*config.json")) or is_saved_run(str(name))
        return not is_model and any(_is_of_leaderboard(folder / it) for it in (files.BOARD, files.MODELS))
    return False


def _list_folder(path: Path) -> list[str] | None:
    """The names in a folder, without leftovers. None if it is no folder."""
    if not path.is_dir():
        return None
    return [entry.name for entry in path.iterdir() if not _LEFTOVER.fullmatch(entry.name)]


def _find_input(outputs: Sequence[Path], inputs: Inputs) -> Path | None:
    """The first output that is an input, by whatever link, or a folder above one."""
    if not outputs:
        return None
    paths = [Path(os.path.realpath(each)) for each in inputs if not isinstance(each, int)]
    above = {parent for folder in {path.parent for path in paths} for parent in (folder, *folder.parents)}
    read = _identify([*inputs, *above])
    return next((output for output in outputs if _identify([output]) & read), None)


def _identify(paths: Iterable[Path | int]) -> set[tuple[int, int]]:
    found = set()
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)  # noqa: PTH116
            # Some network mounts number every file 0.
            if status.st_ino:
                found.add((status.st_dev, status.st_ino))
    return found
