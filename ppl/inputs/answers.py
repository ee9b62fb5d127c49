"""Which choice an answer means. A file writes all its answers in one notation, which is the one that most fit."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from numbers import Real
from typing import Any

from ppl.errors import BadRowError, PplError, option
from ppl.inputs.documents import is_sequence
from ppl.inputs.fields import as_list, nan_as_null, quote_name, split_name, squeeze_name
from ppl.inputs.items import Item
from ppl.inputs.joins import ROWS_SAMPLED
from ppl.inputs.rows import Row

_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
_NUMBERED = re.compile("([^0-9]*)([0-9]{1,9})")
_TRUTH = {"true": True, "yes": True, "false": False, "no": False}
# A row's own number is in range by chance, in a short file or an item that is judged by itself.
_ROW_NUMBER = re.compile(
    r"(pair|question|q|row|item|example|sample|prompt|task|doc|u)?(id|idx|ind|index)|unnamed\d+"
)
_LIKE_AN_ANSWER = re.compile(
    r"\b(answer(key)?|solution|(ground)?truth|gold(en)?|correct)s?\b(?!.* (type|format|source|category)$)"
)
FIRST_IS_RIGHT = ("answer_format", "the first choice is right")
_NUMBERS = ("numbers from 0", "numbers from 1")


def _find_label(item: Item, answer: str) -> int | None:
    return next((at for at, label in enumerate(item.labels) if label.casefold() == answer.casefold()), None)


def _find_letter(item: Item, answer: str) -> int | None:
    if not (letter := _LETTER.fullmatch(answer)):
        return None
    if item.labels and all(map(_LETTER.fullmatch, item.labels)):
        return _find_label(item, letter[1])
    return ord(letter[1].upper()) - ord("A")


def _find_number(first: int, item: Item, answer: str) -> int | None:
    if not (number := re.fullmatch(r"([0-9]{1,9})(\.0)?", answer)):
        return None
    # Numbered choices keep their numbers in whatever order they are listed.
    own, rank = list_numbers(item.labels), int(number[1]) - first
    return own.index(sorted(own)[rank]) if 0 <= rank < len(own) else rank


def list_numbers(labels: Sequence[str]) -> list[int]:
    """The numbers of labels that differ in nothing else, as option1 and option2 do. Other labels have none."""
    parts = [found.groups() for label in labels if (found := _NUMBERED.fullmatch(label))]
    is_series = len(set(parts)) == len(labels) and len({stem for stem, _ in parts}) == 1
    return [int(number) for _, number in parts] if is_series else []


def _find_truth(item: Item, answer: str) -> int | None:
    meanings = [_TRUTH.get(str(choice).strip(" .").casefold()) for choice in item.choices]
    truth = _TRUTH.get(answer.casefold())
    return meanings.index(truth) if truth is not None and meanings.count(truth) == 1 else None


def _find_text(item: Item, answer: str) -> int | None:
    # Choices may repeat, and the first of them is the one that gets picked.
    return next(
        (at for at, it in enumerate(item.choices) if isinstance(it, str) and it.strip() == answer), None
    )


def _find_loose_text(item: Item, answer: str) -> int | None:
    """Find a choice's text in any letter case, and perhaps after its letter, as in "(C) a penguin"."""
    if (exact := _find_text(item, answer)) is not None:
        return exact
    texts = [str(choice).strip().casefold() for choice in item.choices]
    if texts.count(answer.casefold()) == 1:
        return texts.index(answer.casefold())
    parts = re.fullmatch(r"\(?([a-z])[.):]\s*(.+)", answer.casefold(), re.DOTALL)
    at = _find_letter(item, parts[1]) if parts else None
    return at if parts and at is not None and texts[at : at + 1] == [parts[2]] else None


_NOTATIONS: dict[str, Callable[[Item, str], int | None]] = {
    "labels": _find_label,
    "letters": _find_letter,
    **{name: partial(_find_number, first) for first, name in enumerate(_NUMBERS)},
    "booleans": _find_truth,
    "text": _find_text,
    "loose text": _find_loose_text,
}


def _find_right(notation: str, item: Item, answer: Any) -> tuple[int, ...]:
    """The choices that an answer means in this notation, or none if it is not written so."""
    if notation == "letters" and isinstance(answer, str) and re.fullmatch("[A-Z]([ ,]*[A-Z])+", answer):
        answer = re.findall("[A-Z]", answer)
    # A choice's own text may look like a list.
    is_text = (
        notation.endswith("text") and isinstance(answer, str) and _find_text(item, answer.strip()) is not None
    )
    answers = [_spell(answer)] if is_text else _list_answers(answer)
    places = range(len(item.choices))
    if _are_marks(item, answers):
        return tuple(at for at in places if answers[at] in ("1", "True") and notation == _NUMBERS[0])
    found = {_NOTATIONS[notation](item, each) if each else None for each in answers}
    return tuple(at for at in places if at in found) if found <= set(places) else ()


