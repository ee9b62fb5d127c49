"""Checks that refuse an input which could be read as asked, but was probably meant otherwise."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from ppl.errors import BadRowError, PplError, option, warn
from ppl.inputs.answers import answer_rows
from ppl.inputs.fields import WRITTEN_MESSAGES, fold_name
from ppl.inputs.joins import refuse_glued_words
from ppl.inputs.readers.delimited import SEPARATORS
from ppl.inputs.readers.opening import PARQUET_START, START_BYTES, OpenFile
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.readers.text import BYTE_ORDER_MARK
from ppl.inputs.rows import Row
from ppl.inputs.word_rows import join_words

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
_CONTROL = re.compile("[\0-\x08\x0e-\x1a]")
_WEB_PAGE = re.compile(r"\s*<(!doctype )?html", re.IGNORECASE)
# Under most other suffixes, a web page is a template or a source file.
_NEVER_A_PAGE = ("", ".txt", ".text", ".raw", ".md")


def find_binary_error(file: OpenFile, encoding: str) -> BadRowError | None:
    """Return the error for a file that is no text, though its bytes may decode."""
    start = file.start()
    if start.startswith(PARQUET_START):
        return BadRowError(f"this is a Parquet file. Read it with {option('format', 'parquet')}.")
    text = start.decode(encoding, "replace")
    # A text may hold a few control characters, but not a first line full of them. A tiny line runs on to the next.
    line = text[:4] + text[4:].partition("\n")[0]
    is_garbled = 4 * len(_CONTROL.findall(line)) > len(line)
    is_noise = _CONTROL.search(text.replace("\0", "")) and "\ufffd" in start.decode(errors="replace")[:-1]
    if start.startswith((b"PK\3\4", b"%PDF-")) or ("\0" in text and (is_garbled or is_noise)):
        return BadRowError(
            f"this looks like a binary file, and not like {encoding} text. Unpack it, or save it as text or "
            f"Parquet. If it is text, name its encoding with {option('encoding')}."
        )
    return None


def check_start(file: OpenFile, options: ReadOptions) -> None:
    """Refuse a text file that begins like a table, like JSON or like a web page."""
    start = file.start()
    suffix = PurePosixPath(file.name).suffix.lower()
    if file.format != "text" or options.format is not None or suffix == ".ipynb":
        return
    text = start.decode(options.encoding, "replace").removeprefix(BYTE_ORDER_MARK)
    text = io.StringIO(text, newline=None).read()
    as_text = f"To score it as plain text, use {option('format', 'text')}."
    if format := _guess_table_format(file.name, text, is_cut=len(start) == START_BYTES):
        raise PplError(
            f"{file.name} looks like {format}. To score its rows, use {option('format', format)}. {as_text}"
        )
    if suffix in _NEVER_A_PAGE and _WEB_PAGE.match(text):
        raise PplError(f"{file.name} looks like a web page, such as a failed download leaves. {as_text}")


def _guess_table_format(name: str, text: str, is_cut: bool) -> str | None:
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
    names = [fold_name(cell) for at, cell in enumerate(first) if any(first[at:])]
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


def settle_rows(rows: Iterator[Row], options: ReadOptions) -> Iterator[Row]:
    """Decide what only a table's rows together can show. Each file is decided by itself."""
    if options.choices:
        return answer_rows(rows, options.answers_from)
    if options.join_by:
        return join_words(rows, options)
    if options.chat or not options.strict:
        return rows
    rows = _refuse_written_chats(rows, options)
    return refuse_glued_words(rows) if options.prompt_parts and options.separator is None else rows


def _refuse_written_chats(rows: Iterator[Row], options: ReadOptions) -> Iterator[Row]:
    """Refuse a column of chats saved as strings, if its first text is one. A later one is an ordinary text."""
    is_undecided = options.field != "text"
    for row in rows:
        content = row.content
        texts = (content.get("prompt"), content.get("completion")) if type(content) is dict else (content,)
        if any(type(text) is str and WRITTEN_MESSAGES.match(text) for text in texts):
            if is_undecided:
                raise PplError(
                    f"{row.where}: this row holds a chat's messages as a string. Score them with "
                    f"{option('chat', True)}, and {option('field')} if need be. To score the string as it is, "
                    f'name its field "text" and use {option("field", "text")}.'
                )
            warn(f"{row.place.file}: texts that spell out a chat's messages are scored as plain text.")
        is_undecided = is_undecided and (isinstance(content, BadRowError) or not any(texts))
        yield row
