"""The items of `choose` and their log-probabilities, as JSON Lines."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from ppl.choices import ItemScore
from ppl.errors import PplError
from ppl.report.outputs import OutputFile, is_stream
from ppl.storage.overwriting import Inputs

_FIELDS = ItemScore(0, (0.0, 0.0), (1, 1), 0).to_dict().keys()
_LONGEST_LINE = 1 << 24


def item_writer(path: Path, inputs: Inputs) -> Callable[[Sequence[ItemScore]], None]:
    """What writes items to this file. A bad path is refused at once."""
    if path.suffix.lower() != ".jsonl" and not is_stream(path):
        raise PplError(f'"{path}" is not the name of a JSON Lines file. Give -o one that ends in .jsonl.')
    output = OutputFile(path, "the items", "-o", _holds_items, inputs)

    def save(items: Sequence[ItemScore]) -> None:
        with output.opened(is_empty=not items) as file:
            file.writelines(json.dumps(item.to_dict()).encode() + b"\n" for item in items)

    return save


def _holds_items(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            first = json.loads(file.readline(_LONGEST_LINE))
        except ValueError:
            return False
    return isinstance(first, dict) and first.keys() == _FIELDS
