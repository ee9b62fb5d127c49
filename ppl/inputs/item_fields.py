"""Which fields hold an item's prompt, choices and answer, and the forms in which people save the choices."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ppl.errors import BadRowError, is_on_command_line, option
from ppl.inputs.answers import FIRST_IS_RIGHT, could_be_answer, is_like_an_answer, is_row_number
from ppl.inputs.chats import holds_messages, repeats
from ppl.inputs.documents import is_sequence, shared_length
from ppl.inputs.fields import (
    Roles,
    as_list,
    find_field,
    fold_name,
    list_names,
    quote_name,
    split_name,
    squeeze_name,
)
from ppl.inputs.items import Item
from ppl.inputs.joins import TAKES_NO_SPACE
from ppl.inputs.readers.options import Template
from ppl.inputs.shapes import Shape

# What well-known tasks call an item's fields, in lower case and with nothing between the words.
_PASSAGE = re.compile("passage|context|article|paragraph|story")
_PROMPT = re.compile(
    f"{_PASSAGE.pattern}|prompt|question(stem|text)?|ctx|goal|query|instruction|inputs?|sentence|premise"
    "|problem|stem"
)
_ANSWER = re.compile("(answer|label|gold|target|correct)(s|key|index|idx|id|label|answer|option|choice)?|cop")
_MARK = re.compile("(is)?(label|correct|right|gold|answer|target)(s|answer)?")
# Fields that speak about an item, and so are not its prompt however long they are.
_METADATA = re.compile(
    "(id|name|source|category|subject|topic|title|phenomenon|paradigm|gloss|note|comment|explanation|rationale"
    "|reason|critique|feedback|license|citation)s?"
)
# A missing or hidden answer is refused later, with its own message.
_YES_OR_NO = ("yes", "no", "", "none", "nan", "-1")
_RIGHT_CHOICE = re.compile(r"(?<![a-z])(?<!not.)(good|chosen|correct)(?![a-z])", re.IGNORECASE)
_MARKS = dict.fromkeys(["0", "0.0", "false"], False) | dict.fromkeys(["1", "1.0", "true"], True)
NOT_AN_ITEM = 'an item needs "choices", or else "chosen" and "rejected", or the fields of a well-known task.'


@dataclass(frozen=True)
class AnswerSource:
    """What says which of an item's choices is right. With neither a field nor a choice, it is the first."""

    field: str | None = None
    # The field of the choice that is always right.
    choice: str | None = None
    # Whether the user has said that the rows have no answer.
    is_first: bool = False

    @property
    def is_open(self) -> bool:
        return not (self.field or self.choice or self.is_first)

    @property
    def roles(self) -> Roles:
        if self.choice:
            return ("answer", self.choice), ("answer_format", "always right")
        return (("answer", self.field),) if self.field else (FIRST_IS_RIGHT,) if self.is_first else ()


def is_pair(choices: Sequence[str]) -> bool:
    return set(map(fold_name, choices)) == {"chosen", "rejected"}


def find_prompt(names: Sequence[str]) -> Template | list[str]:
    """Find an item's prompt among the fields that its shape does not name. A list has several that may be it."""
    found = [name for name in names if _PROMPT.fullmatch(squeeze_name(name))]
    if name := find_field("prompt", found):
        found = [name, *(other for other in found if _PASSAGE.fullmatch(squeeze_name(other)))]
    found.sort(
        key=lambda name: (not _PASSAGE.fullmatch(squeeze_name(name)), squeeze_name(name) != "instruction")
    )
    match [squeeze_name(name) for name in found]:
        case [] | [_] | ["instruction", "input"]:
            pass
        case [first, second] if _PASSAGE.fullmatch(first) and not _PASSAGE.fullmatch(second):
            pass
        case _:
            return found
    return tuple(("\n" * bool(at), name) for at, name in enumerate(found))


def is_like_a_passage(name: str) -> bool:
    words = split_name(name)
    return words in (["text"], ["history"]) or any(map(_PASSAGE.fullmatch, words[-1:]))


def has_question(prompt: Template) -> bool:
    return not all(is_like_a_passage(name or "") for _, name in prompt)


def find_left_out(
    unread: Mapping[str, Any], prompt: Any, choices: list[Any], lacks_question: bool
) -> str | None:
    """Find a field that is named like a passage or, if no question was found, holds prose."""
    for name, value in unread.items():
        text = value.strip() if isinstance(value, str) else ""
        if fold_name(name) == "history" and is_sequence(value) and len(value):
            return name
        if not text or any(repeats(each, text) for each in (prompt, *choices)):
            continue
        if is_like_a_passage(name):
            # A "text" that holds the prompt is the whole item, written out for training.
            if not (name == "text" and isinstance(prompt, str) and prompt and repeats(text, prompt)):
                return name
        elif lacks_question and _is_prose(text) and not any(map(_METADATA.fullmatch, split_name(name)[-1:])):
            return name
    return None


