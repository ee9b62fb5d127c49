"""Refuses a file that can be read as asked, but whose start shows that it was probably meant otherwise."""

import codecs
import csv
import io
import re
from pathlib import PurePosixPath

from ppl.errors import PplError, option
from ppl.inputs.readers.decoding import BYTE_ORDER_MARK
from ppl.inputs.readers.fields import folded
from ppl.inputs.readers.header import SEPARATORS
from ppl.inputs.readers.opening import START_BYTES, OpenFile
from ppl.inputs.readers.options import ReadOptions

_STRING = r'"(\\.|[^"\\\n])*'
# Any of these may be cut short by the end of the sample.
_JSON_STARTS = {
    "jsonl": re.compile(
        rf'\s*(\{{ *{_STRING}" *:.*([]}}{{[,]\s*\n|\Z)|\[\d+, ?\d[\d, ]*(\]\s*(\n\[|\Z)|\Z))'
    ),
    "json": re.compile(rf'\s*((\[\s*\{{|\{{ *\n)\s*{_STRING}"\s*:|\[\s*{_STRING}("\s*,\s*"|("\s*\]\s*)?\Z))'),
}
# A table of one column shows only in its name, as in a.csv.txt or a.tsv-00001.
_RENAMED_TABLE = re.compile(r"\.([ct]sv)[._-](txt|bak|old|orig|tmp|part|\d)[^/]*$", re.IGNORECASE)
_COLUMN_NAME = re.compile(r"[A-Za-z_][\w.:-]*( [\w.-]+){0,2}")
_TITLE_ROWS = 4
_WEB_PAGE = re.compile(r"\s*<(!doctype )?html", re.IGNORECASE)
# Under most other suffixes, a web page is a template or a source file.
_NEVER_A_PAGE = ("", ".txt", ".text", ".raw", ".md")


def check_start(file: OpenFile, options: ReadOptions) -> None:
    start = file.start()
    if _is_utf8_instead(start, options.encoding):
        raise PplError(
            f"{file.name} looks like UTF-8, which {options.encoding} would garble. Leave out "
            f"{option('encoding')}. If it is {options.encoding} all the same, save it as UTF-8."
        )
    suffix = PurePosixPath(file.name).suffix.lower()
    if file.format != "text" or options.format is not None or suffix == ".ipynb":
        return
    text = start.decode(options.encoding, "replace").removeprefix(BYTE_ORDER_MARK)
    text = io.StringIO(text, newline=None).read()
    as_text = f"To score it as plain text, use {option('format', 'text')}."
    if format := _format_of_rows(file.name, text, is_cut=len(start) == START_BYTES):
        raise PplError(
            f"{file.name} looks like {format}. To score its rows, use {option('format', format)}. {as_text}"
        )
    if suffix in _NEVER_A_PAGE and _WEB_PAGE.match(text):
        raise PplError(f"{file.name} looks like a web page, such as a failed download leaves. {as_text}")


def _is_utf8_instead(start: bytes, encoding: str) -> bool:
    if codecs.lookup(encoding).name.startswith("utf"):
        return False
    text = start.decode("utf-8-sig", "replace")
    sound, broken = len(re.findall("[^\0-\x7f\ufffd]", text)), text.count("\ufffd")
    # In the encodings of East Asia, a few characters can be valid UTF-8 by chance.
    by_chance = 8 if "中".encode(encoding, "ignore") else 0
    return sound > 2 * broken + by_chance


def _format_of_rows(name: str, text: str, is_cut: bool) -> str | None:
    for format, pattern in _JSON_STARTS.items():
        if pattern.match(text):
            return format
    for separator in SEPARATORS:
        rows = [
            cells for cells in csv.reader(io.StringIO(text), delimiter=separator) if "".join(cells).strip()
        ]
        rows = rows[:-1] if is_cut else rows
        if any(_is_table(rows[at:], separator, at == 0) for at in range(min(len(rows), _TITLE_ROWS + 1))):
            return "tsv" if separator == "\t" else "csv"
    return found[1].lower() if (found := _RENAMED_TABLE.search(name)) else None


def _is_table(rows: list[list[str]], separator: str, is_at_top: bool) -> bool:
    """Whether these rows are a table from the first of them on. Lines of prose and code are not as regular."""
    first, *below = rows
    names = [folded(cell) for at, cell in enumerate(first) if any(first[at:])]
    # pandas gives its index no name. Indented code, and a table in Markdown, have no such index.
    is_indented = not all(cells[0].strip() for cells in below or rows)
    if len(names) < 2 or (is_indented and not names[0]):
        return False
    is_regular = sum(len(names) <= len(cells) <= len(first) for cells in below) > 0.8 * len(below)
    if not all(map(_COLUMN_NAME.fullmatch, names if names[0] else names[1:])):
        # Only tabs show a table that has no header.
        return separator == "\t" and is_at_top and is_regular and len(below) > 1 and not is_indented
    is_padded = first[1].startswith(" ")
    if "text" in names or "id" in names:
        return is_regular or (is_at_top and not is_padded)
    return is_regular and not is_padded and (is_at_top or len(below) > 2)
