"""A row's fields: finding one by its name, and reading its value as a text, an id or a list."""

import ast
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ppl.errors import BadRowError, option
from ppl.inputs.chats import OTHER_ROLE_NAMES, ROLES, holds_messages
from ppl.inputs.documents import is_sequence
from ppl.inputs.readers import limits

_NAMES_SHOWN, _CHARACTERS_SHOWN = 12, 60
_DEEPEST = 8
# NumPy puts no comma between the values of an array, and wraps an inner array in a call.
_NUMPY_SYNTAX = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[})]|\d\.?|True|False)(\s+(?=['"{\dTFa]))?"""
    r"""|array(?=\()|,\s*dtype=[^)]*"""
)
# The role must be a chat's, since an answer may be JSON too, as in [{"name": "Ann", "role": "nurse"}].
WRITTEN_MESSAGES = re.compile(
    rf"""\[\s*\{{.*?["'](role|from)["']\s*:\s*["']({"|".join([*ROLES, *OTHER_ROLE_NAMES])})["']""",
    re.DOTALL | re.IGNORECASE,
)
_KEY = re.compile(r"[^.\[\]]+")
# Returns a field's value by its name, or raises BadRowError.
GetValue = Callable[[str], Any]
# Which fields were read as what: pairs of a role, such as "prompt", and the names of its fields.
Roles = tuple[tuple[str, str], ...]


class NestedField(str):
    """The name of a value inside a column, such as meta.lang or choices[0]."""

    __slots__ = ("column", "keys")
    column: str
    keys: list[str]


class MissingKeyError(BadRowError):
    """A nested field's column is there, but the value inside it is not."""


def fold_name(name: str) -> str:
    return name.strip().casefold()


def quote_name(name: str) -> str:
    short = name if len(name) <= _CHARACTERS_SHOWN else name[:_CHARACTERS_SHOWN] + "…"
    return json.dumps(short, ensure_ascii=False).encode(errors="backslashreplace").decode()


def list_names(names: Sequence[str]) -> str:
    shown = [quote_name(name) for name in names[:_NAMES_SHOWN]]
    if len(names) > _NAMES_SHOWN:
        shown.append(f"{len(names) - _NAMES_SHOWN} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def merge_roles(readings: Iterable[Roles]) -> dict[str, str]:
    """The fields of each role, for rows that may have been read in several ways."""
    names: dict[str, list[str]] = {}
    for role, name in dict.fromkeys(pair for roles in readings for pair in roles):
        names.setdefault(role, []).append(name)
    return {role: " or ".join(own) for role, own in names.items()}


def squeeze_name(name: str) -> str:
    """A name in lower case, with nothing between its words."""
    return re.sub(r"[\W_]", "", name.casefold())


def split_name(name: str) -> list[str]:
    """The words of a name such as answer_key or answerKey, in lower case."""
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def list_columns(wanted: str) -> list[str]:
    """List the columns that may hold this field, best first. A dot may also be part of a column's own name."""
    return [wanted, *(wanted[:at] for at in range(len(wanted) - 1, 0, -1) if wanted[at] in ".[")]


def find_field(wanted: str, names: Sequence[str]) -> str | None:
    """Find a column, or a field inside one, as the input spells it."""
    for start in list_columns(wanted):
        if column := _find_column(start, names):
            if start == wanted:
                return column
            rest = wanted[len(start) :]
            nested = NestedField(column + rest)
            nested.column, nested.keys = column, _KEY.findall(rest)
            return nested
    return None


def get_column(name: str) -> str:
    return name.column if isinstance(name, NestedField) else name


def read_field(get_cell: GetValue, name: str) -> Any:
    """Read a column's value, or the value inside it that a nested field names."""
    if not isinstance(name, NestedField):
        return get_cell(name)
    value = get_cell(name.column)
    for key in name.keys:
        value = as_list(value)
        if isinstance(value, Mapping) and (found := _find_column(key, list(map(str, value)))):
            value = value.get(found)
        elif is_sequence(value) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            raise MissingKeyError(f"no field {quote_name(name)}: {value!r:.60} has no {quote_name(key)}.")
    return value


def _find_column(wanted: str, names: Sequence[str]) -> str | None:
    """The name that matches exactly, or else the one that matches in another letter case or with other separators."""
    found = [name for name in names if name == wanted] or [
        n for n in names if fold_name(n) == fold_name(wanted)
    ]
    if not found and "_" in wanted.strip("_") and "." not in wanted:
        # A spreadsheet's "Num Correct" is still "num_correct".
        found = [name for name in names if squeeze_name(name) == squeeze_name(wanted)]
    if len(found) > 1:
        raise BadRowError(
            f"the fields {list_names(found)} could each be {quote_name(wanted)}. Rename all but one."
        )
    return found[0] if found else None


def require_field(wanted: str | None, names: Sequence[str], keyword: str) -> str | None:
    if wanted is None:
        return None
    if name := find_field(wanted, names):
        return name
    raise no_field_error(wanted, names, keyword)


def no_field_error(wanted: str, names: Sequence[str], keyword: str, hint: str = "") -> BadRowError:
    if not names:
        return BadRowError(f"no field {quote_name(wanted)}, nor any other.")
    has = "Its fields are" if len(names) > 1 else "Its only field is"
    return BadRowError(
        f"no field {quote_name(wanted)}. {has} {list_names(names)}; choose one with {option(keyword)}{hint}."
    )


def nan_as_null(value: Any) -> Any:
    """Turn NaN and NA into None. pandas holds a null so, and Python's `json` writes NaN out as it is."""
    is_null = math.isnan(value) if isinstance(value, float) else type(value).__name__ == "NAType"
    return None if is_null else value


def as_text(value: object, name: str) -> str | None:
    if value is None:
        return None
    if isinstance(value, str):
        if len(value) > limits.ROW_CHARACTERS:
            raise limits.row_too_large_error()
        return value
    subject = f"the field {quote_name(name)}" if name else "this row"
    if isinstance(value, list) and holds_messages(value):
        field = f" and {option('field', name)}" if name else ""
        raise BadRowError(
            f"{subject} holds messages, not text. Score them with {option('chat', True)}{field}."
        )
    if isinstance(value, list | Mapping):
        kind = "a list" if isinstance(value, list) else "an object"
        raise BadRowError(f"{subject} holds {kind}, not text. Save each document as a row of its own.")
    raise BadRowError(f"{subject} holds {value!r:.60}, not text.")


def as_prompt_text(value: Any, name: str) -> str:
    """A field's value in a prompt's template."""
    value = nan_as_null(value)
    return str(value) if isinstance(value, int | float) else as_text(value, name) or ""


def as_id(value: object) -> str | None:
    if value is None:
        return None
    id = json.dumps(value, default=str) if isinstance(value, list | dict) else str(value)
    try:
        id.encode()
    except UnicodeEncodeError:
        raise BadRowError("its id holds a lone surrogate, which is not text.") from None
    return id


def as_list(value: Any) -> Any:
    """Parse the list or the object that a table's cell holds as JSON, or as pandas and `datasets` write it."""
    for parse in (json.loads, _parse_literal) if isinstance(value, str) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value)
    return value


def flatten(row: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """A row's values by their names, with each object opened into nested fields such as meta.answer."""
    flat: dict[str, Any] = {}
    for key, cell in row.items():
        value = as_list(cell) if isinstance(cell, str) and cell.startswith(("[", "{")) else cell
        is_opened = isinstance(value, Mapping) and prefix.count(".") < _DEEPEST
        flat |= flatten(value, f"{prefix}{key}.") if is_opened else {f"{prefix}{key}": value}
    return flat


def _parse_literal(text: str) -> Any:
    return ast.literal_eval(_NUMPY_SYNTAX.sub(lambda found: (found[1] or "") + "," * bool(found[2]), text))


def as_messages(value: Any, name: str, strict: bool, may_be_one: bool) -> Any:
    """The messages that a text spells out. Any other value stays as it is."""
    if not isinstance(value, str):
        return value
    if may_be_one and value.startswith("{") and WRITTEN_MESSAGES.match(f"[{value}"):
        # LlamaFactory saves an answer as one message. A JSON answer with a "role" stays text.
        message = as_list(value)
        return message if isinstance(message, dict) and message.keys() == {"from", "value"} else value
    if not WRITTEN_MESSAGES.match(value):
        return value
    if holds_messages(parsed := as_list(value)):
        return parsed
    if strict:
        raise BadRowError(
            f"the field {quote_name(name)} starts like a chat's messages, but is not valid JSON. Mend it. "
            'If it is the text of one turn, save it as a message, with "role" and "content".'
        )
    return value
