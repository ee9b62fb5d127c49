"""A chat as its model's template writes it, and where the assistant speaks."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any

import numpy as np

from ppl.errors import BadRowError, PplError, first_line, option
from ppl.inputs.chats import ROLES, Chat, Message
from ppl.inputs.documents import Document, Span
from ppl.tokenizing.tracing import Rendering, TracedTemplate, add_span
from ppl.tokenizing.turns import ANSWER, CALL, QUESTION, TurnFinder

_UNWRITTEN = "Assistant's turns that are not scored, since the chat template writes nothing of them"
_TRIAL_TOOL = {
    "name": "f",
    "description": "F.",
    "parameters": {"type": "object", "properties": {}, "required": []},
}


class ChatTemplate:
    """Turns a chat into a document whose spans are the assistant's turns. `source` replaces its own template."""

    def __init__(self, tokenizer: Any, special_tokens: list[str], source: str | None = None) -> None:
        if not source and not getattr(tokenizer, "chat_template", None):
            raise PplError(
                f"This tokenizer has no chat template. Use the model's chat variant, give one with "
                f"{option('chat_template')}, or score prompts and completions with {option('prompt_field')}."
            )
        self._tokenizer, self._source = tokenizer, source
        longest_first = sorted(special_tokens, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._writer = lru_cache(maxsize=16)(self._new_writer)

    def document(self, index: int, chat: Chat, id: str | None) -> Document:
        settings = {name: value for name, value in chat.variables.items() if name != "tools"}
        writer = self._writer("tools" in chat.variables, json.dumps(settings) if settings else "{}")
        rendering = writer.render(chat.messages, chat.variables)
        turns = writer.spans(chat, rendering)
        unwritten = _unwritten_turns(chat, rendering.text, turns, writer)
        turns = {number: own for number, own in turns.items() if number not in unwritten}
        spans = tuple(chain.from_iterable(turns.values()))
        if any(first[1] > second[0] for first, second in pairwise(spans)):
            raise BadRowError("the chat template writes the assistant's turns out of order.")
        literals = self._literals(chat, rendering.text, writer)
        omissions = (*chat.omissions, *_omissions(chat, rendering.text, turns, writer.template.reads_tools))
        omissions += (_UNWRITTEN,) * len(unwritten)
        return Document(index, "chat", rendering.text, spans, literals, id=id, omissions=omissions)

    def render_trial(self, messages: list[Message]) -> bytes:
        return self._writer(False, "{}").render(messages, {}).text

    def _new_writer(self, has_tools: bool, settings: str) -> "_Writer":
        tools = [{"type": "function", "function": _TRIAL_TOOL}] if has_tools else None
        try:
            # Some tokenizers have one template for chats with tools, and another for the rest.
            source = self._source or self._tokenizer.get_chat_template(tools=tools)
        except ValueError as error:
            raise PplError(f"{first_line(error)} Give one with {option('chat_template')}.") from None
        template = TracedTemplate(source, self._tokenizer.special_tokens_map)
        return _Writer(template, json.loads(settings) | {"tools": tools}, self._tokenizer.eos_token or "")

    def _literals(self, chat: Chat, text: bytes, writer: "_Writer") -> tuple[int, ...]:
        """The bytes that change when the special tokens that the row spells are blanked out."""
        given = [chat.messages, chat.variables]
        spelled = set(self._special.findall("\n".join(_strings(given))))

        def changed_by(tokens: set[str]) -> set[int] | None:
            def blank(token: re.Match[str]) -> str:
                return "`" * len(token[0].encode()) if token[0] in tokens else token[0]

            other = writer.render(*_edited(given, lambda each: self._special.sub(blank, each))).text
            if len(other) != len(text):
                # The template acts on such a token, as some do on </think>, so it is markup.
                return None
            return set(
                np.flatnonzero(np.frombuffer(text, np.uint8) != np.frombuffer(other, np.uint8)).tolist()
            )

        if not spelled:
            return ()
        changed = changed_by(spelled) or set().union(*(changed_by({token}) or () for token in spelled))
        return tuple(sorted(changed))


class _Writer:
    """A template under one choice of its variables, with the form in which it takes messages."""

    def __init__(self, template: TracedTemplate, variables: dict[str, Any], eos: str) -> None:
        self.template, self._variables = template, variables
        self._forms: list[Callable[[Message], Message]] = []
        for form, trial, word in (
            (_content_as_parts, ANSWER, b"pplANSWER"),
            (_arguments_as_text, CALL, b"pplCALL"),
            (_null_beside_calls, CALL, b"pplCALL"),
        ):
            without = self._size_of(trial, word)
            self._forms.append(form)
            # Some templates write an empty content as a turn of its own, beside the call.
            is_better = self._size_of(trial, word) < without and (
                form is _null_beside_calls or without == np.inf
            )
            if not is_better:
                self._forms.pop()
        self._finder = None if template.marks_generation else TurnFinder(self._trial, eos.encode())

    def render(
        self, messages: list[Message], variables: Mapping[str, Any], prompting: bool = False
    ) -> Rendering:
        for form in self._forms:
            messages = [form(message) for message in messages]
        return self.template.render(messages, variables, prompting)

    def spans(self, chat: Chat, rendering: Rendering) -> dict[int, list[Span]]:
        """The spans of each scored turn, by its number."""
        if self._finder is not None:
            return dict(
                zip(chat.scored, self._finder.spans(chat.messages, rendering, chat.scored), strict=True)
            )
        turns = [turn for turn, message in enumerate(chat.messages) if message["role"] == "assistant"]
        spans: dict[int, list[Span]] = {turn: [] for turn in turns}
        owners = [owner for owner, _ in rendering.generated]
        if owners and spans.keys().isdisjoint(owners):
            if len(owners) != len(turns):
                raise BadRowError(
                    "the chat template's {% generation %} marks match no turn of the assistant."
                )
            owners = list(turns)
        turn = turns[0] if turns else 0
        for owner, (_, span) in zip(owners, rendering.generated, strict=True):
            # A mark outside any turn, as around a final EOS, closes the turn before it.
            turn = owner if owner in spans else turn
            add_span(spans[turn], *span)
        return {turn: spans[turn] for turn in chat.scored}

    def _trial(self, messages: list[Message], prompting: bool = False, **variables: Any) -> Rendering:
        return self.render(messages, variables | self._variables, prompting)

    def _size_of(self, trial: Message, word: bytes) -> float:
        """The bytes of a trial chat, or infinity if the template refuses the message or leaves out its word."""
        with suppress(BadRowError):
            if word in (text := self._trial([QUESTION, trial]).text):
                return len(text)
        return np.inf


def _content_as_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _arguments_as_text(message: Message) -> Message:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return (
        message | {"tool_calls": list(map(as_text, message["tool_calls"]))}
        if "tool_calls" in message
        else message
    )


def _null_beside_calls(message: Message) -> Message:
    return message | {"content": None} if "tool_calls" in message and not message["content"] else message


def _unwritten_turns(chat: Chat, text: bytes, turns: dict[int, list[Span]], writer: _Writer) -> set[int]:
    """The turns that hold something, such as a tool call, and yet are written as if they were empty."""

    def is_same_without(numbers: set[int]) -> bool:
        messages = [ANSWER | {"content": ""} if n in numbers else it for n, it in enumerate(chat.messages)]
        with suppress(BadRowError):
            return writer.render(messages, chat.variables).text == text
        return False

    # Rendering again is slow, so only the turns whose words are not found are tried.
    suspects = set()
    for number, spans in turns.items():
        message = chat.messages[number]
        said = b"".join([text[start:stop] for start, stop in spans])
        if (content := message["content"].strip()) and _bytes(content) in said:
            continue
        if content or "tool_calls" in message or message.get("reasoning_content"):
            suspects.add(number)
    if not suspects or is_same_without(suspects):
        return suspects
    return {number for number in suspects if len(suspects) > 1 and is_same_without({number})}


def _omissions(chat: Chat, text: bytes, turns: dict[int, list[Span]], reads_tools: bool) -> Iterator[str]:
    """A line for each part of the chat that its score does not cover."""
    if not chat.scored:
        yield "Chats with no assistant's turn to score"
    elif len(chat.scored) == len(chat.messages):
        yield f"Chats that have no prompt, only the assistant's turns (see {option('prompt_field')})"
    if "tools" in chat.variables and not reads_tools:
        yield "Chats whose tools the chat template leaves out"
    searched = 0
    for number, message in enumerate(chat.messages):
        role, content = message["role"], message["content"]
        if role not in ROLES:
            yield f"Messages with the unknown role {role!r:.40}, which are not scored"
        elif number in turns:
            said = b"".join([text[start:stop] for start, stop in turns[number]])
            searched = turns[number][-1][1] if turns[number] else searched
            yield from _omitted_from_turn(message, said, is_last=number == len(chat.messages) - 1)
        # A system prompt may be written anywhere, so the whole text is the second place to look.
        elif role != "assistant" and not any(_holds(text, content, start) for start in (searched, 0)):
            yield f"Messages of the role {role!r} that the chat template leaves out"


def _omitted_from_turn(message: Message, said: bytes, is_last: bool) -> Iterator[str]:
    content, reasoning = message["content"], message.get("reasoning_content", "")
    if not _holds(said, content):
        yield "Assistant's turns whose text the chat template leaves out"
    # Most templates drop the reasoning of earlier turns on purpose, as the model never sees it again.
    if is_last and not _holds(said, reasoning or content.rpartition("</think>")[0]):
        yield "Last turns whose reasoning the chat template leaves out"
    if "tool_calls" in message:
        for prose in (content, reasoning):
            said = said.replace(_bytes(prose.strip()), b"", 1)
        for call in message["tool_calls"]:
            name = _bytes(call["function"]["name"])
            if name in said:
                said = said.replace(name, b"", 1)
            else:
                yield "Tool calls that the chat template leaves out"


def _holds(text: bytes, content: Any, start: int = 0) -> bool:
    """Whether a content is written. Templates escape it and cut it at tags, so a phrase of its end will do."""
    if not isinstance(content, str) or text.find(_bytes(content.strip()), start) >= 0:
        return True
    phrases = re.findall(r"\w+(?: \w+)*", content.rpartition(">")[2])
    return text.find(_bytes(max(phrases, key=len, default="")), start) >= 0


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")


def _strings(value: Any) -> Iterator[str]:
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict | list):
            yield from _strings(item)


def _edited(value: Any, edit: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _edited(item, edit) for key, item in value.items()}
    if isinstance(value, list):
        return [_edited(item, edit) for item in value]
    return edit(value) if isinstance(value, str) else value
