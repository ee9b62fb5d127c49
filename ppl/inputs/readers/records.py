"""Rows that each name their own fields, as JSON's do."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ppl.errors import BadRowError, PplError
from ppl.inputs.readers.fields import Columns, Fields, folded, quoted
from ppl.inputs.rows import Row


class Records:
    """One file's rows. The first sound one settles which field is the document, and the others must agree."""

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        self._first: Columns | None = None
        # Most rows have the keys of the one before.
        self._columns = lru_cache(maxsize=64)(self._columns_for)

    def row(self, value: Any, where: str) -> Row:
        if value is None:
            return Row(None, where)
        keys = tuple(value) if isinstance(value, Mapping) else None
        try:
            columns = self._columns(keys)
        except BadRowError as error:
            return Row(error, where)
        row = columns.row({"": value} if keys is None else value, where)
        if isinstance(row.content, BadRowError):
            return row
        first = self._first = self._first or columns
        if first is columns or folded(first.document) == folded(columns.document):
            return row
        return _disagreement(first, columns, where)

    def _columns_for(self, keys: tuple[str, ...] | None) -> Columns:
        fields = self._fields
        if keys is not None:
            return fields.columns(keys)
        if named := fields.field or fields.prompt_field or fields.id_field:
            raise BadRowError(f"this row is not an object, so it has no field {quoted(named)}.")
        # A row that is no object is the document itself.
        return Columns("", chat=fields.chat, only=True)


def _disagreement(first: Columns, columns: Columns, where: str) -> Row:
    here, before = (quoted(each.document) if each.document else "no field" for each in (columns, first))
    cause = f"this row has its document in {here}, and the rows before it in {before}."
    if first.only and not columns.only:
        # The rows before were the odd ones, so skipping this and all like it would keep the wrong text.
        raise PplError(f"{where}: {cause} Choose one with --field.")
    return Row(BadRowError(f"{cause} Give every row the same field."), where)
