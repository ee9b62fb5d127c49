"""A layout is a shape matched to the fields of one input. It reads each row into the standard form of its kind.

Run folders store a checksum of that form, so its keys and their order are part of their format.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from ppl.errors import BadRowError, option
from ppl.inputs import fields, item_fields
from ppl.inputs.answers import list_numbers
from ppl.inputs.chats import (
    BESIDE_CHAT,
    ends_with_answer,
    holds_messages,
    read_history,
    repeats,
    warn_of_chat_fields,
)
from ppl.inputs.documents import Place, is_sequence
from ppl.inputs.fields import GetValue, NestedField, Roles, fold_name, nan_as_null, quote_name
from ppl.inputs.groups import read_group
from ppl.inputs.item_fields import AnswerSource
from ppl.inputs.items import Item
from ppl.inputs.readers.options import ReadOptions, Template
from ppl.inputs.rows import Row
from ppl.inputs.shapes import Kind, Shape

_SCORED_AS = {"ids": "input_ids", "chat": "messages", "item": "choices", "words": "word"}


@dataclass(frozen=True)
class Layout:
    """The fields to read from each row, spelled as the input spells them."""

    shape: Shape
    scored: tuple[str, ...]
    # None for Python objects. Their values are taken as they are, where those of a file are checked and parsed.
    options: ReadOptions | None
    prompt: Template = ()
    # The fields that go with token ids or with a chat, such as "labels" and "tools".
    extras: tuple[str, ...] = ()
    # Alpaca's earlier turns.
    history: str | None = None
    # The marks, such as <image>, by which LlamaFactory's rows refer to the files that they list.
    media: tuple[str, ...] = ()
    id: str | None = None
    # For each of `group_by`, its field if there is one.
    groups: tuple[str | None, ...] = ()
    # Whether the scored field was chosen because it is the only one, and not by its name.
    guessed: bool = False
    # More fields to read: those that may be an item's answer, or those that are given back with a word.
    others: tuple[str, ...] = ()

    @cached_property
    def roles(self) -> Roles:
        """Which fields are read as what."""
        named = {
            "prompt": ", ".join(dict.fromkeys(name for _, name in self.prompt if name)),
            _SCORED_AS.get(self.shape.kind, self.shape.kind): ", ".join(self.scored),
            **{fold_name(name): name for name in self.extras},
            "history": self.history,
            "id": self.id,
        }
        return tuple((role, str(name)) for role, name in named.items() if name)

    @cached_property
    def _roles_outside_chat(self) -> Roles:
        return tuple(pair for pair in self.roles if pair[0] not in (*BESIDE_CHAT, "history"))

    @cached_property
    def names(self) -> list[str]:
        """The columns to read. Those by which the shape is known are among them."""
        needed = (*self._list_fields(), *self.others)
        return list(dict.fromkeys(fields.get_column(name) for name in needed if name is not None))

    @cached_property
    def lists(self) -> tuple[str, ...]:
        """The fields that must hold lists."""
        return {"chat": self.scored, "ids": self.scored + self.extras}.get(self.shape.kind, ())

    def _list_fields(self) -> Iterable[str | None]:
        prompts = (name for _, name in self.prompt)
        return (*self.scored, *prompts, self.history, self.id, *self.extras, *self.groups)

    @cached_property
    def _is_nested(self) -> bool:
        return any(isinstance(name, NestedField) for name in self._list_fields())

    def read_row(self, get: GetValue, place: Place) -> Row:
        get = partial(fields.read_field, get) if self._is_nested else get
        try:
            if self.shape.prompt and self.shape.kind == "completion" and (name := self._find_whole_chat(get)):
                chat = Shape("chat", (name,), self.shape.modes)
                return replace(self, shape=chat, scored=(name,), prompt=(), history=None).read_row(get, place)
            kind, content = self._read_content(get)
            if self.media and (mark := next((it for it in self.media if it in str(content)), None)):
                raise BadRowError(
                    f"its text has {mark} for a file that goes with it, and only text can be scored."
                )
            id = None if self.id is None else fields.as_id(get(self.id))
            groups = [name and read_group(get, name) for name in self.groups]
            roles = self._roles_outside_chat if kind == "completion" else self.roles
            return Row(content, place, id, tuple(groups), kind, roles)
        except BadRowError as error:
            return Row(error, place)

    def _find_whole_chat(self, get: GetValue) -> str | None:
        """The field that holds a whole chat, in a row that only by its names is a prompt and an answer."""
        name = self.scored[0] if self.shape.is_alpaca else str(self.prompt[0][1])
        turns = self._read_turns(nan_as_null(get(name)), name)
        return name if ends_with_answer(turns) and (len(turns) > 1 or not self.shape.is_alpaca) else None

    def _read_content(self, get: GetValue) -> tuple[Kind, Any]:
        kind, name, extras = self.shape.kind, self.scored[0], self._read_extras(get)
        value = nan_as_null(get(name))
        if kind == "completion":
            return self._read_completion(get, self._read_turns(value, name), extras)
        if kind == "chat":
            if isinstance(value := self._read_turns(value, name), str) and self.options:
                raise BadRowError(
                    f"this row has text in place of a list of messages. If that is the assistant's turn, give "
                    f"the user's with {option('prompt_field')} or {option('prompt')}."
                )
            return "chat", {"messages": value} | extras
        if not self.options:
            return kind, value if kind == "text" else {"input_ids": value} | extras
        is_like_ids = isinstance(value, list) and all(type(first) is int for first in value[:1])
        if kind == "text" and not is_like_ids:
            return "text", fields.as_text(value, name)
        if value and isinstance(value, str):
            raise BadRowError(f"the field {quote_name(name)} holds text. Save it as a list of token ids.")
        # A single number under "labels" is the class of the row, and not a label for each token.
        extras = {name: extra for name, extra in extras.items() if not isinstance(extra, int | float)}
        return "ids", {"input_ids": [] if value in (None, "") else value} | extras

    def _read_extras(self, get: GetValue) -> dict[str, Any]:
        return {fold_name(name): nan_as_null(get(name)) for name in self.extras} if self.extras else {}

    def _read_completion(self, get: GetValue, completion: Any, extras: dict[str, Any]) -> tuple[Kind, Any]:
        prompt = self._read_prompt(get, extras)
        if self._is_chat and isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        if self.history and holds_messages(prompt) and fold_name(self.scored[0]) == "output":
            # LlamaFactory trains on the earlier answers too.
            return "chat", {"messages": [*prompt, *completion] if completion else []} | extras
        content = {"prompt": prompt, "completion": completion}
        if holds_messages(prompt) or holds_messages(completion):
            return "reply", content | extras
        if not self.prompt:
            raise BadRowError(f'a mapping with text in "{self.scored[0]}" needs a "prompt" too.')
        if self.options and self.options.separator and prompt and completion:
            content["completion"] = self.options.separator + completion
        if not self.options or self.options.strict:
            warn_of_chat_fields(extras, prompt)
        return "completion", content

    @cached_property
    def _is_chat(self) -> bool:
        """Whether texts are the turns of a chat. Alpaca's are, unless a flag names their prompt."""
        return bool(self.options and self.options.chat) or (self.shape.is_alpaca and bool(self.shape.prompt))

    def _read_prompt(self, get: GetValue, extras: Mapping[str, Any]) -> Any:
        prompt = self._fill_prompt(get)
        if not self.shape.is_alpaca:
            return prompt
        history = read_history(fields.as_list(nan_as_null(get(self.history)))) if self.history else []
        if self._is_chat:
            if isinstance(system := extras.get("system"), str) and system and isinstance(prompt, str):
                # As in LlamaFactory, it counts even if the instruction holds the same words.
                history.insert(0, {"role": "system", "content": system})
            return [*history, {"role": "user", "content": prompt}] if history else prompt
        if (history or extras.get("system")) and not self._has_template:
            raise BadRowError(
                f'its "{"history" if history else "system"}" is part of a chat. Add {option("chat", True)}, or '
                f"write the whole prompt with {option('prompt')}."
            )
        return prompt

    @property
    def _has_template(self) -> bool:
        return self.options is not None and self.options.prompt is not None

    def _fill_prompt(self, get: GetValue) -> Any:
        if not self.prompt:
            return None
        (text, name), *others = self.prompt
        if name and not text and not others:
            return self._read_turns(nan_as_null(get(name)), name)
        prompt = ""
        for at, (text, name) in enumerate(self.prompt):
            value = fields.as_prompt_text(get(name), name) if name else ""
            # Outside the user's own template, what stands between two fields goes if either is empty.
            is_kept = self._has_template or not (at and name) or (prompt and value)
            prompt += (text if is_kept else "") + value
        return prompt

    def _read_turns(self, value: Any, name: str) -> Any:
        """Read a text or a list of messages. A table of chats or of items may hold that list written out."""
        if not self.options:
            return value
        if self.options.chat or self.shape.kind == "item":
            value = fields.as_messages(value, name, self.options.strict, self.options.shapes_version > 1)
        is_chat = holds_messages(value) or (self.options.chat and isinstance(value, list))
        return value if is_chat else fields.as_text(value, name)


