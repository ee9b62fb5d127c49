"""Token ids for text, with each token's byte offsets. The user's tokenizer is left as it is."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from ppl.errors import PplError
from ppl.inputs.documents import shared_length
from ppl.tokenizing.definition import MARKER, Definition, digest_of
from ppl.tokenizing.pieces import Encoded, encode_overlapping, encode_sharing_headers

# A longer text is split into overlapping pieces, which are tokenized in parallel.
LONG_TEXT_BYTES = 1 << 17
# How vocabularies spell a space: byte-level BPE, SentencePiece, and as it is.
_SPACE_MARKS = ("Ġ", "▁", " ")


class TextTokenizer(ABC):
    """Wraps a transformers tokenizer, to give ids with byte offsets, its special tokens and a digest."""

    # The tokenizer that transformers builds from the same files, if that has other rules.
    rebuilt: "TextTokenizer | None" = None
    # The GGUF file that it comes from, and whether that file leaves its pre-tokenizer to a guess.
    gguf_name: str | None = None
    is_guess = False

    def __init__(self, tokenizer: Any) -> None:
        self.hf = tokenizer

    @staticmethod
    def of(tokenizer: Any) -> "TextTokenizer":
        if not hasattr(tokenizer, "bos_token_id"):
            # A multimodal model's processor holds its tokenizer.
            tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        if not hasattr(tokenizer, "bos_token_id"):
            raise PplError(
                f"The tokenizer must be a name, a folder or a transformers tokenizer, not {type(tokenizer).__name__}."
            )
        return (
            FastTokenizer(tokenizer) if hasattr(tokenizer, "backend_tokenizer") else SlowTokenizer(tokenizer)
        )

    @cached_property
    def added(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before every text, and those that it puts after."""
        whole, plain = self._encode_with_special("a"), self._anchor
        start = next((at for at in range(len(whole)) if whole[at : at + len(plain)] == plain), None)
        return ([], []) if start is None else (whole[:start], whole[start + len(plain) :])

    @property
    def adds_bos(self) -> bool:
        return bool(self.added[0])

    @cached_property
    def has_bos_in_template(self) -> bool:
        """Whether its chat template writes a BOS. One that is also the EOS only separates documents."""
        has_own_bos = self.bos not in (None, self.hf.eos_token_id)
        return has_own_bos and "bos_token" in str(getattr(self.hf, "chat_template", None))

    @cached_property
    def bos(self) -> int | None:
        """The token that the tokenizer puts first, whatever its name. If there is none, the BOS that it names."""
        return self.added[0][0] if self.adds_bos else self.hf.bos_token_id

    @cached_property
    def prefix(self) -> int | None:
        return self.hf.eos_token_id if self.bos is None else self.bos

    @cached_property
    def spelled_special(self) -> re.Pattern[bytes]:
        """Finds the special tokens that a text spells out."""
        spellings = sorted(filter(str.strip, self.special_tokens.values()), key=len, reverse=True)
        return re.compile(b"|".join(re.escape(each.encode()) for each in spellings) or b"(?!)")

    def spelling(self, id: int | None) -> bytes | None:
        """How a text would spell out this special token."""
        return None if id is None else str(self.hf.convert_ids_to_tokens(id)).encode()

    @cached_property
    def digest(self) -> str:
        """A hash of what decides a text's ids. Padding, templates and unused special tokens are left out."""
        return digest_of([type(self.hf).__name__, self.hf.get_vocab()])

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        added = getattr(self.hf, "added_tokens_decoder", {})
        return {id: token.content for id, token in added.items() if token.special}

    @cached_property
    def word_starts(self) -> np.ndarray:
        """The ids of the tokens that begin with a space. There are none if the tokenizer marks words in another way."""
        second = self.encode([b"a a"])[0].ids[len(self._anchor)]
        mark = str(self.hf.convert_ids_to_tokens(int(second)))[0]
        if mark not in _SPACE_MARKS:
            return np.zeros(0, int)
        marked = [id for token, id in self.hf.get_vocab().items() if token.startswith(mark)]
        added = getattr(self.hf, "added_tokens_decoder", {})
        return np.unique(marked + [id for id, token in added.items() if token.lstrip])

    def token_text(self, id: int) -> str:
        """A token as it reads after other text, its leading space included."""
        anchor = self._anchor
        try:
            before, both = (
                self.hf.decode(ids, clean_up_tokenization_spaces=False) for ids in (anchor, [*anchor, id])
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
        ended = encoded.ends.searchsorted(at, side="right")
        # A token of no bytes, such as the "▁" that SentencePiece puts in front, goes with what follows.
        begun = encoded.ends.searchsorted(at) + (at > 0)
        return int(min(ended, begun))

    def encode_after_special(self, text: bytes) -> Encoded:
        """Encode text that follows a special token. Some tokenizers put a space only before a whole text."""
        return self.encode([text])[0]

    def encode_gradually(self, text: bytes, parse_special: bool = False) -> Iterator[Encoded]:
        """Ever longer beginnings of a long text's tokens, as they are found, and at last the whole."""
        yield self.encode([text], parse_special)[0]

    @abstractmethod
    def encode(self, texts: Sequence[bytes], parse_special: bool = False) -> list[Encoded]:
        """Encode texts and add no special tokens. One that a text spells stays text, unless `parse_special`."""

    def _encode_with_special(self, text: str) -> list[int]:
        return self.hf.encode(text)


class FastTokenizer(TextTokenizer):
    """A tokenizer that the `tokenizers` library runs."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self._definition = Definition.of(tokenizer.backend_tokenizer)
        self._post_processor = tokenizer.backend_tokenizer.post_processor

    def encode(self, texts: Sequence[bytes], parse_special: bool = False) -> list[Encoded]:
        return self._encode(texts, self._backend(parse_special))

    def encode_gradually(self, text: bytes, parse_special: bool = False) -> Iterator[Encoded]:
        return self._encode_long(text, self._backend(parse_special), first_stop=LONG_TEXT_BYTES)

    def encode_after_special(self, text: bytes) -> Encoded:
        marker = MARKER.encode()
        (encoded,) = self._encode([marker + text], self._definition.with_marker)
        return Encoded(encoded.ids[1:], encoded.ends[1:] - len(marker))

    def _backend(self, parse_special: bool) -> Tokenizer:
        return self._definition.parsing if parse_special else self._definition.plain

    def _encode(self, texts: Sequence[bytes], backend: Tokenizer) -> list[Encoded]:
        short = [text for text in texts if len(text) <= LONG_TEXT_BYTES]
        encoded = iter(
            encode_sharing_headers(partial(self._in_one_call, backend), short, self._definition.reach)
        )
        return [
            next(
                encoded
                if len(text) <= LONG_TEXT_BYTES
                else self._encode_long(text, backend, first_stop=len(text))
            )
            for text in texts
        ]

    def _encode_long(self, text: bytes, backend: Tokenizer, first_stop: int) -> Iterator[Encoded]:
        """The tokens up to `first_stop`, then to twice as far, and so on."""
        # These grow in place, where a list of pieces would be held twice while it is joined.
        id_bytes, end_bytes, stop = bytearray(), bytearray(), first_stop
        offset_type = np.int32 if len(text) < 1 << 31 else np.int64
        for piece in encode_overlapping(partial(self._in_one_call, backend), text, self._definition.reach):
            id_bytes += piece.ids.tobytes()
            end_bytes += piece.ends.astype(offset_type).tobytes()
            if len(piece.ids) and stop <= piece.ends[-1] <= len(text) // 2:
                yield Encoded(np.frombuffer(id_bytes[:], np.int32), np.frombuffer(end_bytes[:], offset_type))
                stop = 2 * int(piece.ends[-1])
        yield Encoded(np.frombuffer(id_bytes, np.int32), np.frombuffer(end_bytes, offset_type))

    def _in_one_call(self, backend: Tokenizer, texts: Sequence[bytes]) -> list[Encoded]:
        """Encode texts whole. Byte-level tokens know their sizes, which spares the library's slow offsets."""
        if (sizes := self._definition.token_sizes) is None:
            return _encode_with_offsets(backend, texts)
        encodings = backend.encode_batch_fast([text.decode() for text in texts], add_special_tokens=False)
        arrays = [np.array(encoding.ids, np.int32) for encoding in encodings]
        if not arrays:
            return []
        ids, counts = np.concatenate(arrays), np.array([len(each) for each in arrays])
        edges, bounds = np.append(0, sizes[ids].cumsum()), np.append(0, counts.cumsum())
        ends = edges[1:] - np.repeat(edges[bounds[:-1]], counts)
        encoded = [Encoded(ids[start:stop], ends[start:stop]) for start, stop in pairwise(bounds.tolist())]
        # The sizes do not add up where a normalizer has changed the text.
        changed = np.flatnonzero(np.diff(edges[bounds]) != [len(text) for text in texts]).tolist()
        for at, again in zip(
            changed, _encode_with_offsets(backend, [texts[at] for at in changed]), strict=True
        ):
            encoded[at] = again
        return encoded

    def _encode_with_special(self, text: str) -> list[int]:
        encoding = self._definition.plain.encode(text)
        return (encoding if self._post_processor is None else self._post_processor.process(encoding)).ids

    @cached_property
    def digest(self) -> str:
        return self._definition.digest


class SlowTokenizer(TextTokenizer):
    """A tokenizer that gives no offsets. Each token's size comes from its own text."""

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
        return self.hf.encode(
            text.decode(), add_special_tokens=False, split_special_tokens=not parse_special, verbose=False
        )


def _encode_with_offsets(backend: Tokenizer, texts: Sequence[bytes]) -> list[Encoded]:
    encodings = backend.encode_batch([text.decode() for text in texts], add_special_tokens=False)
    return [
        Encoded(np.array(encoding.ids, np.int32), _byte_ends(text, encoding))
        for text, encoding in zip(texts, encodings, strict=True)
    ]


def _byte_ends(text: bytes, encoding: Encoding) -> np.ndarray:
    ends = np.maximum.accumulate(np.array([end for _, end in encoding.offsets], np.int64))
    if not text.isascii():
        continuations = np.flatnonzero((np.frombuffer(text, np.uint8) & 0xC0) == 0x80)
        # Each continuation byte's position becomes the count of characters begun before it.
        continuations -= np.arange(len(continuations))
        ends += continuations.searchsorted(ends, side="right")
    # Tokens that split a character all end with it. Give each of the later ones a byte.
    later = ends.searchsorted(ends, side="right") - np.arange(1, len(ends) + 1)
    ends = np.maximum.accumulate(np.maximum(ends - later, 0))
    ends[-1:] = len(text)
    return ends
