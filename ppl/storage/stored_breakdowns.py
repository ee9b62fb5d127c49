"""Whether the result in a complete folder answers a call that asks for breakdowns."""

from collections.abc import Sequence
from pathlib import Path

from ppl.comparison import Comparison
from ppl.core.signature import signature_fields
from ppl.errors import PplError, option
from ppl.inputs.corpus import Corpus
from ppl.results import Result
from ppl.storage.files import RESULT, read_json


def are_saved(folder: Path, group_by: Sequence[str], by_position: bool) -> bool:
    figures = read_json(folder / RESULT)
    figures = figures.get("base", figures)
    return set(group_by) <= set(figures.get("groups", ())) and ("by_position" in figures or not by_position)


def check_groups(folder: Path, stored: Result | Comparison, corpus: Corpus) -> None:
    """The digest of the input leaves out its groups, but each group's signature holds one of its own."""
    saved = (stored if isinstance(stored, Result) else stored.base).groups or {}
    for field, tallies in corpus.groups.items():
        for value, result in saved[field].items():
            found = tallies.get(value)
            if found is None or found.text_digest != signature_fields(result.signature)["text"]:
                raise PplError(
                    f'"{folder}" holds a run in which the rows had other values in "{field}". '
                    f"Give the same input, or choose another {option('out')} folder."
                )
