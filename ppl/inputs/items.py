"""A multiple-choice item, and the completions that are scored for it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ppl.errors import BadRowError
from ppl.inputs.chats import check_repeats_prompt, holds_messages, read_message
from ppl.inputs.documents import shared_length, utf8
from ppl.inputs.joins import pick_separator

# An underscore inside a name, as in snake_case, is no blank.
_BLANK = re.compile(r"(?<![A-Za-z0-9_])_++|_++(?![A-Za-z0-9])")


@dataclass(frozen=True)
class Item:
    """An item as its row saves it. Each choice is a text or a list of messages."""

    prompt: Any
    choices: list[Any]
    # What an answer may call each choice.
    labels: Sequence[str] = ()
    # The field that says which choice is right, if there is one, and its value.
    answer_field: str | None = None
    answer: Any = None
    # What a numbered answer counts from, if the file leaves it open.
    answers_from: int = 0
    # The places of the right choices. If the row has a field for them, `answers.py` fills them in.
    right: tuple[int, ...] = ()
    # The values of the fields that were not read, and may say which is right.
    unread: Mapping[str, Any] = field(default_factory=dict)
    # Whether the choices are "chosen" and "rejected".
    is_pair: bool = False
    is_chat: bool = False
    # How many of the prompt's last characters are a sentence that may have a blank.
    sentence_length: int = 0
    separator: str | None = None
    # The fields that go with a chat, such as "tools".
    extras: Mapping[str, Any] = field(default_factory=dict)
    # A field that was not read, and seems to be a part of the prompt.
    left_out: str | None = None


@dataclass(frozen=True)
class Choice:
    """A prompt and a completion, each a text or messages, and the text by whose length the score is divided."""

    prompt: Any
    completion: Any
    text: str


def list_choices(item: Item, separator: str | None, chat: bool) -> list[Choice]:
    """List what is scored for each choice. With `chat` or messages, each choice is the assistant's turn."""
    if chat or item.is_chat or any(map(holds_messages, (item.prompt, *item.choices))):
        return _list_replies(item.prompt, item.choices)
    prompt, choices = utf8(item.prompt).decode(), item.choices
    if item.is_pair and not prompt:
        # Each of the pair begins with its prompt. That ends before the word in which they differ.
        shared = min(shared_length(choices[0], other) for other in choices)
        cut = max(0, *(choices[0].rfind(space, 0, shared) for space in " \n"))
        prompt, choices, separator = choices[0][:cut], [choice[cut:] for choice in choices], ""
    if blank := _BLANK.search(prompt, len(prompt) - item.sentence_length):
        prompt, ending = prompt[: blank.start()], prompt[blank.end() :].strip()
        if ending:
            # As in lm-eval's Winogrande, only the rest of the sentence is scored, so that a rare name costs nothing.
            return [replace(_join(prompt + it, ending, separator), text=prompt + it) for it in choices]
        separator = ""
    return [_join(prompt, choice, separator) for choice in choices]


def _join(prompt: str, choice: str, separator: str | None) -> Choice:
    # The prompt's last white space is scored, as in lm-eval: it may join one choice's token and not another's.
    context = prompt.rstrip()
    return Choice(
        context, prompt[len(context) :] + pick_separator(prompt, choice, separator) + choice, choice
    )


def _list_replies(prompt: Any, choices: list[Any]) -> list[Choice]:
    turns = [[{"role": "assistant", "content": it}] if isinstance(it, str) else it for it in choices]
    # Choices that are whole chats begin with their prompt, whether or not the row has it again.
    shared = min(min(shared_length(turns[0], other), len(other) - 1) for other in turns)
    prompt = [prompt] if isinstance(prompt, Mapping) else prompt
    if holds_messages(prompt):
        repeats_prompt = turns[0][: len(prompt)] == list(prompt)
    else:
        prompt = utf8(prompt).decode()
        repeats_prompt = not prompt or turns[0][0].get("role") != "assistant"
    if shared and repeats_prompt:
        check_repeats_prompt([read_message(turn, is_padded=True) for turn in turns[0]], prompt)
        prompt, turns = turns[0][:shared], [own[shared:] for own in turns]
    if not len(prompt):
        raise BadRowError("a choice between chat turns needs a prompt, or chats that begin alike.")
    return [Choice(prompt, own, _spell_turns(own)) for own in turns]


def _spell_turns(turns: Sequence[Mapping[str, Any]]) -> str:
    messages = (read_message(turn, is_padded=True) for turn in turns)
    parts = (message.get(key) for message in messages for key in ("content", "tool_calls"))
    return "".join(str(part) for part in parts if part)