def _is_prose(text: str) -> bool:
    words = max(len(text.split()), len(TAKES_NO_SPACE.findall(text)) // 2)
    return words >= 5 or text[-1] in "?？" or (words >= 3 and text[-1] in ".:。")


def begin_alike(choices: list[Any]) -> bool:
    """Tell whether two texts begin with several of the same words, which are then their prompt."""
    first, second = (str(choice).split() for choice in choices[:2])
    return shared_length(first, second) >= 3


def is_yes_or_no(answer: Any, row: Mapping[str, Any]) -> bool:
    """Tell whether a row has such an answer, and nothing that could be choices of its own."""
    has_list = any(is_sequence(value) and len(value) > 1 for value in row.values())
    is_truth = _read_mark(answer) is not None or str(answer).strip().lower() in _YES_OR_NO
    return is_truth and not has_list and all(len(family) == 1 for family in _list_families(row))


def _list_families(names: Iterable[str]) -> list[list[str]]:
    """Group the names that differ only in a last number or letter, with the largest group first."""
    families = defaultdict(list)
    for name in names:
        families[re.sub(r"([0-9]+|(?<![A-Za-z])[A-Za-z]|(?<=[a-z])[A-Z])$", "#", name)].append(name)
    return sorted(families.values(), key=len, reverse=True)


def find_answer(
    shape: Shape, choices: Sequence[str], names: Sequence[str], given: str | None, is_in_file: bool
) -> AnswerSource:
    """Find what says which choice is right. `names` are the fields with no role yet, and `given` is the user's."""
    marked = [name for name in choices if _RIGHT_CHOICE.search(name)] if len(choices) > 1 else []
    choice = (shape.answer and find_field(shape.answer, choices)) or (marked[0] if len(marked) == 1 else None)
    if given is not None:
        return AnswerSource(given) if given else AnswerSource(choice=choice, is_first=not choice)
    if choice and (shape.answer or not find_field("answer", names)):
        return AnswerSource(choice=choice)
    if name := find_field(shape.answer or "answer", names) or find_field("answer", names):
        return AnswerSource(name)
    found = [name for name in names if _ANSWER.fullmatch(squeeze_name(name))]
    remedy = f"Name it with {option('answer_field')}." if is_in_file else 'Name it "answer".'
    if len(found) > 1:
        raise BadRowError(f"the fields {list_names(found)} could each be the answer. {remedy}")
    if shape.answer and not found:
        raise BadRowError(
            f"no field {quote_name(shape.answer)} with the answer. If it is in another field, {remedy.lower()} "
            "If the answers are in a file of their own, add them to the rows."
        )
    return AnswerSource(found[0] if found else None)


def split_choices(value: Any, answer: AnswerSource) -> tuple[list[Any], list[Any], list[Any]]:
    """Split the field that holds all choices into them, their labels, and a mark for each that says if it is right."""
    if isinstance(value, Mapping) and not holds_messages(value):
        for texts in ("text", "choices"):
            if is_sequence(value.get(texts)):
                columns = {key: list(each) for key, each in value.items() if is_sequence(each)}
                return _split_columns(columns.pop(texts), columns, "label", answer)
        # Arrow gives every object the keys of all the others, as nulls.
        kept = {key: each for key, each in value.items() if each is not None}
        if not answer.field and any(_read_mark(each) is not None for each in kept.values()):
            return list(kept), [], list(kept.values())
        return list(kept.values()), list(kept), []
    if not is_sequence(value) or holds_messages(value):
        return [], [], []
    for text, label in (("text", "label"), ("value", "key")):
        if len(value) and all(isinstance(each, Mapping) and text in each for each in value):
            columns = {key: [each.get(key) for each in value] for one in value for key in one}
            return _split_columns(columns.pop(text), columns, label, answer)
    return list(value), [], []


def _split_columns(
    texts: list[Any], columns: dict[Any, list[Any]], label: str, answer: AnswerSource
) -> tuple[list[Any], list[Any], list[Any]]:
    """Find the labels and the marks among the lists that have a value for each choice."""
    labels = columns.get(label, columns.get("labels", []))
    are_names = len({str(each) for each in labels if each is not None}) == len(labels)
    labels = labels if are_names else []
    keys = [
        key
        for key, values in columns.items()
        if any(each is not None for each in values) and not answer.field
    ]
    # A key such as "is_correct" says more than "label" does.
    for key in sorted(keys, key=lambda key: key == label):
        is_a_mark = None not in map(_read_mark, columns[key]) or columns[key] is not labels
        if _MARK.fullmatch(squeeze_name(str(key))) and is_a_mark:
            return texts, labels, [False if each is None else each for each in columns[key]]
    for key in keys if answer.is_open else ():
        if set(map(_read_mark, columns[key])) == {False, True} and not is_row_number(str(key)):
            raise BadRowError(
                f'the choices\' {quote_name(str(key))} could say which is right. If so, rename it to "is_correct".'
            )
    return texts, labels, []


def read_marks(choices: list[Any], marks: list[Any]) -> tuple[list[Any], tuple[int, ...]]:
    """The choices, and the places of those that are marked as right."""
    are_right = list(map(_read_mark, marks))
    if len(marks) != len(choices) or set(are_right) != {False, True}:
        raise BadRowError(
            f"each choice needs a mark of 0 or 1, and some of each, but they are {marks!r:.60}."
        )
    # An empty wrong choice is padding, as an empty piece at the end of a split text is.
    kept = [(choice, mark) for choice, mark in zip(choices, are_right, strict=True) if mark or choice != ""]
    return [choice for choice, _ in kept], tuple(at for at, (_, mark) in enumerate(kept) if mark)


def _read_mark(mark: Any) -> bool | None:
    return _MARKS.get(str(mark).strip().lower())


def read_choices(choices: list[Any], may_be_empty: bool = False) -> list[Any]:
    """Check that each choice is a text or a list of messages."""
    if len(choices) < 2:
        raise BadRowError("an item needs a list of two or more choices.")
    read: list[Any] = []
    for at, choice in enumerate(choices):
        turns = [choice] if isinstance(choice, Mapping) else choice
        if holds_messages(choice) and all(isinstance(turn, Mapping) for turn in turns):
            read.append(list(turns))
        elif not isinstance(choice, str | Real | None):
            raise BadRowError(f"choice {at} must be text or messages, not {choice!r:.60}.")
        elif choice is None or choice != choice or (choice == "" and not may_be_empty):
            raise BadRowError(f"choice {at} is empty, so nothing could be likelier.")
        else:
            read.append(str(choice))
    return read


def _suggest_prompt(texts: Mapping[str, str]) -> dict[str, str]:
    """The flag that makes a prompt of every passage among these fields, and of the likeliest question."""
    passages = [name for name in texts if is_like_a_passage(name) or squeeze_name(name) == "premise"]
    others = [name for name in texts if name not in passages]
    named = [name for name in others if _PROMPT.fullmatch(squeeze_name(name))]
    unnamed = [name for name in others if not passages or (texts[name].strip() and _is_prose(texts[name]))]
    parts = passages + sorted(named or unnamed, key=lambda name: -len(texts[name]))[:1]
    if len(parts) < 2:
        return {"prompt_field": "".join(parts)}
    return {"prompt": ("\\n" if is_on_command_line() else "\n").join(f"{{{name}}}" for name in parts)}


def suggest_flags(row: Mapping[str, Any]) -> BadRowError:
    """The error for a row that fits no shape, with the flags that seem to read it."""
    texts = [
        name
        for name, value in row.items()
        if isinstance(value, str) and not squeeze_name(name).endswith("id")
    ]
    unnamed = [
        name for name in texts if not any(it.fullmatch(squeeze_name(name)) for it in (_PROMPT, _ANSWER))
    ]
    flags = {"choices": "FIELD,FIELD"}
    for names in (*([name] for name in row), *_list_families(row), unnamed):
        # A list such as "context_options" holds prompts, which must not be scored as choices.
        if names and _PASSAGE.match(squeeze_name(names[0])):
            continue
        with suppress(BadRowError):
            values = [row[name] for name in names]
            choices, labels, _ = (
                split_choices(as_list(values[0]), AnswerSource("answer"))
                if len(names) == 1
                else (values, names, [])
            )
            item = Item(None, read_choices(choices), list(map(str, labels)))
            others = [name for name in row if name not in names]
            answers = [name for name in others if could_be_answer(name, [(item, row[name])])]
            answers.sort(
                key=lambda name: (not _ANSWER.fullmatch(squeeze_name(name)), not is_like_an_answer(name))
            )
            prompts = [name for name in others if name in texts and name not in answers]
            flags = {
                "choices": ",".join(names),
                **_suggest_prompt({name: row[name] for name in prompts}),
                "answer_field": next(iter(answers), "FIELD"),
            }
            break
    written = (" " if is_on_command_line() else ", ").join(option(*flag) for flag in flags.items())
    return BadRowError(
        f'no field "choices", and the fields {list_names(list(row)) or "of an empty row"} are not those of a '
        f"known task. Name their roles, perhaps as: {written}"
    )
