"""A field's value as text, as an id, or as the list that a table's cell spells out."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ppl.errors import BadRowError, option
from ppl.inputs.chats import OTHER_ROLE_NAMES, ROLES
from ppl.inputs.readers import limits
from ppl.inputs.readers.fields import quoted
from ppl.inputs.rows import nan_as_null
from ppl.inputs.shapes import holds_messages

# NumPy puts no comma after a string or an object in an array, and wraps an inner array in a call.
_NUMPY_SYNTAX = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|\})(\s+(?=['"{]))?|array\(|,\s*dtype=object\)"""
)
# The role must be a chat's, since an answer may be JSON too, as in [{"name": "Ann", "role": "nurse"}].
WRITTEN_MESSAGES = re.compile(
    rf"""\[\s*\{{.*?["'](role|from)["']\s*:\s*["']({"|".join([*ROLES, *OTHER_ROLE_NAMES])})["']""",
    re.DOTALL | re.IGNORECASE,
)


def as_text(value: object, name: str) -> str | None:
    if value is None:
        return None
    if isinstance(value, str):
        if len(value) > limits.ROW_CHARACTERS:
            raise limits.row_too_large()
        return value
    subject = f"the field {quoted(name)}" if name else "this row"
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
    """A table's cell holds a list as JSON, or as pandas and `datasets` write it."""
    for parse in (json.loads, _literal) if isinstance(value, str) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value)
    return value


def _literal(text: str) -> Any:
    return ast.literal_eval(_NUMPY_SYNTAX.sub(lambda found: (found[1] or "") + "," * bool(found[2]), text))


def as_messages(value: Any, name: str, strict: bool) -> Any:
    """The messages that a text spells out. Any other value stays as it is."""
    if not (isinstance(value, str) and WRITTEN_MESSAGES.match(value)):
        return value
    if holds_messages(parsed := as_list(value)):
        return parsed
    if strict:
        raise BadRowError(
            f"the field {quoted(name)} starts like a chat's messages, but is not valid JSON. Mend it. "
            'If it is the text of one turn, save it as a message, with "role" and "content".'
        )
    return value
