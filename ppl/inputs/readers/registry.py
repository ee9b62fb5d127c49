"""The reader of each format, and the checks of a file before it is read."""

from collections.abc import Iterator

from ppl.errors import PplError, option
from ppl.inputs.documents import Place
from ppl.inputs.readers.delimited import read_delimited
from ppl.inputs.readers.json_values import read_json
from ppl.inputs.readers.opening import OpenFile
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.readers.parquet import read_parquet
from ppl.inputs.readers.sniffing import check_start, find_binary_error, settle_rows
from ppl.inputs.readers.text import read_text
from ppl.inputs.readers.tokens import read_tokens
from ppl.inputs.rows import Row

READERS = {
    "text": read_text,
    "jsonl": read_json,
    "json": read_json,
    "csv": read_delimited,
    "tsv": read_delimited,
    "parquet": read_parquet,
    "tokens": read_tokens,
}


def read_file(file: OpenFile, options: ReadOptions) -> Iterator[Row]:
    if options.token_dtype is not None and file.format != "tokens":
        raise PplError(
            f"{option('token_dtype')} is for token files, and {file.name} is read as {file.format}. "
            f"Leave it out, or add {option('format', 'tokens')}."
        )
    if error := find_binary_error(file, options.encoding):
        if file.format != "text" or options.lines:
            raise PplError(f"{file.name}, line 1: {error}")
        # The whole file is one row, which can be skipped like any other.
        return iter([Row(error, Place(file.name, 1), file.name)])
    if options.strict:
        check_start(file, options)
    rows = READERS[file.format](file, options)
    return rows if file.format == "text" else settle_rows(rows, options)
