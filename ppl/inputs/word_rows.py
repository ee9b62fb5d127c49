"""Tables with a word in each row, such as reading times come in."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import chain, groupby, islice, pairwise
from operator import itemgetter
from typing import Any

from ppl.errors import BadRowError, PplError, option, without_warnings
from ppl.inputs.documents import WordRow
from ppl.inputs.joins import ROWS_SAMPLED, TAKES_NO_SPACE, pick_separator
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.rows import Row, Source

_FEWEST_ROWS_JUDGED, _FEWEST_WORDS_JUDGED = 50, 6


def join_words(rows: Iterator[Row], options: ReadOptions) -> Iterator[Row]:
    """Make one row of each run of neighbours that have the same value in `join_by`."""
    rows = map(_check_row, rows)
    sample = list(islice(rows, ROWS_SAMPLED))
    _check_order(sample, str(options.join_by))
    for value, members in groupby(chain(sample, rows), lambda row: row.content["value"]):
        first, *later = members
        if _is_repeated([row.content for row in (first, *later) if row.content["word"]]):
            raise PplError(
                f"{first.where}: the words of this text are one sequence repeated, as if several readers had read it "
                f"in turn, and each copy would give the next away. Keep one row for each word, or give "
                f"{option('join_by')} a field that differs for each reader and text."
            )
        pieces, word_rows, size, previous = [], [], 0, ""
        for row in (first, *later):
            word = row.content["word"]
            pieces.append(
                (pick_separator(previous, word, options.separator) if previous and word else "") + word
            )
            size, previous = size + len(pieces[-1]), word or previous
            word_rows.append(WordRow(row.content["cells"], size - len(word), size))
        yield replace(
            first, content={"text": "".join(pieces), "rows": tuple(word_rows)}, id=first.id or value
        )


def _check_row(row: Row) -> Row:
    if isinstance(row.content, BadRowError) or row.kind != "words":
        # Skipping it would change the context of every later word.
        raise PplError(f"{row.where}: {row.content or 'this row is null.'}")
    return row


def _check_order(rows: list[Row], field: str) -> None:
    """Refuse a table in which few rows go on with the text of the row before."""
    pairs = pairwise(row.content for row in rows)
    steps = sum(one["value"] == other["value"] and one["word"] != other["word"] for one, other in pairs)
    if len(rows) >= _FEWEST_ROWS_JUDGED and 4 * steps < len(rows):
        raise PplError(
            f'{rows[0].place.file}: most rows repeat the word before them, or have another value in "{field}", so '
            "they do not spell out a text. Sort the rows into reading order, with one row for each word of a text, "
            f"and give {option('join_by')} the field that names the text."
        )


def _is_repeated(rows: list[dict[str, Any]]) -> bool:
    """Tell whether a whole text is copies of one sequence. A refrain has other words around it."""
    words = [row["word"] for row in rows]
    if len(words) < _FEWEST_WORDS_JUDGED or len(set(words)) == 1:
        return False
    if any(words[at:] == words[:-at] for at in range(2, len(words) // 2 + 1) if len(words) % at == 0):
        return True
    # A reader's copy may lack some words. The column that names the readers then shows where each begins.
    for column in rows[0]["cells"]:
        runs = groupby(((str(row["cells"].get(column)), row["word"]) for row in rows), itemgetter(0))
        first, *others = ([word for _, word in run] for _, run in runs)
        if len(first) > 2 and others and all(_is_copy(first, other) for other in others):
            return True
    return False


def _is_copy(words: list[str], other: list[str]) -> bool:
    matcher = SequenceMatcher(None, words, other, autojunk=False)
    return matcher.quick_ratio() > 0.7 and all(tag != "replace" for tag, *_ in matcher.get_opcodes())


def list_joined_columns(source: Source) -> list[str]:
    """The columns of the first text's rows, if the source has joined them and can be read again."""
    with without_warnings():
        first = None if _has_a_pipe(source) else next(source.rows(), None)
    rows = first.content["rows"] if first and first.kind == "words" else ()
    return list(dict.fromkeys(name for row in rows for name in row.cells))


def _has_a_pipe(source: Source) -> bool:
    return any(size is None for _, size in source.files)


def refuse_single_words(source: Source) -> Source:
    """Refuse a table of single words. Returns the same rows, even if they can be read only once."""
    if source.join or not source.reading:
        return source
    is_pipe = _has_a_pipe(source)
    rows, seen, single, longer = source.rows(), [], 0, 0
    # A second reading gives the warnings again.
    with nullcontext() if is_pipe else without_warnings():
        for row in islice(rows, ROWS_SAMPLED):
            seen.append(row)
            if isinstance(row.content, BadRowError) or not row.content:
                continue
            is_cell = row.fields and isinstance(row.content, str)
            is_word = bool(is_cell) and not TAKES_NO_SPACE.search(row.content.strip())
            single, longer = single + is_word, longer + (not is_word)
            if not is_cell or longer > max(single, 5):
                break
    if single > 9 * longer:
        raise PplError(
            f"{seen[0].place.file}: nearly every text is one word, which would be scored with no context. To "
            f"read neighbouring rows as one text, give {option('join_by')} the field that names their text. To score "
            f"isolated words, put each on a line of a text file, and use {option('lines', True)}."
        )
    return replace(source, rows=lambda: chain(seen, rows)) if is_pipe else source
