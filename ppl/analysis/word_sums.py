"""From the token table to each word's log-probability."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, pairwise

import numpy as np

from ppl.analysis.sums import Sums
from ppl.core.word_spans import word_spans
from ppl.inputs.documents import Document
from ppl.results.tokens import WordScore
from ppl.scoring.run import Run
from ppl.scoring.token_table import TokenTable

COLUMNS = ("offset", "token")


class WordSums:
    """Adds up the tokens of a document into its words."""

    def __init__(self, run: Run) -> None:
        self._run = run
        # Of the tokens that were put after the texts, which are no part of any word.
        self.added = Sums()
        # How many of a table's rows had a token in common with a neighbour.
        self.inseparable = 0

    def rows(self, document: Document, tokens: TokenTable | None) -> Iterator[WordScore]:
        """A score for each of the rows that the document was joined from."""
        words = {(it.start, it.end): it for it in self.words(document, tokens)} if tokens else {}
        text, first = document.text.decode(), min(words, default=(math.inf,))[0]
        for cells, start, end in document.word_rows:
            if word := words.get((start, end)):
                yield replace(word, row=cells)
            else:
                self.inseparable += first <= start < end
                yield WordScore(document.index, text[start:end], start, end, math.nan, 0, document.id, cells)

    def words(self, document: Document, rows: TokenTable) -> Iterator[WordScore]:
        lacks_first = document.kind == "text" and self._run.rules.bos == "never"
        if lacks_first:
            rows = _with_first_token(rows)
        has_added = self._run.rules.reads_last_token and document.kind != "chat"
        own = rows.take(slice(len(rows) - has_added))
        text, is_special = document.text.decode(), self._are_special(document, own)
        starts, ends = _in_characters(document.text, own)
        if document.word_rows:
            spans = np.array([(row.start, row.end) for row in document.word_rows if row.start < row.end])
            stretches = [(0, *word_spans(text, starts, ends, spans))]
        else:
            stretches = [
                (first, *word_spans(text, starts[first:stop], ends[first:stop]))
                for first, stop in _stretches(document.text, own, is_special)
            ]
        firsts, word_starts, word_ends = np.hstack(
            [(at + opening, *span) for at, opening, *span in stretches]
        )
        edges, logprobs = np.append(firsts, len(own)), 0.0 - np.add.reduceat(own["nll"], firsts)
        if has_added:
            self.added += Sums(nll=float(rows["nll"][-1]), tokens=1)
        if "word_start_mass" in rows:
            may_go_on = has_added and not text[-1].isspace() and not is_special[-1] and own["bytes"][-1] > 0
            logprobs = self._corrected(logprobs, edges, rows, may_go_on)
        columns = (column.tolist() for column in (word_starts, word_ends, logprobs, np.diff(edges)))
        for start, end, logprob, tokens in islice(zip(*columns, strict=True), lacks_first, None):
            yield WordScore(document.index, text[start:end], start, end, logprob, tokens, document.id)

    def _corrected(
        self, logprobs: np.ndarray, edges: np.ndarray, rows: TokenTable, may_go_on: bool
    ) -> np.ndarray:
        """Move the probability that a new word starts from that word to the one before, whose end it predicts.

        `edges` has each word's first row, and then the row after the last word. `may_go_on` says that the text
        ends in a word, which the model could have made longer.
        """
        firsts = edges[:-1]
        is_marked = self._run.word_starts[rows["token"][firsts]]
        # No word comes before a text's first.
        is_marked &= (rows["position"][firsts] > 0) & (rows["offset"][firsts] > 0)
        taken = np.where(is_marked, rows["word_start_mass"][firsts], 0.0)
        follows = rows["position"][firsts[1:]] == rows["position"][firsts[1:] - 1] + 1
        given = np.append(
            np.where(follows, taken[1:], 0.0), rows["word_start_mass"][-1] if may_go_on else 0.0
        )
        # A word of probability 0 keeps it, and rounding lifts none above 1.
        return np.minimum(logprobs + given - np.where(np.isfinite(logprobs), taken, 0.0), 0.0)

    def _are_special(self, document: Document, rows: TokenTable) -> np.ndarray:
        """The special tokens that the text spells out. One that stands for an unknown character is not among them."""
        spellings = self._run.tokenizer.for_text.special_tokens
        are_special = np.zeros(len(rows), bool)
        for at, token in enumerate(rows["token"].tolist()):
            if token in spellings:
                start = rows["offset"][at]
                are_special[at] = (
                    spellings[token].encode() in document.text[start : start + rows["bytes"][at]]
                )
        return are_special


def _with_first_token(rows: TokenTable) -> TokenTable:
    """Add a row for the text's unscored first token, which shows where the first word ends."""
    rows = rows.take(np.append(0, np.arange(len(rows))))
    rows["bytes"][0] = rows["offset"][0]
    rows["position"][0] = rows["offset"][0] = 0
    return rows


def _stretches(text: bytes, rows: TokenTable, is_special: np.ndarray) -> Iterator[tuple[int, int]]:
    """The ranges of rows that no word reaches out of. They end at special tokens, and at tokens that are not scored."""
    is_apart = np.diff(rows["position"]) > 1
    firsts = (np.flatnonzero(is_apart | is_special[1:] | is_special[:-1]) + 1).tolist()
    ends = rows["offset"] + rows["bytes"]
    # White space alone, such as the line break after a chat's turn, stays with the word before it.
    kept = (
        first
        for first, stop in pairwise([*firsts, len(rows)])
        if is_apart[first - 1] or text[rows["offset"][first] : ends[stop - 1]].strip()
    )
    return pairwise([0, *kept, len(rows)])


def _in_characters(text: bytes, rows: TokenTable) -> tuple[np.ndarray, np.ndarray]:
    """Where each token starts and ends. One that holds a part of a character reaches over all of it."""
    continuations = np.flatnonzero((np.frombuffer(text, np.uint8) & 0xC0) == 0x80)
    starts, ends = rows["offset"], rows["offset"] + rows["bytes"]
    return starts - np.searchsorted(continuations, starts, side="right"), ends - np.searchsorted(
        continuations, ends
    )
