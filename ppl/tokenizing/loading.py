"""A model's tokenizer, and how to load one."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from transformers import AutoTokenizer

from ppl.checkpoints.locating import Checkpoint
from ppl.checkpoints.origin import Origin
from ppl.errors import PplError, option
from ppl.inputs.documents import Document
from ppl.tokenizing.encoder import Encoder
from ppl.tokenizing.gguf import tokenizer_of


@dataclass(frozen=True)
class ModelTokenizer:
    """A model's tokenizer. Token ids need none, so a checkpoint's is loaded only when it is asked for."""

    source: Encoder | Checkpoint | Origin | None
    # The BOS and the prefix token of documents that come as token ids.
    bos: int | None = None
    prefix: int | None = None

    @classmethod
    def of(cls, encoder: Encoder) -> "ModelTokenizer":
        return cls(encoder, encoder.bos, encoder.prefix)

    @cached_property
    def encoder(self) -> Encoder:
        if self.source is None:
            raise PplError(
                f"This model has no tokenizer to read text with. Pass {option('tokenizer')}, or give token ids."
            )
        if isinstance(self.source, Origin):
            return _encoder_of_live_model(self.source)
        return self.source if isinstance(self.source, Encoder) else load_encoder(self.source)

    @cached_property
    def encoder_if_any(self) -> Encoder | None:
        try:
            return self.encoder
        except PplError:
            return None

    def chat_document(self, index: int, conversation: Any, id: str | None) -> Document:
        return self.encoder.chat.document(index, conversation, id)


def load_encoder(checkpoint: Checkpoint) -> Encoder:
    """The tokenizer saved with a model. An adapter that has none takes its base's."""
    with checkpoint.explaining_errors("tokenizer"):
        if checkpoint.is_gguf:
            return Encoder.of(tokenizer_of(checkpoint.read_gguf()))
        if checkpoint.is_adapter("tokenizer") and not _has_tokenizer(checkpoint):
            return load_encoder(cast(Checkpoint, checkpoint.adapter_base("tokenizer")))
        source, keywords = checkpoint.locate()
        # With mistral-common installed, a tekken.json would otherwise give a tokenizer without offsets.
        tokenizer = AutoTokenizer.from_pretrained(
            source, trust_remote_code=checkpoint.trust_remote_code, mistral_format=False, **keywords
        )
    # A folder with a config and no tokenizer files yields a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise PplError(
            f'"{checkpoint.name}" holds no tokenizer. Name one with {option("tokenizer")}, or give token ids.'
        )
    return Encoder.of(tokenizer)


def _encoder_of_live_model(origin: Origin) -> Encoder:
    # A revision that the caller names settles it.
    candidates = [] if origin.named.revision else origin.candidates()
    encoders = [encoder for each in candidates if (encoder := ModelTokenizer(each).encoder_if_any)]
    if any((each.digest, each.added) != (encoders[0].digest, encoders[0].added) for each in encoders[1:]):
        raise PplError(
            f'"{origin.named.name}" has revisions or subfolders with different tokenizers, and a live model does '
            f"not say which it came from. Pass its own with {option('tokenizer')}."
        )
    return encoders[0] if encoders else load_encoder(origin.named)


def _has_tokenizer(checkpoint: Checkpoint) -> bool:
    return any(map(checkpoint.file, ("tokenizer_config.json", "tokenizer.json")))