def _list_answers(answer: Any) -> list[str]:
    answer = as_list(answer) if isinstance(answer, str) and answer.startswith("[") else answer
    return [_spell(each) for each in answer] if is_sequence(answer) else [_spell(answer)]


def _are_marks(item: Item, answers: list[str]) -> bool:
    return len(answers) == len(item.choices) and set(answers) in ({"0", "1"}, {"False", "True"})


def _spell(answer: Any) -> str:
    answer = nan_as_null(answer.item() if hasattr(answer, "item") and not is_sequence(answer) else answer)
    if isinstance(answer, float) and answer.is_integer():
        answer = int(answer)
    return "" if answer is None else str(answer).strip()


def _list_notations(item: Item, answers_from: int | None) -> list[str]:
    """The notations that the item's file may have. Of those that fit equally well, the first is taken."""
    answers = _list_answers(item.answer)
    is_number = any(_find_number(0, item, each) is not None for each in answers)
    if answers_from is not None and is_number and not _are_marks(item, answers):
        return [_NUMBERS[answers_from]]
    if _is_known_text(item):
        return ["text", "loose text"]
    numbers = _NUMBERS[item.answers_from], _NUMBERS[1 - item.answers_from]
    return ["labels", "letters", *numbers, "booleans", "text", "loose text"]


def _is_known_text(item: Item) -> bool:
    """Tell whether the answer is the text of the choice whose letter is in another field, as in MedQA."""
    places = (
        _find_letter(item, _spell(value)) for name, value in item.unread.items() if is_like_an_answer(name)
    )
    return any(at is not None and item.choices[at : at + 1] == [item.answer] for at in places)


def _answer(row: Row, notation: str, may_be_text: bool) -> Row:
    """Fill in an item's right choices. `may_be_text` says that the answers fit the choices' texts just as well."""
    item, is_in_file = row.content, row.place.file is not None
    if item.answer_field is None:
        raise BadRowError("it has no answer, and other rows of this file have one.")
    right, answer = _find_right(notation, item, item.answer), f"the answer {item.answer!r:.60}"
    if not _spell(item.answer):
        raise BadRowError(f"it has no answer in {quote_name(item.answer_field)}.")
    if not right:
        how = f"This file's answers are read as {notation}." if is_in_file else ""
        raise BadRowError(
            f"{answer} is none of its {len(item.choices)} choices. "
            + (how or f"Give a number from {item.answers_from}, a letter from A, or the choice's text.")
        )
    is_place = notation in ("letters", *_NUMBERS) and isinstance(item.answer, str)
    text = _find_right("text", item, item.answer) if may_be_text and is_place else ()
    if text and item.choices[text[0]] != item.choices[right[0]]:
        flag = f", or use {option('answers_from')}" if is_in_file and notation in _NUMBERS else ""
        raise BadRowError(
            f"{answer} could be the text of one choice or the place of another. "
            f"Save it as a number in JSON or Parquet, counting from 0{flag}."
        )
    return replace(row, content=replace(item, right=right), fields=(*row.fields, ("answer_format", notation)))


def is_row_number(name: str) -> bool:
    return bool(_ROW_NUMBER.fullmatch(squeeze_name(name.rpartition(".")[2])))


def is_like_an_answer(name: str) -> bool:
    return bool(_LIKE_AN_ANSWER.search(" ".join(split_name(name))))


def could_be_answer(name: str, values: list[tuple[Item, Any]]) -> bool:
    """Tell whether a field is named like an answer, or most of its values, each with its item, mean a choice."""
    filled = [(item, value) for item, value in values if any(_list_answers(value))]
    if not filled or is_like_an_answer(name):
        return bool(filled)
    if is_row_number(name):
        return False
    return 2 * sum(any(_find_right(it, *pair) for it in _NOTATIONS) for pair in filled) > len(filled)


def _find_possible_answer(items: list[Item]) -> str | None:
    # A 0 and then a 1 may be the choices' numbers just as well as their marks.
    if any(item.right and list(item.labels) != ["0", "1"] for item in items):
        items = [item for item in items if not item.right]
    for name in dict.fromkeys(name for item in items for name in item.unread):
        if could_be_answer(name, [(item, item.unread.get(name)) for item in items]):
            return name
    return None


