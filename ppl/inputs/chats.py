"""A chat in the one form that templates take, from the forms in which people save it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ppl.errors import BadRowError, option, warn
from ppl.inputs.documents import is_sequence

Message = dict[str, Any]
ROLES = frozenset({"system", "developer", "user", "assistant", "tool", "ipython"})
OTHER_ROLE_NAMES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "chatbot", "function_call"], "assistant"),
    **dict.fromkeys(["function", "function_response", "observation"], "tool"),
}
# The fields of a row that may come with its messages.
BESIDE_CHAT = ("tools", "functions", "chat_template_kwargs", "system")
# The keys by which trainers leave a turn out of the loss, each with the value that does so.
_LOSS_MARKS = {
    **dict.fromkeys(["weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"], False),
    **dict.fromkeys(["train", "training", "trainable"], False),
    "masked": True,
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")
_NOT_A_CHAT = 'a chat must be a list of messages, each with "role" and "content", or with "from" and "value".'


@dataclass(frozen=True, slots=True)
class Chat:
    """Messages for a chat template, and which of the assistant's turns to score."""

    messages: list[Message]
    scored: list[int]
    # What else the template is given, such as `tools` and `enable_thinking`.
    variables: dict[str, Any] = field(default_factory=dict)
    # A line for each part of the row that is not followed.
    omissions: tuple[str, ...] = ()


@dataclass(frozen=True)
class ChatReading:
    """How to read the chats of one input."""

    last_turn: bool = False
    # Arrow gives every object the keys of all the others, as nulls. There, a null is no argument of a call.
    from_arrow: bool = False


def read_chat(row: Mapping[str, Any], answer: Any, prompt: Any, reading: ChatReading) -> Chat:
    """Read a chat from an answer and its unscored prompt. Each is a list of messages, or one turn's text."""
    if answer is None or (is_sequence(answer) and not len(answer)):
        return Chat([], [])
    if isinstance(answer, str) and prompt is None:
        raise BadRowError(_NOT_A_CHAT)
    before, saved = _list_messages(prompt, "user"), _list_messages(answer, "assistant")
    # A row that was once in Arrow shows it by its null "tool_calls".
    is_padded = reading.from_arrow or any(each.get("tool_calls", ()) is None for each in (*before, *saved))
    context, messages = ([read_message(each, is_padded) for each in part] for part in (before, saved))
    if _holds_its_prompt(messages, context, isinstance(prompt, str)):
        first = 0 if isinstance(prompt, str) else len(context)
        check_repeats_prompt(messages, prompt)
    else:
        first, messages, saved = len(context), context + messages, before + saved
    system = _read_system_prompt(row)
    is_unread = bool(system) and not any(
        repeats(each, system) for each in messages[:1] + _list_system_turns(messages)
    )
    # ShareGPT's field always counts. Elsewhere it may only repeat a text that was merged into the first turn.
    if system and (is_unread or "from" in saved[0]) and messages[0]["role"] not in ("system", "developer"):
        is_unread = False
        opening = {"role": "system", "content": system}
        first, messages, saved = first + 1, [opening, *messages], [opening, *saved]
    turns = [turn for turn in range(first, len(messages)) if messages[turn]["role"] == "assistant"]
    scored = [turn for turn in turns[-1 if reading.last_turn else 0 :] if _is_scored(saved[turn])]
    return Chat(
        messages, scored, _read_variables(row, is_padded), tuple(_find_omissions(messages, saved, is_unread))
    )


