"""Reads the token files of trainers: NumPy's, llm.c's, Megatron's, and bare arrays such as nanoGPT's."""

import struct
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ppl.errors import BadRowError, option
from ppl.inputs.documents import Place
from ppl.inputs.readers.opening import OpenFile
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.rows import Row
from ppl.inputs.token_streams import Extent, TokenStream

_BARE_DTYPES = {"uint16": "<u2", "uint32": "<u4"}
# llm.c's header is 256 of int32: a magic number, a version, and the count of ids.
_LLM_C_HEADER_BYTES = 1024
_LLM_C_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLM_C_MAGIC = {20240520, 20240522, 20240801}
# Megatron's index begins with a magic word, a version, a dtype's code, and the lengths of its arrays.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_DOCUMENTS_AT_ONCE = 1 << 16


class _Contents(NamedTuple):
    """What a file's header says of it."""

    dtype: np.dtype
    offset: int
    length: int
    # The id at which each document starts, and then the last one's end. None if the file marks no documents.
    edges: Iterator[int] | None = None


def read_tokens(file: OpenFile, options: ReadOptions) -> Iterator[Row]:
    """A row for each document, or for each piece of a long one. A file that marks no documents is one."""
    path, size = file.local, file.seekable_size
    if not isinstance(path, Path) or size is None:
        raise BadRowError(
            "a token file is read where it lies. Save it on a local or mounted disk, uncompressed."
        )
    _check_options(options)
    dtype, offset, length, edges = _read_header(file, path, size, options.token_dtype)
    if options.token_dtype and np.dtype(options.token_dtype).itemsize != dtype.itemsize:
        raise BadRowError(
            f"its header says that its ids are {dtype.name}. Leave out {option('token_dtype')}."
        )
    _check_size("it", size, offset + length * dtype.itemsize)
    position = 0
    file.bytes_read = lambda: position
    for number, (start, stop) in enumerate(pairwise(edges or (0, length)), 1):
        extent = Extent(path, dtype, offset + start * dtype.itemsize, stop - start)
        place = Place(file.name, None if edges is None else number, "row")
        for piece in TokenStream((extent,), extent.length).pieces(is_flat=edges is None):
            position = extent.offset + (piece.start + len(piece.ids)) * dtype.itemsize
            yield Row(piece if piece.is_whole else replace(piece, id=f"ids from {piece.start}"), place)


def _check_options(options: ReadOptions) -> None:
    for name in ("field", "id_field", "prompt_field", "prompt", "chat", "choices"):
        if getattr(options, name):
            raise BadRowError(
                f"{option(name)} needs rows with fields, and this is a token file. Leave it out."
            )
    if options.token_dtype not in (None, *_BARE_DTYPES):
        raise BadRowError(f"{option('token_dtype')} must be uint16 or uint32, not {options.token_dtype!r}.")


def _read_header(file: OpenFile, path: Path, size: int, token_dtype: str | None) -> _Contents:
    start = file.stream.peek(12)[:12]
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return _read_numpy(file)
    if (index := path.with_suffix(".idx")).is_file():
        return _read_megatron(index)
    magic, version, length = struct.unpack("<3I", start.ljust(12, b"\0"))
    if magic not in _LLM_C_MAGIC:
        return _read_bare(path, size, token_dtype)
    if (magic, version) not in _LLM_C_DTYPES:
        raise BadRowError(
            f"this file of llm.c has the magic number {magic} and version {version}, which no shard of tokens has. "
            "Give a training or validation shard."
        )
    return _Contents(np.dtype(_LLM_C_DTYPES[magic, version]), _LLM_C_HEADER_BYTES, length)