def answer_alone(row: Row) -> Row:
    """Fill in the right choices of an item from Python, which has no file to show its notation."""
    item = row.content
    if item.answer_field is None and (name := _find_possible_answer([item])):
        raise BadRowError(
            f'the field {quote_name(name)} could be the answer. To read it, rename it to "answer". '
            'If the first choice is right, add "answer": 0.'
        )
    if item.left_out:
        raise BadRowError(
            f'the field {quote_name(item.left_out)} could be a part of the prompt. Put it into "prompt", or remove it.'
        )
    if item.right:
        return _name_marks(row)
    if item.answer_field is None:
        return _take_first(row)
    # By itself, a number that is out of range is a slip, and shows no other notation.
    usual = _NUMBERS[item.answers_from]
    is_number = isinstance(item.answer, Real) and not isinstance(item.answer, bool)
    unusual = _NUMBERS[1 - item.answers_from]
    notations = (
        ["labels", usual] if is_number else [it for it in _list_notations(item, None) if it != unusual]
    )
    notation = next((each for each in notations if _find_right(each, item, item.answer)), usual)
    return _answer(row, notation, may_be_text=True)


def _name_marks(row: Row) -> Row:
    """Say how a row shows its right choices without an answer, unless its layout has said so."""
    is_said = "answer_format" in dict(row.fields)
    return row if is_said else replace(row, fields=(*row.fields, ("answer_format", "a mark for each choice")))


def _take_first(row: Row) -> Row:
    return replace(row, content=replace(row.content, right=(0,)), fields=(*row.fields, FIRST_IS_RIGHT))


def answer_rows(rows: Iterator[Row], answers_from: int | None) -> Iterator[Row]:
    """Fill in the right choices of one file's items."""
    sample, votes = _take_sample(rows, answers_from)
    items = [row.content for row in sample if isinstance(row.content, Item)]
    if sample and not items and isinstance(sample[0].content, BadRowError) and len(sample) > 1:
        # There would be nothing left after skipping them.
        raise PplError(f"{sample[0].where}: {sample[0].content}")
    notation = max(votes, key=votes.__getitem__, default=None)
    if notation:
        _check_most_fit(sample, votes[notation])
    elif name := _find_possible_answer(items):
        raise PplError(
            f"{sample[0].place.file}: the field {quote_name(name)} could be the answer. To read it, use "
            f"{option('answer_field', name)}. If the first choice is always right, use {option('answer_field', '')}."
        )
    _check_prompts(items, sample)
    for row in chain(sample, rows):
        item = row.content
        if not isinstance(item, Item):
            yield row
        elif item.right:
            yield _name_marks(row)
        elif notation is None:
            if item.answer_field:
                raise PplError(
                    f"{row.where}: this row has an answer, and those before it have none. Give each one."
                )
            yield _take_first(row)
        else:
            try:
                yield _answer(row, notation, may_be_text=votes["text"] == votes[notation])
            except BadRowError as error:
                yield Row(error, row.place)


def _check_prompts(items: list[Item], sample: list[Row]) -> None:
    """Refuse the whole file, since its rows with a short question would be scored without it."""
    for name, count in Counter(item.left_out for item in items if item.left_out).most_common(1):
        if 4 * count >= len(items):
            raise PplError(
                f"{sample[0].place.file}: the field {quote_name(name)} could be the prompt, or a part of it. If it "
                f"is all of it, use {option('prompt_field', name)}. To join several fields, use {option('prompt')}. "
                f"If there is no prompt, use {option('prompt_field', '')}."
            )


def _take_sample(rows: Iterator[Row], answers_from: int | None) -> tuple[list[Row], Counter[str]]:
    """A file's first rows, and how many of their answers fit each notation."""
    sample, votes = [], Counter[str]()
    for row in rows:
        sample.append(row)
        if isinstance(item := row.content, Item) and item.answer_field:
            for notation in _list_notations(item, answers_from):
                votes[notation] += bool(_find_right(notation, item, item.answer))
        # In a sorted file, the first answer that shows where numbers count from may come late.
        is_open = votes[_NUMBERS[0]] == votes[_NUMBERS[1]] == max(votes.values(), default=0) > 0
        if len(sample) >= ROWS_SAMPLED and not is_open:
            break
    return sample, votes


def _check_most_fit(sample: list[Row], fitting: int) -> None:
    """Refuse a field that holds no answers, as in a test split. Those that fit by chance would be scored."""
    rows = [row for row in sample if isinstance(row.content, Item) and row.content.answer_field]
    filled = [row for row in rows if _spell(row.content.answer)]
    if not fitting or 2 * fitting < len(filled):
        misfits = (
            row
            for row in filled
            if not any(_find_right(it, row.content, row.content.answer) for it in _NOTATIONS)
        )
        row = next(misfits, rows[0])
        raise PplError(
            f"{row.where}: {quote_name(row.content.answer_field)} holds {row.content.answer!r:.60}, and in most rows "
            f"it means none of the choices. Use a split that has answers, or name their field with "
            f"{option('answer_field')}. They must all be numbers, letters, labels, booleans or the choices' texts."
        )
