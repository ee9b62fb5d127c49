"""A model's tokenizer, and how to load and save one."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ppl.checkpoints.locating import Checkpoint, Origin
from ppl.core.paths import user_path
from ppl.errors import PplError, first_line, option
from ppl.inputs.chats import Chat
from ppl.inputs.documents import Document
from ppl.tokenizing.chat import ChatTemplate
from ppl.tokenizing.gguf import lacks_pre_tokenizer, tokenizer_of
from ppl.tokenizing.matching import tokenizer_difference
from ppl.tokenizing.saved_rules import with_saved_rules
from ppl.tokenizing.tokenizer import FastTokenizer, TextTokenizer
from ppl.tokenizing.turns import markup_pattern

_DEFINITION = "tokenizer.json"
_SETTINGS = "settings.json"


@dataclass(frozen=True)
class ModelTokenizer:
    """A model's tokenizer. Token ids need none, so a checkpoint's is loaded only when it is asked for."""

    source: TextTokenizer | Checkpoint | Origin | None
    # The BOS and the prefix token of documents that come as token ids.
    bos: int | None = None
    prefix: int | None = None
    # In place of the tokenizer's own.
    chat_template: str | None = None

    @classmethod
    def of(cls, tokenizer: TextTokenizer) -> "ModelTokenizer":
        return cls(tokenizer, tokenizer.bos, tokenizer.prefix)

    @cached_property
    def for_text(self) -> TextTokenizer:
        """The tokenizer itself. Raises if the model has none."""
        if self.source is None:
            raise PplError(
                f"This model has no tokenizer to read text with. Pass {option('tokenizer')}, or give token ids."
            )
        if isinstance(self.source, Origin):
            return _tokenizer_of_live_model(self.source)
        return self.source if isinstance(self.source, TextTokenizer) else load_tokenizer(self.source)

    @cached_property
    def for_text_if_any(self) -> TextTokenizer | None:
        try:
            return self.for_text
        except PplError:
            return None

    @cached_property
    def _chat(self) -> ChatTemplate:
        return ChatTemplate(self.for_text.hf, list(self.for_text.special_tokens.values()), self.chat_template)

    def chat_document(self, index: int, chat: Chat, id: str | None) -> Document:
        return self._chat.document(index, chat, id)

    def is_markup(self, text: bytes) -> bool:
        """Whether the chat template wrote this text."""
        return self._markup is not None and self._markup.match(text) is not None

    @cached_property
    def _markup(self) -> re.Pattern[bytes] | None:
        # A template that is missing or broken has written nothing.
        with suppress(PplError):
            return markup_pattern(self._chat.render_trial, self.for_text.spelling(self.for_text.bos) or b"")
        return None


def load_chat_template(given: str | os.PathLike[str] | None) -> str | None:
    """A template's source, given as it is, as a Jinja file, or in a JSON file such as tokenizer_config.json."""
    if given is None or (isinstance(given, str) and ("{%" in given or "{{" in given)):
        return given
    try:
        text = user_path(given).read_text(encoding="utf-8-sig")
        template = json.loads(text)["chat_template"] if Path(given).suffix.lower() == ".json" else text
    except (OSError, UnicodeError) as error:
        raise PplError(f"{option('chat_template', given)} cannot be read: {first_line(error)}") from None
    except (ValueError, LookupError, TypeError):
        template = None
    if not isinstance(template, str) or "messages" not in template:
        raise PplError(f"{option('chat_template', given)} holds no chat template. Give a Jinja file.")
    return template


def load_tokenizer(checkpoint: Checkpoint) -> TextTokenizer:
    """The tokenizer saved with a model. An adapter that has none takes its base's."""
    with checkpoint.explaining_errors("tokenizer"):
        if checkpoint.is_gguf:
            file = checkpoint.read_gguf()
            converted = TextTokenizer.of(tokenizer_of(file))
            converted.gguf_name, converted.is_guess = file.name, lacks_pre_tokenizer(file)
            return converted
        if checkpoint.is_adapter("tokenizer") and not _has_tokenizer(checkpoint):
            return load_tokenizer(cast(Checkpoint, checkpoint.adapter_base("tokenizer")))
        source, keywords = checkpoint.locate()
        # With mistral-common installed, a tekken.json would otherwise give a tokenizer without offsets.
        tokenizer: Any = AutoTokenizer.from_pretrained(
            source, trust_remote_code=checkpoint.trust_remote_code, mistral_format=False, **keywords
        )
    if str(getattr(tokenizer, "vocab_file", "")).endswith("tekken.json"):
        # Mistral's library begins each text with a BOS, and transformers' conversion of the file knows of none.
        tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
        tokenizer.add_bos_token = True
    # A folder with a config and no tokenizer files yields a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise PplError(
            f'"{checkpoint.name}" holds no tokenizer. Name one with {option("tokenizer")}, or give token ids.'
        )
    with checkpoint.explaining_errors("tokenizer"):
        return with_saved_rules(TextTokenizer.of(tokenizer), checkpoint)


def _tokenizer_of_live_model(origin: Origin) -> TextTokenizer:
    # A revision that the caller names settles it.
    candidates = [] if origin.named.revision else origin.candidates()
    tokenizers = [tokenizer for each in candidates if (tokenizer := ModelTokenizer(each).for_text_if_any)]
    if any(tokenizer_difference(tokenizers[0], each, ["digest", "added"]) for each in tokenizers[1:]):
        raise PplError(
            f'"{origin.named.name}" has revisions or subfolders with different tokenizers, and a live model does '
            f"not say which it came from. Pass its own with {option('tokenizer')}."
        )
    return tokenizers[0] if tokenizers else load_tokenizer(origin.named)


def _has_tokenizer(checkpoint: Checkpoint) -> bool:
    return any(map(checkpoint.file, ("tokenizer_config.json", "tokenizer.json")))


def save_tokenizer(tokenizer: TextTokenizer, folder: Path) -> None:
    """Save a tokenizer. A fast one goes without its class, which would rebuild it and might be remote code."""
    if not isinstance(tokenizer, FastTokenizer):
        tokenizer.hf.save_pretrained(folder)
        return
    tokenizer.hf.backend_tokenizer.save(str(folder / _DEFINITION), pretty=False)
    settings = tokenizer.hf.special_tokens_map | {"chat_template": tokenizer.hf.chat_template}
    (folder / _SETTINGS).write_text(json.dumps(settings))


def read_tokenizer(folder: Path, trust_remote_code: bool) -> TextTokenizer:
    if not (folder / _SETTINGS).exists():
        return load_tokenizer(Checkpoint(str(folder.absolute()), None, trust_remote_code))
    settings = json.loads((folder / _SETTINGS).read_bytes())
    # Only these: transformers takes other keywords for files to read.
    known = {name: value for name, value in settings.items() if name.endswith(("_token", "chat_template"))}
    return TextTokenizer.of(PreTrainedTokenizerFast(tokenizer_file=str(folder / _DEFINITION), **known))
