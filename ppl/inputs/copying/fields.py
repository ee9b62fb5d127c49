"""Adds fields to the rows of JSON and CSV. What a row holds already stays as it was written."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from ppl.errors import BadRowError, option
from ppl.inputs.fields import quote_name
from ppl.inputs.readers.delimited import Header
from ppl.results.values import json_ready

_SPACE = " \t\r\n"


class NewFields:
    """Columns of numbers, with an entry for each row that is written to one file. NaN stands for null."""

    def __init__(self, columns: Mapping[str, np.ndarray]) -> None:
        self.columns = columns
        self._lowercase = {name.lower() for name in columns}
        # The fields that the first row had before.
        self.earlier_names: list[str] = []

    def check_names(self, names: Iterable[str]) -> None:
        """Refuse a row that has one of the new fields. Letter case does not count, as in SQL."""
        names = list(names)
        self.earlier_names = self.earlier_names or names
        for name in names:
            if name.strip().lower() in self._lowercase:
                raise BadRowError(
                    f"it has a field {quote_name(name)} already, and no field is overwritten. "
                    f"Give the scores other names, as with {option('score_prefix', 'new_')}."
                )

    def spell(self) -> Iterator[list[str]]:
        """Each row's values, as JSON."""
        for values in zip(*(column.data for column in self.columns.values()), strict=True):
            yield [json.dumps(json_ready(value)) for value in values]

    def add_to_objects(self, rows: Iterable[str]) -> Iterator[str]:
        keys = list(map(json.dumps, self.columns))
        for row, values in zip(rows, self.spell(), strict=True):
            start, end = row.find("{"), row.rfind("}")
            if start < 0 and row.rstrip().endswith("null"):
                yield row
                continue
            if start < 0 or re.search(r'["\[]', row[:start]):
                raise no_fields_error()
            self.check_names(names := json.loads(row[start : end + 1]))
            body = row[:end].rstrip(_SPACE)
            added = ", ".join(f"{key}: {value}" for key, value in zip(keys, values, strict=True))
            yield body + (", " if names else "") + added + row[len(body) :]

    def add_to_table(
        self, rows: Iterator[str], header: Header, quote: str | None, commas_are_text: bool
    ) -> Iterator[str]:
        """`rows` are the lines up to the header's end, then any before the first row, and then each row."""
        self.check_names(header.names)
        separator, width = header.separator + " " * header.padded, len(header.names)
        empty_cell = rf'{re.escape(header.separator)} *("")?'

        def extend(line: str, body: str, cells: Iterable[str]) -> str:
            return separator.join([body, *cells]) + line[len(line.rstrip("\r\n")) :]

        top = next(rows)
        yield extend(top, top.rstrip("\r\n"), self.columns) + next(rows)
        for row, values in zip(rows, self.spell(), strict=True):
            body = row.rstrip("\r\n")
            lines = io.StringIO(row, newline="")
            count = len(
                next(
                    csv.reader(
                        lines, delimiter=header.separator, quotechar=quote, skipinitialspace=header.padded
                    )
                )
            )
            if count > 1 and commas_are_text and body[0] != quote:
                body = '"' + body.replace('"', '""') + '"'
            elif count > width:
                body = re.sub(rf"({empty_cell}){{{count - width}}}\Z", "", body)
            cells = ("" if value == "null" else value.strip('"') for value in values)
            yield extend(row, body + separator * (width - count), cells)


def no_fields_error() -> BadRowError:
    return BadRowError(
        f"its rows have no fields, so {option('add_scores', True)} has nowhere to write. Save each as an object in "
        "JSON Lines, or take the scores from the run's documents.parquet."
    )
