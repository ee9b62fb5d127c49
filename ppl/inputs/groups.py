"""The groups that a row belongs to, one for each field of `group_by`."""

import json
from collections.abc import Sequence

from ppl.errors import PplError, option
from ppl.inputs.fields import GetValue, MissingKeyError, nan_as_null
from ppl.inputs.rows import Row

MOST_GROUPS = 10_000
# The group of the rows in which the field is missing, null or empty.
NO_GROUP = "(none)"
# It stands for the row's file, unless the row has a field of this name.
FILE = "file"


def parse_group_fields(given: str | Sequence[str] | None) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else given or ()
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) and name for name in names):
        raise PplError(f"{option('group_by')} takes the names of fields, such as source or meta.lang.")
    return tuple(dict.fromkeys(names))


def read_group(get: GetValue, name: str) -> str | None:
    """Read a field's value as the name of a group."""
    try:
        value = get(name)
    except MissingKeyError:
        return None
    if nan_as_null(value) is None:
        return None
    is_json = isinstance(value, bool | list | dict)
    text = json.dumps(value, default=str, ensure_ascii=False) if is_json else str(value)
    return text.encode(errors="backslashreplace").decode() or None


def name_groups(row: Row, fields: Sequence[str]) -> tuple[str, ...]:
    return tuple(
        value or (row.place.file if field == FILE else None) or NO_GROUP
        for field, value in zip(fields, row.groups or [None] * len(fields), strict=True)
    )


def too_many_groups_error(field: str) -> PplError:
    return PplError(
        f'The field "{field}" has more than {MOST_GROUPS:,} values, which is the most for {option("group_by")}. '
        "Group by a field with fewer values."
    )
