"""A model's tokenizer, and how to load one."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import AutoTokenizer
from transformers.utils import cached_file

from ppl.checkpoints.locating import Checkpoint
from ppl.errors import PplError, option
from ppl.inputs.documents import Document
from ppl.tokenizing.encoder import Encoder


@dataclass(frozen=True)
class ModelTokenizer:
    """A model's tokenizer. Token ids need none, so a checkpoint's is loaded only when it is asked for."""

    source: Encoder | Checkpoint | None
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
    base = checkpoint.adapter_base("tokenizer")
    with checkpoint.explaining_errors("tokenizer"):
        if base is not None and not _has_tokenizer(checkpoint):
            return load_encoder(base)
        source, keywords = checkpoint.locate()
        tokenizer = AutoTokenizer.from_pretrained(source, **keywords)
    # A folder with a config and no tokenizer files yields a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise PplError(
            f'"{checkpoint.name}" holds no tokenizer. Name one with {option("tokenizer")}, or give token ids.'
        )
    return Encoder.of(tokenizer)


def _has_tokenizer(checkpoint: Checkpoint) -> bool:
    name, revision = checkpoint.name, checkpoint.revision
    return any(
        cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
        for file in ("tokenizer_config.json", "tokenizer.json")
    )
