"""Token ids as text that can be read."""

from dataclasses import replace
from functools import cache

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
        self._text = cache(lambda id: encoder.token_text(id)[:_MOST_IN_TOKEN] if encoder else f"⟨{id}⟩")

    def spelled(self, excerpt: Excerpt) -> Excerpt:
        """One model's excerpt with each row's `first_choice` by name, and with text in place of token ids."""
        names = [token_name(self._text(id)) for id in excerpt.rows["argmax"].tolist()]
        text, columns = excerpt.text, excerpt.rows.columns | {"first_choice": np.array(names, object)}
        if excerpt.ids is not None:
            texts = [text.encode(errors="replace") for text in self._texts_of(excerpt.ids.tolist())]
            text, edges = b"".join(texts), np.cumsum([0, *map(len, texts)])
            columns |= {name: edges[columns[name] // BYTES_PER_ID] for name in ("start", "stop")}
        return replace(excerpt, text=text, ids=None, rows=Figures(columns))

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
