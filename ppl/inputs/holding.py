"""Keep an input's rows, for a job that reads them more than once."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from ppl.errors import recording_warnings
from ppl.inputs.rows import Row, Source, as_source


def held(texts: Any) -> Source:
    """A source that every pass reads alike, even from a pipe or a generator. Rows are kept as they are first read."""
    source = as_source(texts)
    fresh, kept = iter(source.rows()), list[Row]()
    taken, warnings = 0, dict(source.warnings)

    def rows() -> Iterator[Row]:
        nonlocal taken
        for at in count():
            if at == len(kept):
                with recording_warnings(warnings):
                    row = next(fresh, None)
                if row is None:
                    return
                kept.append(row)
            taken = at + 1
            yield kept[at]

    def fraction() -> float | None:
        return taken / len(kept) if taken < len(kept) else source.fraction()

    return replace(source, rows=rows, fraction=fraction, warnings=warnings)
