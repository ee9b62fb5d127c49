"""What stands between two texts that a row saves apart, such as a prompt and its completion."""

from collections.abc import Iterator

import regex

from ppl.core.word_spans import UNSPACED
from ppl.errors import PplError, option
from ppl.inputs.rows import Row

# How many rows of a file are looked at to decide something for all of them.
ROWS_SAMPLED = 1000
# No space goes beside white space, a script without spaces, or the full-width punctuation of such a script.
TAKES_NO_SPACE = regex.compile(rf"[\s{UNSPACED}\u3000-\u30ff\uff01-\uff9f]")
_TWO_LETTERS = regex.compile(r"[\p{L}\p{M}]\p{L}")


def pick_separator(before: str, after: str, given: str | None) -> str:
    if given is not None:
        return given
    return " " if before and after and not TAKES_NO_SPACE.search(before[-1] + after[0]) else ""


def refuse_glued_words(rows: Iterator[Row]) -> Iterator[Row]:
    """Refuse a file in most of whose rows the prompt's last word runs into the completion's first."""
    held: list[Row] = []
    count, glued, example = 0, 0, ""
    for row in rows:
        if row.kind == "completion":
            prompt, completion = row.content["prompt"] or "", row.content["completion"] or ""
            join = prompt[-1:] + completion[:1]
            count += 1
            if _TWO_LETTERS.match(join) and not TAKES_NO_SPACE.search(join):
                glued += 1
                example = example or f"{row.where}: {prompt[-20:]!r} and {completion[:20]!r}"
        if 2 * glued <= count:
            yield from (*held, row)
            held.clear()
        elif len(held) < ROWS_SAMPLED:
            held.append(row)
        else:
            break
    if held:
        raise PplError(
            f"{example} would be joined into one word, as in most of this file's rows. To put a space between a "
            f"prompt and its completion, use {option('separator', ' ')}. To join them as they are, use "
            f"{option('separator', '')}."
        )