def _read_numpy(file: OpenFile) -> _Contents:
    npy = np.lib.format
    is_first_version = npy.read_magic(file.stream) == (1, 0)
    shape, by_column, dtype = (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(
        file.stream
    )
    if dtype.kind not in "iu" or len(shape) not in (1, 2):
        raise BadRowError(
            f"this array has the shape {shape} and the dtype {dtype}. "
            "Save token ids as integers: in one dimension, or with a row for each document."
        )
    if by_column:
        raise BadRowError("this array is stored column by column. Save numpy.ascontiguousarray of it.")
    if len(shape) == 1:
        return _Contents(dtype, file.stream.tell(), shape[0])
    rows, width = shape
    return _Contents(dtype, file.stream.tell(), rows * width, (row * width for row in range(rows + 1)))


def _read_bare(path: Path, size: int, token_dtype: str | None) -> _Contents:
    if token_dtype is None:
        raise BadRowError(
            f"it has no header and no .idx file beside it. If it holds token ids, give their type with "
            f"{option('token_dtype', 'uint16')} or uint32. If not, name its format with {option('format')}."
        )
    dtype = np.dtype(_BARE_DTYPES[token_dtype])
    if size % dtype.itemsize:
        raise BadRowError(
            f"its {size:,} bytes are no whole number of {token_dtype} ids. Check that it is whole, and "
            f"{option('token_dtype')}."
        )
    # Too narrow a type gives ids within the vocabulary, so nothing else would show it. No vocabulary has 2²⁰ ids.
    sample = np.fromfile(path, dtype, min(size // dtype.itemsize, 4096))
    if len(sample) >= 16 and sample[1::2].max() < (16 if dtype.itemsize == 2 else 1) <= np.median(
        sample[::2]
    ):
        remedy = f"Use {option('token_dtype', 'uint32')}." if dtype.itemsize == 2 else "Save them as uint32."
        raise BadRowError(
            f"every second id is 0 or nearly so, as when ids are wider than {token_dtype}. {remedy}"
        )
    return _Contents(dtype, 0, size // dtype.itemsize)


def _read_megatron(index: Path) -> _Contents:
    with index.open("rb") as file:
        header = file.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\0")
    magic, version, code, sequences, bounds = _MEGATRON_HEADER.unpack(header)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_DTYPES:
        raise BadRowError(
            f"{index.name} is not Megatron's index of token ids. Check that it is whole, or move it away."
        )
    _check_size(index.name, index.stat().st_size, len(header) + 12 * sequences + 8 * bounds)
    # The length and the first byte of each sequence, and then the sequences at which documents start and end.
    lengths = Extent(index, np.dtype("<i4"), len(header), sequences)
    pointers = Extent(index, np.dtype("<i8"), lengths.offset + 4 * sequences, sequences)
    documents = Extent(index, np.dtype("<i8"), pointers.offset + 8 * sequences, bounds)
    dtype = np.dtype(_MEGATRON_DTYPES[code])
    damaged = BadRowError(f"{index.name} is damaged: its documents do not lie end to end. Write it again.")

    def read_edges(first: int, stop: int) -> np.ndarray:
        """The id at which each of these sequences starts, and then the last one's end."""
        starts, sizes = pointers.read(first, stop), lengths.read(first, stop)
        edges = starts[0] // dtype.itemsize + np.append(0, sizes.cumsum())
        if (sizes < 0).any() or (edges[:-1] * dtype.itemsize != starts).any():
            raise damaged
        return edges

    def find_edges() -> Iterator[int]:
        yield 0
        sequence = end = 0
        # If its writer never ended a document, each sequence is one.
        count = bounds if bounds > 1 else sequences + 1
        for first in range(1, count, _DOCUMENTS_AT_ONCE):
            stop = min(first + _DOCUMENTS_AT_ONCE, count)
            ends = documents.read(first, stop) if bounds > 1 else np.arange(first, stop)
            if (np.diff(ends, prepend=sequence, append=sequences) < 0).any():
                raise damaged
            edges = read_edges(sequence, ends[-1]) if ends[-1] > sequence else np.array([end])
            if edges[0] != end:
                raise damaged
            yield from edges[ends - sequence].tolist()
            sequence, end = ends[-1], edges[-1]
        if sequence < sequences:
            raise damaged

    return _Contents(
        dtype, 0, int(read_edges(sequences - 1, sequences)[-1]) if sequences else 0, find_edges()
    )


def _check_size(name: str, size: int, expected: int) -> None:
    if size != expected:
        cause = "is cut off" if size < expected else "is too long"
        raise BadRowError(
            f"{name} {cause}: it has {size:,} bytes, and should have {expected:,}. Copy or write it again."
        )