def read_history(history: Any) -> list[Message]:
    """Read Alpaca's earlier turns, which are pairs of an instruction and its answer."""
    if history is None or (isinstance(history, str) and not history):
        return []
    if not is_sequence(history) or not all(is_sequence(pair) and len(pair) == 2 for pair in history):
        raise BadRowError(
            f'"history" must be a list of pairs of an instruction and its answer, not {history!r:.60}.'
        )
    roles = ("user", "assistant")
    return [
        {"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)
    ]


def ends_with_answer(messages: Any) -> bool:
    """Tell whether these are messages of which the assistant has the last."""
    last = messages[-1] if is_sequence(messages) and holds_messages(messages) else None
    return isinstance(last, Mapping) and read_message(last, is_padded=True)["role"] == "assistant"


def check_repeats_prompt(messages: list[Message], prompt: Any) -> None:
    """Refuse a whole chat that lacks the text of its row's prompt, since it takes that prompt's place."""
    if isinstance(prompt, str) and not any(_holds_text(message["content"], prompt) for message in messages):
        raise BadRowError(
            "its messages begin with a user's turn of their own, and do not repeat its prompt. Put the prompt "
            f"into the messages. To score them without it, remove the field, or read the file with "
            f"{option('prompt_field', '')}."
        )


def _holds_text(content: Any, text: str) -> bool:
    return text in str(content) or "".join(text.split()) in "".join(str(content).split())


def repeats(turns: Any, text: str) -> bool:
    """Tell whether a text, a message or one of several holds this text as whole words."""
    if is_sequence(turns):
        return any(repeats(turn, text) for turn in turns)
    content = turns.get("content", turns.get("value")) if isinstance(turns, Mapping) else turns
    if content is None or not _holds_text(content, text):
        return False
    whole, part = (" ".join(["", *re.findall(r"[A-Za-z0-9]+|\S", it), ""]) for it in (str(content), text))
    return part in whole or not text.strip()


def warn_of_chat_fields(beside: Mapping[str, Any], prompt: Any) -> None:
    """Warn of the fields that only a chat template would write, in a row that is scored without one."""
    for name, value in beside.items():
        if (
            value is not None
            and str(value).strip() not in ("", "[]", "{}")
            and not repeats(prompt, str(value))
        ):
            warn(
                f'The field "{name}" is left out, since only a chat has a place for it. '
                f"To read it, add {option('chat', True)}, or name it in {option('prompt')}."
            )


def _list_system_turns(messages: list[Message]) -> list[Message]:
    return [message for message in messages if message["role"] in ("system", "developer")]


def _read_system_prompt(row: Mapping[str, Any]) -> str:
    """Read the system prompt that is saved beside the messages, as a text or a list of text parts."""
    system = row.get("system")
    if is_sequence(system):
        return "".join(_read_text_part(part) or "" for part in _copy_as_json(system, True))
    return system if isinstance(system, str) else ""


def _find_omissions(
    messages: list[Message], saved: list[Mapping[str, Any]], has_two_systems: bool
) -> Iterator[str]:
    if has_two_systems:
        yield 'Chats whose own system message takes the place of their "system" field'
    for message, marks in zip(messages, saved, strict=True):
        if message["role"] != "assistant" and (marks.get("train") is True or marks.get("trainable") is True):
            yield "Turns that are marked for training but not scored, since they are not the assistant's"


def _holds_its_prompt(messages: list[Message], prompt: list[Message], was_text: bool) -> bool:
    """Tell whether a chat begins with its prompt, as "chosen" does in many preference sets."""
    if was_text:
        roles = (message["role"] for message in messages if message["role"] in ("user", "assistant"))
        return next(roles, None) == "user"
    return messages[: len(prompt)] == prompt


def _list_messages(messages: Any, role: str) -> list[Mapping[str, Any]]:
    if isinstance(messages, str):
        return [{"role": role, "content": messages}]
    if isinstance(messages, Mapping):
        messages = [messages]
    if messages is None:
        return []
    if not is_sequence(messages) or not all(isinstance(message, Mapping) for message in messages):
        raise BadRowError(_NOT_A_CHAT)
    return list(messages)


def read_message(saved: Mapping[str, Any], is_padded: bool) -> Message:
    role = saved.get("role")
    if len(saved) == 2 and type(saved.get("content")) is str and type(role) is str and role in ROLES:
        # Most messages are in this form already.
        return dict(saved)
    # Templates test whether a key exists, so null ones must go.
    message = {key: _copy_as_json(value, is_padded) for key, value in saved.items() if value is not None}
    message.pop("weight", None)
    for theirs, ours in (("from", "role"), ("value", "content")):
        if theirs in message and ours not in message:
            message[ours] = message.pop(theirs)
    role = message.get("role")
    if not isinstance(role, str) or saved.keys().isdisjoint(
        ("content", "value", "tool_calls", "function_call", *_REASONING)
    ):
        raise BadRowError(_NOT_A_CHAT)
    if role.strip().lower() == "assistant" and isinstance(message.get("content"), list):
        _move_parts(message)
    name = role.strip().lower()
    message["role"] = name if name in ROLES else OTHER_ROLE_NAMES.get(name, role)
    calls = message.pop("content", None) if name == "function_call" else message.pop("function_call", None)
    if calls := _parse_json(message.pop("tool_calls", None) or calls, "a message's tool calls"):
        message["tool_calls"] = [_read_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if message.get("audio"):
        raise BadRowError("a message holds audio, and only text can be scored.")
    message["content"] = _read_content(message.get("content", message.pop("refusal", "")), message["role"])
    reasoning = next((message[key] for key in _REASONING if key in message), None)
    if reasoning is not None:
        if not isinstance(reasoning, str):
            raise BadRowError(f"a message's reasoning must be text, not {reasoning!r:.60}.")
        # Templates know it under either name.
        message |= {"thinking": reasoning, "reasoning_content": reasoning}
    return message


def _move_parts(message: Message) -> None:
    """Move the reasoning and the tool calls that LlamaFactory saves among a turn's parts to their own keys."""
    parts, message["content"] = message["content"], []
    for part in parts:
        match part:
            case {"type": "reasoning", "value": str(text)}:
                message["reasoning_content"] = message.get("reasoning_content", "") + text
            case {"type": "tool_call", "value": call}:
                message.setdefault("tool_calls", []).append(_parse_json(call, "a message's tool calls"))
            case _:
                message["content"].append(part)


def _read_content(content: Any, role: str) -> Any:
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        texts = [_read_text_part(part) for part in content]
        if None not in texts:
            return "".join(map(str, texts))
        part = content[texts.index(None)]
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(kind, str) and (role != "tool" or any(m in kind for m in ("image", "audio", "video"))):
            raise BadRowError(f"a message has a part of type {kind!r:.60}, and only text can be scored.")
    if role in ("tool", "ipython"):
        # A tool may return any data, which the template writes in its own way.
        return content
    raise BadRowError(f"a message's content must be text or a list of text parts, not {content!r:.60}.")


def _read_text_part(part: Any) -> str | None:
    is_text = isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS
    text = part.get("text", part.get("value")) if is_text and (part.keys() & {"text", "type"}) else None
    return text if isinstance(text, str) else None


def _read_call(call: Any) -> dict[str, Any]:
    """Read a tool call into OpenAI's form, but with its arguments as an object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRowError(f'a tool call needs a function with a "name", and this one is {call!r:.60}.')
    arguments = _parse_json(function.get("arguments") or {}, "a tool call's arguments")
    if function is call:
        call = {key: function.pop(key) for key in ("id", "type") if key in function}
    return call | {"type": call.get("type", "function"), "function": function | {"arguments": arguments}}


def _is_scored(saved: Mapping[str, Any]) -> bool:
    marks = {key: _copy_as_json(saved[key], True) for key in _LOSS_MARKS if saved.get(key) is not None}
    for key, value in marks.items():
        if value not in (0, 1):
            raise BadRowError(
                f'a message\'s "{key}" must be 0 or 1, false or true, not {value!r:.60}. '
                "A turn is scored whole or not at all. If the key means something else, rename it."
            )
    if any(value == _LOSS_MARKS[key] for key, value in marks.items()):
        return False
    # Axolotl marks ranges of a turn's text.
    ranges = _copy_as_json(saved.get("train_detail"), True)
    if isinstance(ranges, list) and any(isinstance(it, dict) and not it.get("train") for it in ranges):
        raise BadRowError(
            'a message\'s "train_detail" leaves part of it out, and a turn is scored whole or not at all. '
            'Remove that key, or save the row as "input_ids" with "labels".'
        )
    return True


def _read_variables(row: Mapping[str, Any], is_padded: bool) -> dict[str, Any]:
    def saved(name: str, kind: type) -> Any:
        value = row.get(name)
        if value is None or (isinstance(value, str) and not value):
            return kind()
        # In a schema, a null is a parameter of another tool, unless it is a default.
        value = _parse_json(_copy_as_json(value, True, () if is_padded else ("default",)), f'"{name}"')
        if not isinstance(value, kind) or (
            isinstance(value, list) and not all(isinstance(v, dict) for v in value)
        ):
            raise BadRowError(f'"{name}" must be {"a list of objects" if kind is list else "an object"}.')
        return value

    tools = saved("tools", list) or [{"type": "function", "function": f} for f in saved("functions", list)]
    return saved("chat_template_kwargs", dict) | ({"tools": tools} if tools else {})


def _parse_json(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRowError(f"{what} must be JSON, not {value!r:.60}.") from None


def _copy_as_json(value: Any, drops_nulls: bool, kept: Sequence[str] = ()) -> Any:
    """A copy made of JSON's types alone. A template could call the methods of any other object."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {
            key: _copy_as_json(item, drops_nulls, kept)
            for key, item in value.items()
            if item is not None or not drops_nulls or key in kept
        }
    if is_sequence(value):
        return [_copy_as_json(item, drops_nulls, kept) for item in value]
    if isinstance(value, str):
        return str.__str__(value)
    return value.item() if isinstance(value, np.number | np.bool_) else str(value)


def holds_messages(value: Any) -> bool:
    first = next(iter(value), None) if is_sequence(value) else value
    return isinstance(first, Mapping) and ("role" in first or "from" in first)
