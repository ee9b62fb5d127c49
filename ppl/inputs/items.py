"""An item of a multiple-choice task, from the forms in which people save it."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from string import ascii_uppercase
from typing import Any

import regex

from ppl.core.word_spans import UNSPACED
from ppl.errors import BadRowError
from ppl.inputs.chats import BESIDE_CHAT, check_repeats_prompt, holds_messages, read_message
from ppl.inputs.documents import is_sequence, shared_length, utf8
from ppl.inputs.shapes import Kind

# What well-known tasks call an item's prompt and its answer, in lower case and with nothing between the words.
_OTHER_NAMES = {
    "prompt": re.compile(
        "prompt|question(stem|text)?|ctx|context|goal|query|instruction|inputs?|sentence|premise"
    ),
    "answer": re.compile(
        "(answer|label|gold|target|correct)(s|key|index|idx|id|label|answer|option|choice)?|cop"
    ),
}
NOT_AN_ITEM = 'an item needs "choices", or else "chosen" and "rejected".'
IF_MISSING = {"prompt": "there is no prompt", "answer": "the first choice is always right"}
# No space goes beside white space, a script without spaces, or the full-width punctuation of such a script.
_TAKES_NO_SPACE = regex.compile(rf"[\s{UNSPACED}\u3000-\u30ff\uff01-\uff9f]")


class AnswerPastEndError(BadRowError):
    """The error for an answer that equals the number of choices, as it may if it counts from 1."""


@dataclass(frozen=True)
class Item:
    """A multiple-choice item: a row with a prompt and a completion for each choice, and which is right."""

    kind: Kind
    rows: list[dict[str, Any]]
    bytes: tuple[int, ...]
    answer: int


def read_item(row: Mapping[str, Any], separator: str | None, chat: bool) -> Item:
    """Read an item from its standard form. With `chat` or messages, each choice is the assistant's turn."""
    choices, labels = _split_choices(row)
    if not is_sequence(choices) or holds_messages(choices) or len(choices) < 2:
        raise BadRowError("an item needs a list of two or more choices.")
    choices = [_read_choice(choice, at) for at, choice in enumerate(choices)]
    answer, prompt = _read_answer(row.get("answer", 0), choices, labels), row.get("prompt")
    if chat or row.get("chat") or any(map(holds_messages, (prompt, *choices))):
        return _read_chat_item(
            prompt, choices, answer, {name: row[name] for name in BESIDE_CHAT if name in row}
        )
    prompt = utf8(prompt).decode()
    # The prompt's last white space is scored, as in lm-eval: it may join one choice's token and not another's.
    context = prompt.rstrip()
    completions = (prompt[len(context) :] + _pick_separator(prompt, it, separator) + it for it in choices)
    rows = [{"prompt": context, "completion": completion} for completion in completions]
    return Item("completion", rows, tuple(len(utf8(choice)) for choice in choices), answer)


def find_unread_fields(
    names: Iterable[Any], first_choice: str, **is_found: bool
) -> Iterator[tuple[str, str]]:
    """The fields that look like a missing prompt or answer, each after its role. `first_choice` is a field."""
    # A preference pair says which choice is right by its name.
    is_found["answer"] |= _squeeze_name(first_choice) == "chosen"
    for name in names:
        for role, known in _OTHER_NAMES.items():
            if not is_found[role] and known.fullmatch(_squeeze_name(name)):
                yield role, str(name)


def are_whole_chats(row: Mapping[str, Any]) -> bool:
    """Whether each choice holds its own prompt, as a turn before its answer."""
    choices, _ = _split_choices(row)
    return is_sequence(choices) and all(
        is_sequence(it) and holds_messages(it) and len(it) > 1 for it in choices
    )


def _squeeze_name(name: Any) -> str:
    return re.sub(r"[\W_]", "", str(name).casefold())


def _split_choices(row: Mapping[str, Any]) -> tuple[Any, Any]:
    choices = row["choices"]
    # ARC and OpenBookQA save them as a mapping.
    return (choices.get("text"), choices.get("label")) if isinstance(choices, Mapping) else (choices, None)


def _pick_separator(prompt: str, choice: str, given: str | None) -> str:
    if given is not None:
        return given
    return " " if prompt and not _TAKES_NO_SPACE.search(prompt[-1] + choice[0]) else ""


def _read_choice(choice: Any, at: int) -> Any:
    turns = [choice] if isinstance(choice, Mapping) else choice
    if holds_messages(choice) and all(isinstance(turn, Mapping) for turn in turns):
        return list(turns)
    if not isinstance(choice, str | Real | None):
        raise BadRowError(f"choice {at} must be text or messages, not {choice!r:.60}.")
    if choice in (None, "") or choice != choice:
        raise BadRowError(f"choice {at} is empty, so nothing could be likelier.")
    return str(choice)


def _read_chat_item(prompt: Any, choices: list[Any], answer: int, beside: dict[str, Any]) -> Item:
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
    rows = [{"prompt": prompt, "completion": own} | beside for own in turns]
    return Item("reply", rows, tuple(_count_bytes(own, at) for at, own in enumerate(turns)), answer)


def _count_bytes(turns: Sequence[Mapping[str, Any]], at: int) -> int:
    messages = (read_message(turn, is_padded=True) for turn in turns)
    parts = (message.get(key) for message in messages for key in ("content", "tool_calls"))
    if size := sum(len(utf8(str(part))) for part in parts if part):
        return size
    raise BadRowError(f"choice {at} is empty, so nothing could be likelier.")


def _read_answer(answer: Any, choices: list[Any], labels: Any) -> int:
    """Find the right choice from a number that counts from 0, a label, a letter, or the choice's own text."""
    numbers = range(len(choices))
    if isinstance(answer, str):
        text = answer.strip()
        found = {at for at in numbers if isinstance(choices[at], str) and choices[at].strip() == text}
        if is_sequence(labels) and text in list(labels)[: len(choices)]:
            return list(labels).index(text)
        # Choices may repeat, and the first of them is the one that gets picked.
        found = set(sorted(found)[:1])
        found |= {
            at for at in numbers if text.upper() in (str(at), f"{at}.0", ascii_uppercase[at : at + 1] or None)
        }
    else:
        answer = answer.item() if hasattr(answer, "item") and not is_sequence(answer) else answer
        found = {at for at in numbers if isinstance(answer, Real) and answer == at}
    if len(found) > 1:
        raise BadRowError(
            f"the answer {answer!r:.60} could be the text of one choice or the place of another. "
            "Save it as a number in JSON or Parquet, counting from 0."
        )
    if not found:
        is_past_end = str(answer).strip().removesuffix(".0") == str(len(choices))
        raise (AnswerPastEndError if is_past_end else BadRowError)(
            f"the answer {answer!r:.60} is none of its {len(choices)} choices. "
            f"Give a number from 0 to {len(choices) - 1}, a letter from A, or the choice's text."
            + (" If your answers count from 1, take 1 from each." if is_past_end else "")
        )
    return found.pop()