@dataclass(frozen=True)
class ItemLayout(Layout):
    """The layout of multiple-choice items. With no choices at all, it only says which flags may read a row."""

    answer: AnswerSource = field(default_factory=AnswerSource)
    # The fields that could each be the prompt, if there are several.
    doubtful: tuple[str, ...] = ()
    # Whether the prompt's field was taken for its usual name, so that whole chats need not repeat it.
    may_skip_prompt: bool = False

    @cached_property
    def roles(self) -> Roles:
        fixed = [("choices", " and ".join(map(quote_name, self.shape.fixed_choices)))]
        return (*super().roles, *(() if self.scored else fixed), *self.answer.roles)

    def _list_fields(self) -> Iterable[str | None]:
        return (*super()._list_fields(), self.answer.field, *self.doubtful)

    def _read_content(self, get: GetValue) -> tuple[Kind, Any]:
        row = {name: get(name) for name in self.others}
        unread, answer = fields.flatten(row), self.answer.field and get(self.answer.field)
        if not (self.scored or (self.shape.fixed_choices and item_fields.is_yes_or_no(answer, unread))):
            raise item_fields.suggest_flags(row) if self.options else BadRowError(item_fields.NOT_AN_ITEM)
        choices, labels, right = self._read_choices(get)
        extras = self._read_extras(get)
        are_whole_chats = all(isinstance(choice, list) and len(choice) > 1 for choice in choices)
        if self.doubtful and not are_whole_chats:
            remedy = (
                f"Use {option('prompt_field')} or {option('prompt')}." if self.options else 'Add "prompt".'
            )
            raise BadRowError(
                f"the fields {fields.list_names(self.doubtful)} could each be the prompt. {remedy}"
            )
        prompt = None if are_whole_chats and self.may_skip_prompt else self._read_prompt(get, extras)
        last = self.prompt[-1][1] if self.prompt else None
        sentence = get(last) if last and fold_name(last) == "sentence" else None
        first = self.shape.answers_from
        return "item", Item(
            prompt,
            choices,
            labels,
            self.answer.field,
            answer,
            int(min(list_numbers(labels), default=0) == 1) if first is None else first,
            (0,) if self.answer.is_first else right,
            {} if self.answer.choice or self.answer.is_first else unread,
            item_fields.is_pair(self.scored),
            self._is_chat,
            len(sentence) if isinstance(sentence, str) else 0,
            self.options.separator if self.options else None,
            extras,
            None if are_whole_chats else self._find_left_out(unread, prompt, choices),
        )

    def _find_left_out(self, unread: dict[str, Any], prompt: Any, choices: list[Any]) -> str | None:
        if self.shape.prompt is not None:
            return None
        if item_fields.is_pair(self.scored):
            needs_question = not item_fields.begin_alike(choices)
        else:
            # Minimal pairs are whole sentences.
            needs_question = "good" not in fields.split_name(self.answer.choice or "")
        lacks_question = needs_question and not item_fields.has_question(self.prompt)
        return item_fields.find_left_out(unread, prompt, choices, lacks_question)

    def _fill_prompt(self, get: GetValue) -> Any:
        names = [str(name) for _, name in self.prompt]
        if self.shape.prompt is None and len(names) == 2 and fold_name(names[1]) == "prompt":
            passage, prompt = (
                nan_as_null(get(names[0])),
                self._read_turns(nan_as_null(get(names[1])), names[1]),
            )
            # A finished prompt may have its passage in it already.
            if passage is None or repeats(prompt, str(passage)):
                return prompt
            if holds_messages(prompt) or not isinstance(passage, str):
                raise BadRowError(
                    f"its prompt lacks the text of {quote_name(names[0])}, and only texts can be joined. To leave "
                    f"that field out, remove it, or read the file with {option('prompt_field', names[1])}."
                )
        return super()._fill_prompt(get)

    def _read_choices(self, get: GetValue) -> tuple[list[Any], list[str], tuple[int, ...]]:
        """The choices, their labels, and which are right if the row shows that without an answer."""
        if not self.scored:
            return list(self.shape.fixed_choices), [], ()
        if len(self.scored) == 1:
            value = get(self.scored[0])
            value = fields.as_list(value) if self.options else value
            choices, labels, marks = item_fields.split_choices(value, self.answer)
            choices, right = item_fields.read_marks(choices, marks) if marks else (choices, ())
            return item_fields.read_choices(choices), [str(label).strip() for label in labels], right
        choices, labels = [], []
        for name in self.scored:
            value = fields.as_list(get(name)) if self.shape.has_lists else get(name)
            if self.shape.split_at and isinstance(value, str) and name != self.answer.choice:
                value = [each.strip() for each in value.split(self.shape.split_at) if each.strip()]
            if is_sequence(value) and len(value) and all(isinstance(each, str) for each in value):
                own = list(value)
            else:
                own = [self._read_turns(value, name) if isinstance(value, str) else value]
            choices += own
            labels += [name.strip()] * len(own)
        right = tuple(at for at, label in enumerate(labels) if label == (self.answer.choice or "").strip())
        return item_fields.read_choices(choices, may_be_empty=item_fields.is_pair(self.scored)), labels, right


@dataclass(frozen=True)
class WordLayout(Layout):
    """The layout of a table with a word in each row."""

    join_by: str = ""

    @cached_property
    def roles(self) -> Roles:
        return (*super().roles, ("join_by", str(self.join_by)))

    def _list_fields(self) -> Iterable[str | None]:
        return (*super()._list_fields(), self.join_by)

    def _read_content(self, get: GetValue) -> tuple[Kind, Any]:
        if (value := read_group(get, self.join_by)) is None:
            raise BadRowError(f"it has no value in {quote_name(self.join_by)}, so it belongs to no text.")
        word = fields.as_prompt_text(get(self.scored[0]), self.scored[0]).strip()
        return "words", {"word": word, "value": value, "cells": {name: get(name) for name in self.others}}
