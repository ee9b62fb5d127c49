"""Detects damage to a complete run's tables and to its result.

A table is sealed: its footer holds the SHA-256 of all its other bytes, and digests of the results that it belongs
to.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ppl.storage.files import BLOCKS, DOCUMENTS, RESULT, SIDES, TOKENS, TOTALS, read_json, reading
from ppl.storage.migrate import check_unsealed

_SEAL, _DIGITS = b"fused-ppl-sha256:", 64
_RESULTS = b"results"
_PIECE = 1 << 20


def seal_metadata(results: Iterable[Mapping[str, Any]]) -> dict[bytes, bytes]:
    """The metadata for a table's footer, with room for the digest that `seal` fills in."""
    return {_RESULTS: b" ".join(map(_result_digest, results)), b"seal": _SEAL + b"0" * _DIGITS}


def seal(path: Path) -> None:
    with path.open("rb+") as file:
        if (place := _find_seal(file)) is not None:
            _, digest = _digests(file, place)
            file.seek(place)
            file.write(digest)


def read_result(folder: Path, with_tokens: bool = False) -> dict[str, Any]:
    """A complete folder's result.json, once it and the tables have been checked. Missing tables are let pass."""
    result = read_json(folder / RESULT)
    sides = {folder / side: result.get(side) for side in SIDES} if SIDES[0] in result else {folder: result}
    for side, totals in sides.items():
        for name in (DOCUMENTS, BLOCKS, TOTALS, *([TOKENS] if with_tokens else [])):
            if not (side / name).exists():
                continue
            results = _check_table(side / name, totals)
            # The tokens of an earlier run on the same text stay when a folder is scored afresh.
            if results and name != TOKENS and _result_digest(result) not in results:
                with reading(folder / RESULT):
                    raise ValueError(f'it is not the result that was saved with "{side / name}"')
    return result


@contextmanager
def reading_table(path: Path) -> Iterator[IO[bytes]]:
    with reading(path), path.open("rb") as stream:
        try:
            yield stream
        except pa.ArrowException as error:
            raise ValueError(error) from error


def open_table(stream: IO[bytes]) -> pq.ParquetFile:
    """By default pyarrow refuses a footer of over 100 MB, which the totals of half a million files reach."""
    return pq.ParquetFile(stream, pre_buffer=False, thrift_string_size_limit=2**31 - 1)


def _check_table(path: Path, totals: Any) -> list[bytes]:
    """Verify a table, and return the digests of the results in its seal, if it has one."""
    with reading_table(path) as stream:
        if (place := _find_seal(stream)) is None:
            check_unsealed(open_table(stream), path.name, totals)
            return []
        stored, digest = _digests(stream, place)
        if stored != digest:
            raise ValueError("it does not match its checksum")
        return list(open_table(stream).metadata.metadata[_RESULTS].split())


def _result_digest(result: Mapping[str, Any]) -> bytes:
    """A digest of a result's values. The file's own bytes will not do, since git may change its line ends."""
    return hashlib.sha256(json.dumps(result).encode()).hexdigest().encode()


def _find_seal(file: IO[bytes]) -> int | None:
    """Where a seal's digest starts. It is searched for, so that nothing is parsed before it is verified."""
    start = file.seek(max(file.seek(0, os.SEEK_END) - _PIECE, 0))
    found = file.read().rfind(_SEAL)
    return None if found < 0 else start + found + len(_SEAL)


def _digests(file: IO[bytes], place: int) -> tuple[bytes, bytes]:
    """The digest that is stored at this place, and that of all the other bytes."""
    digest = hashlib.sha256()
    file.seek(0)
    for start in range(0, place, _PIECE):
        digest.update(file.read(min(_PIECE, place - start)))
    stored = file.read(_DIGITS)
    digest.update(file.read())
    return stored, digest.hexdigest().encode()
