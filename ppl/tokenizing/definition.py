"""A fast tokenizer's JSON definition. What follows from it is slow to work out, so equal tokenizers share it."""

import hashlib
import json
from functools import cached_property
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from ppl.core.signature import DIGEST_CHARACTERS
from ppl.tokenizing.pieces import Reach

# Stands in for the special token before a stretch of text.
MARKER = "\ue000fused-ppl\ue000"
# The library remembers the tokens of the first 10,000 words that it meets, and a corpus has more common ones.
_CACHED_WORDS = 50_000

_in_use: "WeakValueDictionary[str, Definition]" = WeakValueDictionary()


class Definition:
    """A definition, with private copies of its tokenizer, since transformers changes settings as it encodes."""

    def __init__(self, text: str) -> None:
        self._text = text

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Definition":
        text = tokenizer.to_str()
        return _in_use.setdefault(text, cls(text))

    @cached_property
    def plain(self) -> Tokenizer:
        """The copy that encodes a spelled-out special token as plain text."""
        return self._copy(parse_special=False)

    @cached_property
    def parsing(self) -> Tokenizer:
        return self._copy(parse_special=True)

    @cached_property
    def with_marker(self) -> Tokenizer:
        tokenizer = self._copy(parse_special=False)
        tokenizer.add_tokens([AddedToken(MARKER, normalized=False)])
        return tokenizer

    @cached_property
    def token_sizes(self) -> np.ndarray | None:
        """Each id's bytes, if the tokens are byte-level and no space is put before a text."""
        if not _is_byte_level(self.plain.pre_tokenizer) or self.plain.encode("a").tokens != ["a"]:
            return None
        vocabulary = self.plain.get_vocab()
        # The id after the last is the marker's.
        sizes = np.full(max(vocabulary.values()) + 2, len(MARKER.encode()), np.int32)
        sizes[list(vocabulary.values())] = [len(token) for token in vocabulary]
        for id, token in self.plain.get_added_tokens_decoder().items():
            sizes[id] = len(token.content.encode())
        return sizes

    @cached_property
    def reach(self) -> Reach:
        added = self.plain.get_added_tokens_decoder().values()
        splitter = self.plain.pre_tokenizer
        looks_ahead = splitter is not None and b"(?=" in splitter.__getstate__()
        longest = max((len(token.content.encode()) for token in added), default=0)
        # Unigram picks the best cut of a whole word, and a pattern that looks ahead can count from a word's end.
        return Reach(longest, looks_ahead or isinstance(self.plain.model, models.Unigram))

    @cached_property
    def digest(self) -> str:
        parts = json.loads(self._text)
        added = [(token["id"], token["content"]) for token in parts["added_tokens"] if not token["special"]]
        # Versions of the file format differ in which unset fields they write.
        model = {name: value for name, value in parts["model"].items() if value}
        return digest_of([parts["normalizer"], parts["pre_tokenizer"], model, added])

    def _copy(self, parse_special: bool) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self._text)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        # A post-processor would trim the spaces from the tokens' offsets.
        tokenizer.post_processor = None
        tokenizer.encode_special_tokens = not parse_special
        if resize := getattr(tokenizer.model, "_resize_cache", None):
            resize(_CACHED_WORDS)
        return tokenizer


def digest_of(description: object) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:DIGEST_CHARACTERS]


def _is_byte_level(step: Any) -> bool:
    if isinstance(step, pre_tokenizers.Sequence):
        return any(map(_is_byte_level, cast(Any, step)))
    return isinstance(step, pre_tokenizers.ByteLevel)
