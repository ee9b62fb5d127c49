"""Token ids for text, with each token's share of the text's bytes. The user's tokenizer is left as it is."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from ppl.errors import PplError
from ppl.inputs.documents import shared_length
from ppl.tokenizing.definition import MARKER, Definition, digest_of
from ppl.tokenizing.pieces import PIECE_CHARACTERS, Piece, pieces

_STRETCH_TOKENS = 1 << 20
# How vocabularies spell a space: byte-level BPE, SentencePiece, and as it is.
_SPACE_MARKS = ("Ġ", "▁", " ")


@dataclass(frozen=True, slots=True)
class Encoded:
    """Token ids, and the byte before which each ends. The last ends with the text."""

    ids: np.ndarray
    ends: np.ndarray


class Encoder(ABC):
    """Our view of a transformers tokenizer: ids with their bytes, special tokens and a digest."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    @staticmethod
    def of(tokenizer: Any) -> "Encoder":
        if not hasattr(tokenizer, "bos_token_id"):
            # A multimodal model's processor holds its tokenizer.
            tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        if not hasattr(tokenizer, "bos_token_id"):
            raise PplError(
                f"The tokenizer must be a name, a folder or a transformers tokenizer, not {type(tokenizer).__name__}."
            )
        return RustEncoder(tokenizer) if hasattr(tokenizer, "backend_tokenizer") else PythonEncoder(tokenizer)

    @cached_property
    def added(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before every text, and those that it puts after."""
        whole, plain = self._with_special_tokens("a"), self._anchor
        start = next((at for at in range(len(whole)) if whole[at : at + len(plain)] == plain), None)
        return ([], []) if start is None else (whole[:start], whole[start + len(plain) :])

    @property
    def adds_bos(self) -> bool:
        return bool(self.added[0])

    @cached_property
    def bos(self) -> int | None:
        """The token that the tokenizer puts first, whatever its name. If there is none, the BOS that it names."""
        return self.added[0][0] if self.adds_bos else self.tokenizer.bos_token_id

    @cached_property
    def prefix(self) -> int | None:
        return self.tokenizer.eos_token_id if self.bos is None else self.bos

    @cached_property
    def spelled_special(self) -> re.Pattern[bytes]:
        """Finds the special tokens that a text spells out."""
        spellings = sorted(filter(str.strip, self.special_tokens.values()), key=len, reverse=True)
        return re.compile(b"|".join(re.escape(each.encode()) for each in spellings) or b"(?!)")

    def spelling(self, id: int | None) -> bytes | None:
        """How a text would spell out this special token."""
        return None if id is None else str(self.tokenizer.convert_ids_to_tokens(id)).encode()

    @cached_property
    def digest(self) -> str:
        """Covers what decides a text's ids. Padding, templates and unused special tokens are left out."""
        return self._digest()

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        return {id: token.content for id, token in added.items() if token.special}

    @cached_property
    def word_starts(self) -> np.ndarray:
        """The ids of the tokens that begin with a space. There are none if the tokenizer marks words in another way."""
        second = self.encode([b"a a"])[0].ids[len(self._anchor)]
        mark = str(self.tokenizer.convert_ids_to_tokens(int(second)))[0]
        if mark not in _SPACE_MARKS:
            return np.zeros(0, int)
        marked = [id for token, id in self.tokenizer.get_vocab().items() if token.startswith(mark)]
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        return np.unique(marked + [id for id, token in added.items() if token.lstrip])

    def token_text(self, id: int) -> str:
        """A token as it reads after other text, its leading space included."""
        anchor = self._anchor
        try:
            before, both = (
                self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
                for ids in (anchor, [*anchor, id])
            )
        except (IndexError, KeyError, ValueError):
            before = both = ""
        # A padded head has columns that no token stands for.
        return both.removeprefix(before) or f"⟨{id}⟩"

    @cached_property
    def _anchor(self) -> list[int]:
        return self.encode([b"a"])[0].ids.tolist()

    def tokens_before(self, text: bytes, encoded: Encoded, at: int) -> int:
        """How many tokens lie wholly before byte `at`."""
        ended = np.searchsorted(encoded.ends, at, side="right")
        # A token of no bytes, such as the "▁" that SentencePiece puts in front, goes with what follows.
        begun = np.searchsorted(encoded.ends, at) + (at > 0)
        return int(min(ended, begun))

    def encode_after_special(self, text: bytes) -> Encoded:
        """A stretch that follows a special token. Some tokenizers put a space only before a whole text."""
        return self.encode([text])[0]

    @abstractmethod
    def encode(self, texts: Sequence[bytes], parse_special: bool = False) -> list[Encoded]:
        """Without added special tokens. One that a text spells stays text, unless `parse_special`."""

    @abstractmethod
    def _with_special_tokens(self, text: str) -> list[int]: ...

    @abstractmethod
    def _digest(self) -> str: ...


class RustEncoder(Encoder):
    """For fast tokenizers."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self._definition = Definition.of(tokenizer.backend_tokenizer)
        self._post_processor = tokenizer.backend_tokenizer.post_processor

    def encode(self, texts: Sequence[bytes], parse_special: bool = False) -> list[Encoded]:
        return self._encode(texts, self._definition.parsing if parse_special else self._definition.plain)

    def encode_after_special(self, text: bytes) -> Encoded:
        marker = MARKER.encode()
        (encoded,) = self._encode([marker + text], self._definition.with_marker)
        return Encoded(encoded.ids[1:], encoded.ends[1:] - len(marker))

    def _encode(self, texts: Sequence[bytes], backend: Tokenizer) -> list[Encoded]:
        short = [text.decode() for text in texts if len(text) <= PIECE_CHARACTERS]
        encodings = iter(backend.encode_batch(short, add_special_tokens=False))
        return [
            self._short(text, next(encodings)) if len(text) <= PIECE_CHARACTERS else self._long(text, backend)
            for text in texts
        ]

    def _short(self, text: bytes, encoding: Encoding) -> Encoded:
        ids = np.array(encoding.ids, np.int32)
        return self._by_size(text, ids) or Encoded(ids, _byte_ends(text, Piece.of(encoding).ends))

    def _long(self, text: bytes, backend: Tokenizer) -> Encoded:
        # These grow in place, where a list of pieces would be held twice while it is joined.
        id_bytes, end_bytes = bytearray(), bytearray()
        for piece in pieces(backend, text.decode()):
            id_bytes += piece.ids.tobytes()
            end_bytes += piece.ends.astype(_offset_type(text)).tobytes()
        ids, ends = np.frombuffer(id_bytes, np.int32), np.frombuffer(end_bytes, _offset_type(text))
        return self._by_size(text, ids) or Encoded(ids, _byte_ends(text, ends))

    def _by_size(self, text: bytes, ids: np.ndarray) -> Encoded | None:
        """Byte-level tokens know their sizes, even inside a character, unless the text was normalized."""
        if (sizes := self._definition.token_sizes) is None or not len(ids):
            return None
        ends = sizes[ids].cumsum(dtype=_offset_type(text))
        return Encoded(ids, ends) if ends[-1] == len(text) else None

    def _with_special_tokens(self, text: str) -> list[int]:
        encoding = self._definition.plain.encode(text)
        return (encoding if self._post_processor is None else self._post_processor.process(encoding)).ids

    def _digest(self) -> str:
        return self._definition.digest


class PythonEncoder(Encoder):
    """For tokenizers that give no offsets. Sizes come from each token's own text."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self._sizes: dict[int, int] = {}

    def encode(self, texts: Sequence[bytes], parse_special: bool = False) -> list[Encoded]:
        encoded = []
        for text in texts:
            ids = self._ids(text, parse_special)
            for id in set(ids) - self._sizes.keys():
                # A lone byte decodes to a replacement character, or to nothing.
                piece = self.token_text(id)
                self._sizes[id] = 1 if piece == f"⟨{id}⟩" else len(piece.replace("\ufffd", "?").encode())
            ends = np.minimum(np.cumsum([self._sizes[id] for id in ids], dtype=np.int64), len(text))
            ends[-1:] = len(text)
            encoded.append(Encoded(np.array(ids, np.int32), ends))
        return encoded

    def tokens_before(self, text: bytes, encoded: Encoded, at: int) -> int:
        if at >= len(text):
            return len(encoded.ids)
        candidates = (self._ids(text[:at], parse_special) for parse_special in (False, True))
        shared = max(shared_length(ids, encoded.ids.tolist()) for ids in candidates)
        return min(shared, max(len(encoded.ids) - 1, 0))

    @cached_property
    def _anchor(self) -> list[int]:
        return self._ids(b"a", False)

    def _ids(self, text: bytes, parse_special: bool) -> list[int]:
        return self.tokenizer.encode(
            text.decode(), add_special_tokens=False, split_special_tokens=not parse_special, verbose=False
        )

    def _with_special_tokens(self, text: str) -> list[int]:
        return self.tokenizer.encode(text)

    def _digest(self) -> str:
        return digest_of([type(self.tokenizer).__name__, self.tokenizer.get_vocab()])


def _offset_type(text: bytes) -> type[np.signedinteger]:
    return np.int32 if len(text) < 1 << 31 else np.int64


def _byte_ends(text: bytes, ends: np.ndarray) -> np.ndarray:
    """Turn character offsets into byte offsets, in place and a stretch at a time."""
    stretches = [(at, ends[at : at + _STRETCH_TOKENS]) for at in range(0, len(ends), _STRETCH_TOKENS)]
    if not text.isascii():
        continuations = np.flatnonzero((np.frombuffer(text, np.uint8) & 0xC0) == 0x80)
        # In place, each continuation byte's position becomes the count of characters begun before it.
        continuations -= np.arange(len(continuations))
        for _, stretch in stretches:
            stretch += np.searchsorted(continuations, stretch, side="right")
    # Tokens that split a character all end with it. Give each of the later ones a byte.
    reached = 0
    for at, stretch in stretches:
        later = np.searchsorted(ends[at:], stretch, side="right") - np.arange(1, len(stretch) + 1)
        stretch[:] = np.maximum.accumulate(np.maximum(stretch - later, reached))
        reached = stretch[-1]
    ends[-1:] = len(text)
    return ends
