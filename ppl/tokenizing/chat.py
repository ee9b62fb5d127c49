"""A conversation as its model's chat template writes it, and where the assistant speaks."""

import re
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from ppl.errors import BadRowError, PplError, first_line, option
from ppl.inputs.documents import Document, Span, is_sequence, shared_length, utf8

Messages = list[dict[str, Any]]
_PLACEHOLDER = "\ue000turn\ue000"
# Some templates write today's date, which would change the text overnight. Llama 3's fall back on this one.
_TODAY = datetime(2024, 7, 26)
_DATE_CALL = re.compile(r"""strftime_now\s*\(\s*("[^"]*"|'[^']*')\s*\)""")


class ChatTemplate:
    """Turns a conversation into a document whose spans are the assistant's turns."""

    def __init__(self, tokenizer: Any, special_tokens: list[str]) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise PplError(
                "This tokenizer has no chat template. Use the model's chat variant, name another tokenizer "
                f"with {option('tokenizer')}, or score prompts and completions with {option('prompt_field')}."
            )
        self._tokenizer = tokenizer
        self._special = re.compile("|".join(map(re.escape, special_tokens)) or "(?!)")

    def document(self, index: int, conversation: Any, id: str | None) -> Document:
        if conversation is None or (is_sequence(conversation) and not len(conversation)):
            return Document(index, "text", id=id)
        if not is_sequence(conversation) or not all(_is_message(message) for message in conversation):
            raise BadRowError('a chat must be a list of messages, each with a "role" and a "content".')
        messages = [dict(message) for message in conversation]
        text = self._render(messages)
        turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        spans = tuple(self._span(messages, turn, text) for turn in turns)
        return Document(index, "chat", text, spans, self._literals(messages, text), id=id)

    @cached_property
    def _template(self) -> str:
        """The date is written in, since transformers hands a template no function of ours."""
        return _DATE_CALL.sub(lambda call: _TODAY.strftime(call[1]), self._tokenizer.get_chat_template())

    def _render(self, messages: Messages, prompting: bool = False) -> bytes:
        try:
            text = self._tokenizer.apply_chat_template(
                messages, chat_template=self._template, tokenize=False, add_generation_prompt=prompting
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise BadRowError(f"the chat template refuses these messages: {first_line(error)}") from error
        return utf8(text)

    def _span(self, messages: Messages, turn: int, text: bytes) -> Span:
        """What a turn adds after the template's cue to speak: its content and the markup that ends it."""
        if turn:
            cue, through = self._render(messages[:turn], prompting=True), self._render(messages[: turn + 1])
            if through.startswith(cue) and text.startswith(through):
                return len(cue), len(through)
        # Some templates write a turn differently once another follows. Then a placeholder shows its place.
        marked = [*messages[:turn], messages[turn] | {"content": _PLACEHOLDER}]
        before, found, after = self._render(marked + messages[turn + 1 :]).partition(_PLACEHOLDER.encode())
        if not (found and text.endswith(after)):
            raise BadRowError(f"the chat template leaves no way to tell where message {turn} is written.")
        ending = self._render(marked).partition(_PLACEHOLDER.encode())[2]
        return shared_length(before, text), len(text) - len(after) + shared_length(after, ending)

    def _literals(self, messages: Messages, text: bytes) -> tuple[int, ...]:
        def disguised(message: dict[str, Any]) -> dict[str, Any]:
            if not isinstance(message.get("content"), str):
                return message
            content = self._special.sub(lambda match: "\0" * len(match[0].encode()), message["content"])
            return message | {"content": content}

        disguises = [disguised(message) for message in messages]
        if disguises == messages:
            return ()
        other = self._render(disguises)
        if len(other) != len(text):
            # The template acts on that token, as some do on </think>, so it is markup.
            return ()
        return tuple(at for at, pair in enumerate(zip(text, other, strict=True)) if pair[0] != pair[1])


def _is_message(message: object) -> bool:
    return (
        isinstance(message, Mapping)
        and "role" in message
        and ("content" in message or "tool_calls" in message)
    )
