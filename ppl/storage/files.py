"""Files that appear whole or not at all."""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from ppl.errors import PplError, option

RESULT = "result.json"
MANIFEST = "run.json"
DOCUMENTS = "documents.parquet"
BLOCKS = "blocks.parquet"
TOKENS = "tokens.parquet"
TOTALS = "totals.parquet"
PARTS = "parts"
REFERENCE = "reference"
# Where a comparison keeps each model's own run.
SIDES = ("base", "other")
# Where a leaderboard keeps its references, and its comparisons.
BASE, BASE_ON_EVERY_BYTE, MODELS = "base", "base-every-byte", "models"
# Its list of rows, what it knows of each model's files, and what it keeps of a base that has no reference.
BOARD, SOURCE, BASELINE = "board.json", "source.json", "baseline.json"

_temporary: set[Path] = set()


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            advice = (
                "The disk is full or at its limit. Free some space, and run the same command again to resume."
            )
        else:
            advice = f"Give {option('out')} a folder that you can write in."
        raise PplError(f'Cannot write in "{folder}": {error.strerror or error}. {advice}') from error


@contextmanager
def temporary(path: Path) -> Iterator[Path]:
    """Delete this file or folder when the block ends, or when `remove_temporary` is called."""
    _temporary.add(path)
    try:
        yield path
    finally:
        _remove(path)


def remove_temporary() -> None:
    """Delete all temporary files now, for a process that must exit before its blocks have ended."""
    for path in list(_temporary):
        _remove(path)


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()
    _temporary.discard(path)


def draft_in(scratch: Path) -> Path:
    return scratch / f".{uuid.uuid4().hex}.draft"


@contextmanager
def replacing(path: Path, scratch: Path) -> Iterator[BinaryIO]:
    """Write a draft in `scratch`, and rename it to `path` once it is whole."""
    with temporary(draft_in(scratch)) as draft:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


@contextmanager
def atomic(path: Path, scratch: Path) -> Iterator[BinaryIO]:
    """`replacing`, for a file of a run folder."""
    with writing_in(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, scratch) as file:
            yield file


def write_json(path: Path, value: Any, scratch: Path) -> None:
    with atomic(path, scratch) as file:
        file.write(json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise PplError(
            f'"{path}" is missing or damaged ({error}). Restore it, or score again into another folder.'
        ) from error


def checksum(path: Path) -> str | None:
    """The file's SHA-256, or None if it cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return dict(json.loads(path.read_bytes()))
