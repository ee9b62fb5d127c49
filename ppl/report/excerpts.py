"""Parts of documents with their tokens' figures, as they are kept during a run and spelled after it."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ppl.analysis.gaps import place_of
from ppl.core.intervals import BYTES_PER_ID
from ppl.core.utf8 import character_start
from ppl.inputs.documents import Document
from ppl.report.characters import BROKEN, token_name
from ppl.report.wording import document_name
from ppl.scoring.token_table import TokenTable
from ppl.tokenizing.tokenizer import TextTokenizer

# Documents are cut into stretches of this size. A passage is the tokens that start in one of them.
PASSAGE_BYTES = 512
# The text that is kept on both sides of a passage.
MARGIN_BYTES = 128
# Fewer tokens than this can be easy or costly by chance.
LEAST_TOKENS = 24
_LONGEST_DECODED_TOKEN = 64
_MOST_DECODED_TOGETHER = 16
_FIGURES = ("position", "nll", "rank", "argmax", "kl")


@dataclass(frozen=True)
class Excerpt:
    """A stretch of a document. Each row's `start` and `stop` are bytes of it; a token id counts as four.

    The model read the bytes from `read_from` before a row.
    """

    document: int
    name: str
    text: bytes
    ids: np.ndarray | None
    rows: TokenTable
    # Whether the document goes on before it, and after it.
    is_cut: tuple[bool, bool]

    @classmethod
    def of(cls, document: Document, rows: TokenTable, start: int, stop: int, bos: int | None) -> "Excerpt":
        """A copy of these bytes, so that the document can be freed."""
        start, stop = (character_start(document.text, at) for at in (max(start, 0), min(stop, document.size)))
        sizes, ids, origin = rows["bytes"], None, start
        if document.ids is not None:
            ids = document.ids[start // BYTES_PER_ID : stop // BYTES_PER_ID].copy()
            # The offsets do not count a leading BOS, which served as the prefix.
            origin -= BYTES_PER_ID * int(document.ids[0] == bos)
            sizes = np.full_like(sizes, BYTES_PER_ID)
        columns = {name: rows[name].copy() for name in _FIGURES if name in rows}
        places = {"start": rows["offset"], "stop": rows["offset"] + sizes, "read_from": rows["window_offset"]}
        columns |= {name: (place - origin).clip(0, stop - start) for name, place in places.items()}
        columns["read_from"] *= rows["window_offset"] > 0
        columns["short_context"] = rows.short_contexts()
        name = document_name(document.index, document.id, place_of(document))
        is_cut = start > 0, stop < document.size
        return cls(document.index, name, document.text[start:stop], ids, TokenTable(columns), is_cut)

    def take(self, rows: np.ndarray | slice) -> "Excerpt":
        return replace(self, rows=self.rows.take(rows))

    def joined(self, other: "Excerpt") -> "Excerpt":
        """The same stretch, with the rows of both."""
        rows = TokenTable.concatenate([self.rows, other.rows])
        return replace(self, rows=rows.take(np.argsort(rows["position"])))


class Speller:
    """Gives token ids their text, or their number where there is no tokenizer."""

    def __init__(self, tokenizer: TextTokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._text = cache(
            lambda id: tokenizer.token_text(id)[:_LONGEST_DECODED_TOKEN] if tokenizer else f"⟨{id}⟩"
        )

    def spelled(self, excerpt: Excerpt) -> Excerpt:
        """One model's excerpt with each row's `first_choice` by name, and with text in place of token ids."""
        names = [token_name(self._text(id)) for id in excerpt.rows["argmax"].tolist()]
        text, columns = excerpt.text, excerpt.rows.columns | {"first_choice": np.array(names, object)}
        if excerpt.ids is not None:
            texts = [text.encode(errors="replace") for text in self._texts_of(excerpt.ids.tolist())]
            text, edges = b"".join(texts), np.cumsum([0, *map(len, texts)])
            columns |= {name: edges[columns[name] // BYTES_PER_ID] for name in ("start", "stop", "read_from")}
        return replace(excerpt, text=text, ids=None, rows=TokenTable(columns))

    def _texts_of(self, ids: list[int]) -> list[str]:
        """Where several tokens make one character, the last of them gets it and the others get no text."""
        texts = [self._text(id) for id in ids]
        first = 0
        for stop, text in enumerate(texts.copy(), 1):
            if BROKEN in text and self._tokenizer is not None:
                together = self._tokenizer.hf.decode(ids[first:stop], clean_up_tokenization_spaces=False)
                if together.endswith(BROKEN) and stop - first < _MOST_DECODED_TOGETHER:
                    continue
                texts[first:stop] = [""] * (stop - first - 1) + [together]
            first = stop
        return texts
