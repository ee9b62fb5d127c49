"""Where a text's words are, and which of its tokens make each."""

from itertools import chain

import numpy as np
import regex

# The scripts that put no spaces between words. Thai, Lao, Khmer and Burmese share a class of line breaking.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}"
_OPENING = r"\p{Ps}\p{Pi}"
_WORD = regex.compile(
    rf"[{_OPENING}]{{0,8}}[{UNSPACED}][[\p{{M}}\p{{Lm}}\p{{P}}]--[{_OPENING}]]*|[^\s{UNSPACED}]+",
    regex.VERSION1,
)


def word_spans(
    text: str, starts: np.ndarray, ends: np.ndarray, spans: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each word's first token, start and end. The tokens, at characters [starts, ends), follow one another.

    No token is split: words that share one are one word. White space goes with the word after it, or with the
    last. Tokens that hold nothing else are a word themselves, so that no loss is left out.
    `spans` has the start and the end of each word, if the user has divided the text.
    """
    if spans is None:
        matches = _WORD.finditer(text, int(starts[0]), int(ends[-1]))
        spans = np.fromiter(chain.from_iterable(match.span() for match in matches), np.int64).reshape(-1, 2)
    if not len(spans):
        return np.zeros(1, int), starts[:1], ends[-1:]
    # The first and the last of those spans that each token belongs to.
    first = np.minimum(np.searchsorted(spans[:, 1], starts, side="right"), len(spans) - 1)
    last = np.maximum(np.searchsorted(spans[:, 0], ends) - 1, first)
    opening = np.flatnonzero(np.append(True, first[1:] > last[:-1]))
    closing = np.append(opening[1:], len(starts)) - 1
    return opening, spans[first[opening], 0], spans[last[closing], 1]
