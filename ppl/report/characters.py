"""A user's text, made safe to show, and cut only between whole characters."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

import regex

# Controls, surrogates, and the invisible characters that reorder or hide text. Joiners stay: emoji need them.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f\ud800-\udfff\ufeff\ufff9-\ufffb]"
)
_GRAPHEME = regex.compile(r"\X")
# The most tokens in one coloured cell. A character can have any number of combining marks.
_MOST_IN_CLUSTER = 32
_MOST_IN_NAME = 24
# What a tokenizer decodes part of a character to.
BROKEN = "\ufffd"


def make_printable(text: str, keep: str = "") -> str:
    r"""The text with its control characters spelled out (\n, \x1b, \u202e), but for those in `keep`."""

    def spell(match: re.Match[str]) -> str:
        return match[0] if match[0] in keep else match[0].encode("unicode_escape").decode()

    return _UNPRINTABLE.sub(spell, text)


def escape_formula(text: str) -> str:
    """A cell, with an apostrophe before what a spreadsheet would run. Taking one off undoes it."""
    return "'" * bool(re.match(r"['\s]*[=+\-@]|'*[\t\r]", text)) + text


def shorten(text: str, most: int) -> str:
    """The text, made printable and cut to at most `most` characters."""
    return "".join(_fit_characters(_GRAPHEME.findall(text[: most + 1]), most))


def shorten_from_left(text: str, most: int) -> str:
    return "".join(_fit_characters(_GRAPHEME.findall(text[-most - 1 :])[::-1], most)[::-1])


def _fit_characters(characters: list[str], most: int) -> list[str]:
    """The leading characters that fit, each made printable first so that no escape or emoji is cut in two."""
    spelled = [make_printable(character) for character in characters]
    lengths = list(accumulate(map(len, spelled), initial=0))
    return spelled if lengths[-1] <= most else [*spelled[: bisect_left(lengths, most) - 1], "…"]


def name_token(text: str) -> str:
    """A token's text in quotes, so that its spaces show."""
    if not text or BROKEN in text:
        return "(part of a character)"
    return f'"{shorten(text, _MOST_IN_NAME)}"'


def find_clusters(texts: Sequence[str]) -> list[slice]:
    """Runs of tokens that show as whole characters. A token with no text joins the next one."""
    edges = {match.end() for match in _GRAPHEME.finditer("".join(texts))}
    runs, first, length = [], 0, 0
    for stop, text in enumerate(texts, 1):
        length += len(text)
        if (text and length in edges) or stop - first == _MOST_IN_CLUSTER or stop == len(texts):
            runs.append(slice(first, stop))
            first = stop
    return runs
