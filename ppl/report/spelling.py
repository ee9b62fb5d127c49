"""Token ids as text that can be read."""

from dataclasses import replace

import numpy as np

from ppl.core.intervals import BYTES_PER_ID
from ppl.report.characters import BROKEN, token_name
from ppl.report.excerpts import Excerpt
from ppl.scoring.figures import Figures
from ppl.tokenizing.encoder import Encoder

_MOST_IN_TOKEN = 64
_MOST_DECODED_TOGETHER = 16


class Speller:
    """Gives token ids their text, or their number where there is no tokenizer."""

    def __init__(self, encoder: Encoder | None) -> None:
        self._encoder = encoder
        self._texts: dict[int, str] = {}

    def name(self, id: int) -> str:
        return token_name(self._text(id))

    def as_text(self, excerpt: Excerpt) -> Excerpt:
        """An excerpt of ids, as if it had come as text."""
        if excerpt.ids is None:
            return excerpt
        texts = [text.encode(errors="replace") for text in self._texts_of(excerpt.ids.tolist())]
        edges = np.cumsum([0, *map(len, texts)])
        moved = {name: edges[excerpt.rows[name] // BYTES_PER_ID] for name in ("start", "stop")}
        return replace(excerpt, text=b"".join(texts), ids=None, rows=Figures(excerpt.rows.columns | moved))

    def _text(self, id: int) -> str:
        if id not in self._texts:
            self._texts[id] = (
                f"⟨{id}⟩" if self._encoder is None else self._encoder.token_text(id)[:_MOST_IN_TOKEN]
            )
        return self._texts[id]

    def _texts_of(self, ids: list[int]) -> list[str]:
        """A character that several tokens share stands whole in the last of them."""
        texts = [self._text(id) for id in ids]
        first = 0
        for stop, text in enumerate(texts.copy(), 1):
            if BROKEN in text and self._encoder is not None:
                together = self._encoder.tokenizer.decode(ids[first:stop], clean_up_tokenization_spaces=False)
                if together.endswith(BROKEN) and stop - first < _MOST_DECODED_TOGETHER:
                    continue
                texts[first:stop] = [""] * (stop - first - 1) + [together]
            first = stop
        return texts
