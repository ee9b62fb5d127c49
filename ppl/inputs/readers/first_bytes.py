"""Checks a file's first bytes against the format and the encoding that it is about to be read in."""

import codecs
import re

from ppl.errors import BadRowError, option
from ppl.inputs.readers.decoding import BYTE_ORDER_MARK, is_wide
from ppl.inputs.readers.opening import PARQUET_START

_WIDE_CODECS = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")


def not_text(start: bytes, encoding: str) -> BadRowError | None:
    """The error for a file that is not text in this encoding, where its start shows that."""
    named = codecs.lookup(encoding).name
    if start.startswith(PARQUET_START):
        return BadRowError(f"this is a Parquet file. Read it with {option('format', 'parquet')}.")
    is_utf8 = "\ufffd" not in start.decode(errors="replace")[:-1]
    if marked := marked_codec(start):
        actual = marked.removesuffix("-le").removesuffix("-be")
        fits = named.removesuffix("-sig") in (actual, marked)
    else:
        # UTF-8 may hold a zero byte too, but only UTF-8 has the letters of a word side by side.
        actual = named if is_utf8 and re.search(b"[a-z]{3}", start) else _wide_codec(start) or named
        fits = actual == named
    if not fits:
        return BadRowError(f"this file is {actual}, not {encoding}. Use {option('encoding', actual)}.")
    has_controls = b"\0" in start and re.search(b"[\x01-\x08\x0e-\x1a]", start)
    is_binary = has_controls and not is_utf8 and not is_wide(named)
    if is_binary or start.startswith((b"PK\3\4", b"%PDF-")):
        return BadRowError("this looks like a binary file. Unpack it, or save it as UTF-8 text or Parquet.")
    return None


def marked_codec(start: bytes) -> str | None:
    """The codec whose byte-order mark these bytes begin with, if they do."""
    # UTF-32 is tried before UTF-16, since its mark begins with that of UTF-16.
    found = (
        name for name in ("utf-8", *reversed(_WIDE_CODECS)) if start.startswith(BYTE_ORDER_MARK.encode(name))
    )
    return next(found, None)


def _wide_codec(start: bytes) -> str | None:
    """UTF-16 or UTF-32 without a byte-order mark. Each ASCII character then has a zero byte beside it."""

    def ascii_share(codec: str) -> float:
        text = start.decode(codec, "replace")
        return len(re.findall("[ -~\n]", text)) / len(text)

    if not re.match(rb"[^\n]*\n?\0", start):
        return None
    best = max(_WIDE_CODECS, key=ascii_share)
    return best if ascii_share(best) > 0.1 else None
