"""Detects damage to a complete run's tables and to its result.

A table is sealed: its footer holds the SHA-256 of all its other bytes, and digests of the results that it belongs
to. Tables of earlier releases have no seal, so they are checked against themselves and the result's totals.
"""

import hashlib
import json
import math
import os
from base64 import b64decode
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ppl.storage.files import BLOCKS, DOCUMENTS, RESULT, SIDES, TOKENS, read_json, reading

_SEAL, _DIGITS = b"fused-ppl-sha256:", 64
_RESULTS, _ARROW_SCHEMA = b"results", b"ARROW:schema"
_PIECE = 1 << 20


def seal_metadata(results: Iterable[Mapping[str, Any]]) -> dict[bytes, bytes]:
    """For a table's footer, with room for the digest that `seal` fills in."""
    return {_RESULTS: b" ".join(map(_result_digest, results)), b"seal": _SEAL + b"0" * _DIGITS}


def seal(path: Path) -> None:
    with path.open("rb+") as file:
        if (place := _find_seal(file)) is not None:
            _, digest = _digests(file, place)
            file.seek(place)
            file.write(digest)


def read_result(folder: Path, with_tokens: bool = False) -> dict[str, Any]:
    """A complete folder's result.json, once it and the tables have been checked. Missing tables are let pass."""
    figures = read_json(folder / RESULT)
    sides = {folder / side: figures.get(side) for side in SIDES} if SIDES[0] in figures else {folder: figures}
    for side, totals in sides.items():
        for name in (DOCUMENTS, BLOCKS, TOKENS) if with_tokens else (DOCUMENTS, BLOCKS):
            if not (side / name).exists():
                continue
            results = _check_table(side / name, totals)
            # The tokens of an earlier run on the same text stay when a folder is scored afresh.
            if results and name != TOKENS and _result_digest(figures) not in results:
                with reading(folder / RESULT):
                    raise ValueError(f'it is not the result that was saved with "{side / name}"')
    return figures


@contextmanager
def reading_table(path: Path) -> Iterator[IO[bytes]]:
    with reading(path), path.open("rb") as stream:
        try:
            yield stream
        except pa.ArrowException as error:
            raise ValueError(error) from error


def check_footer(file: pq.ParquetFile) -> None:
    """For a file without a checksum. pyarrow saves the schema and the metadata twice, so the two must agree."""
    metadata = dict(file.metadata.metadata or {})
    second = pa.ipc.read_schema(pa.py_buffer(b64decode(metadata.pop(_ARROW_SCHEMA, b""))))
    if not second.equals(file.schema_arrow) or (second.metadata or {}) != metadata:
        raise ValueError("its footer contradicts itself")


def _check_table(path: Path, totals: Any) -> list[bytes]:
    """Returns the digests of the results in its seal, if it has one."""
    with reading_table(path) as stream:
        if (place := _find_seal(stream)) is None:
            _check_unsealed(pq.ParquetFile(stream, pre_buffer=False), path.name, totals)
            return []
        stored, digest = _digests(stream, place)
        if stored != digest:
            raise ValueError("it does not match its checksum")
        return list(pq.read_metadata(stream).metadata[_RESULTS].split())


def _check_unsealed(file: pq.ParquetFile, name: str, totals: Mapping[str, Any]) -> None:
    check_footer(file)
    sums: dict[str, Any] = Counter()
    last = -1
    for batch in file.iter_batches(use_threads=False):
        batch.validate(full=True)
        if name == TOKENS:
            sums.update(nll=-batch["logprob"].to_numpy().sum(), tokens=len(batch))
        else:
            sums.update({column: batch[column].to_numpy().sum() for column in ("nll", "tokens")})
            numbers = batch["index" if name == DOCUMENTS else "block"].to_numpy()
            if (np.diff(numbers, prepend=last) <= 0).any():
                raise ValueError("its rows are out of order")
            last = numbers[-1]
        if "bytes" in batch.schema.names and totals["bytes"] is not None:
            sums.update(bytes=batch["bytes"].to_numpy().sum())
        if name == DOCUMENTS:
            sums.update(documents=len(batch))
            _check_documents(batch)
    for column in {"nll", "tokens", *sums}:
        if not math.isclose(sums[column], float(totals[column]), rel_tol=1e-9 if column == "nll" else 0):
            raise ValueError(f'its "{column}" and that of {RESULT} differ')


def _check_documents(batch: pa.RecordBatch) -> None:
    """A change to one row's loss can vanish in the total, but not beside the row's own perplexity."""
    index, nll, tokens = (batch[column].to_numpy() for column in ("index", "nll", "tokens"))
    perplexity = batch["perplexity"].to_numpy(zero_copy_only=False)
    with np.errstate(all="ignore"):
        agrees = np.allclose(np.exp(nll / tokens), perplexity, rtol=1e-13, atol=0, equal_nan=True)
    if "row" in batch.schema.names:
        # A row's number goes up as the document's does, except within a packed row.
        rows = batch["row"].to_numpy()
        agrees &= (
            0 <= rows[0] <= index[0] and ((np.diff(rows) == np.diff(index)) | (np.diff(rows) == 0)).all()
        )
    if not agrees:
        raise ValueError("its columns contradict each other")


def _result_digest(figures: Mapping[str, Any]) -> bytes:
    """Of the values and not the file, whose line ends git may change."""
    return hashlib.sha256(json.dumps(figures).encode()).hexdigest().encode()


def _find_seal(file: IO[bytes]) -> int | None:
    """Where its digest starts. It is searched for, so that nothing is parsed before it is verified."""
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
