"""Rows that each name their own fields, as JSON's do."""

from collections.abc import Mapping
from typing import Any

from ppl.errors import BadRowError, PplError
from ppl.text.readers.fields import Columns, Fields, folded, quoted
from ppl.text.rows import Row


class Records:
    """One file's rows. The first settles which field is the document, and the others must agree."""

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        self._first: Columns | None = None
        # Most rows have the keys of the one before.
        self._last: tuple[tuple[str, ...] | None, Columns] | None = None

    def row(self, value: Any, where: str) -> Row:
        if value is None:
            return Row(None, where)
        keys = tuple(value) if isinstance(value, Mapping) else None
        if self._last is None or self._last[0] != keys:
            try:
                self._last = keys, self._columns(keys, value, where)
            except BadRowError as error:
                return Row(error, where)
        return self._last[1].row({"": value} if keys is None else value, where)

    def _columns(self, keys: tuple[str, ...] | None, value: Any, where: str) -> Columns:
        columns = self._bare(value) if keys is None else self._fields.columns(keys)
        first = self._first = self._first or columns
        if folded(first.document) == folded(columns.document):
            return columns
        here, before = (quoted(each.document) if each.document else "no field" for each in (columns, first))
        cause = f"this row has its document in {here}, and the rows before it in {before}."
        if first.only and not columns.only:
            # The rows before were the odd ones, so skipping this and all like it would keep the wrong text.
            raise PplError(f"{where}: {cause} Choose one with --field.")
        raise BadRowError(f"{cause} Give every row the same field.")

    def _bare(self, value: Any) -> Columns:
        """A row that is no object is the document itself."""
        fields = self._fields
        named = fields.field or fields.prompt_field or fields.id_field
        if named:
            raise BadRowError(f"this row is not an object, so it has no field {quoted(named)}.")
        columns = Columns("", chat=fields.chat, only=True)
        if isinstance(error := columns.row({"": value}, "").content, BadRowError):
            raise error
        return columns
