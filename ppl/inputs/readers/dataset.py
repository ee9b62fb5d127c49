"""A split of a Hugging Face data set, streamed by the `datasets` package."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ppl.errors import BadRowError, PplError, first_line
from ppl.inputs.readers.fields import Fields, listed
from ppl.inputs.readers.records import Records
from ppl.inputs.rows import Row

_INSTALL = "--dataset needs the datasets package. Install it with: pip install 'datasets>=4'"


class DatasetRows:
    def __init__(self, name: str, subset: str | None, split: str | None, fields: Fields) -> None:
        splits = _load(name, subset)
        split, data = _choose(splits, split, name)
        # A saved data set remembers that it gave tensors or arrays.
        self._data = data.with_format(None)
        self._name = name if split is None else f"{name} ({split})"
        self._fields = fields
        self._taken, self._total = 0, _size(self._data, split)
        if self._data.column_names:
            try:
                # Other columns may be images or sound, which are slow to decode.
                self._data = self._data.select_columns(fields.columns(self._data.column_names).names)
            except BadRowError as error:
                raise PplError(f"{self._name}: {error}") from None

    def rows(self) -> Iterator[Row]:
        records = Records(self._fields)
        with _explained(self._name):
            for number, record in enumerate(self._data, 1):
                self._taken = number
                yield records.row(record, f"{self._name}, row {number}")

    def fraction(self) -> float | None:
        return self._taken / self._total if self._total else None


def _load(name: str, subset: str | None) -> Any:
    try:
        import datasets
    except ImportError:
        raise PplError(_INSTALL) from None
    # Earlier versions can run a data set's own code.
    if int(datasets.__version__.partition(".")[0]) < 4:
        raise PplError(_INSTALL)
    saved = any(Path(name, marker).is_file() for marker in ("dataset_dict.json", "state.json"))
    if saved and subset is not None:
        raise PplError(f"{name} was written by save_to_disk, and has no subsets. Leave out --subset.")
    with _explained(name):
        return datasets.load_from_disk(name) if saved else datasets.load_dataset(name, subset, streaming=True)


def _choose(splits: Any, split: str | None, name: str) -> tuple[str | None, Any]:
    if not isinstance(splits, Mapping):
        if split is not None:
            raise PplError(f"{name} has no splits. Leave out --split.")
        return None, splits
    names = [str(each) for each in splits]
    if split is None and len(names) == 1:
        split = names[0]
    if split not in names:
        cause = "has several splits" if split is None else f'has no split "{split}"'
        raise PplError(
            f"{name} {cause}. Choose from {listed(names)} with --split; --limit keeps the first rows."
        )
    return split, splits[split]


def _size(data: Any, split: str | None) -> int | None:
    if hasattr(data, "__len__"):
        return len(data)
    known = data.info.splits or {}
    return known[split].num_examples if split in known else None


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except PplError:
        raise
    # `datasets` passes on the errors of every format and network library under it.
    except Exception as error:
        cause = " ".join(str(error).split()[:80]) if "config" in str(error).lower() else first_line(error)
        raise PplError(
            f"The data set {name} cannot be read: {cause.rstrip('.')}. Check --dataset and --subset."
        ) from error
