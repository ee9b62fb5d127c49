"""How large one row may be. Without a limit, a missing quote or line end could fill the memory."""

from ppl.errors import BadRowError, option

ROW_CHARACTERS = 128 << 20
# A whole text file may be larger, since corpora such as WikiText-103 come as one.
TEXT_FILE_BYTES = 1 << 30


def row_too_large_error() -> BadRowError:
    return BadRowError(f"this row is over the limit of {ROW_CHARACTERS:,} characters. Split it.")


def text_file_too_large_error() -> BadRowError:
    return BadRowError(
        f"a text file is one document, and this one is over the limit of {TEXT_FILE_BYTES:,} bytes. "
        f"Split it, or make each line a document with {option('lines', True)}."
    )
