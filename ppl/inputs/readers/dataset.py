"""A split of a Hugging Face data set, streamed by the `datasets` package."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ppl.core.paths import user_path
from ppl.errors import BadRowError, PplError, first_line, option
from ppl.inputs.documents import Place
from ppl.inputs.fields import list_names
from ppl.inputs.matching import find_layout, read_objects
from ppl.inputs.readers.opening import strip_secrets, unreadable_error
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.readers.sniffing import settle_rows
from ppl.inputs.rows import Row, Source, count_rows

_MOST_CSV_COLUMNS = 10_000
_TABLE_SUFFIX = re.compile(r"\.([ct]sv|jsonl?|ndjson)(\.(gz|gzip|zstd?|bz2|xz))?$", re.IGNORECASE)


def open_dataset(
    name: str, subset: str | None, split: str | None, options: ReadOptions
) -> Source | list[str]:
    """The split's rows, or its paths if it is only a set of local CSV or JSON files, which our readers take."""
    splits, files = _load(name, subset)
    split, data = _choose_split(splits, split, name)
    if isinstance(data, list):
        return data
    name = name if split is None else f"{name} ({split})"
    # A saved data set remembers a format such as "torch", and would give tensors.
    data = data.with_format(None)
    known = data.info.splits or {}
    size = len(data) if hasattr(data, "__len__") else known[split].num_examples if split in known else None
    if data.column_names:
        with _explain_errors(name):
            # Other columns may be images or sound, which are slow to decode.
            data = data.select_columns(find_layout(data.column_names, options).names)

    def rows() -> Iterator[Row]:
        with _explain_errors(name):
            values = ((row, Place(name, n, "row")) for n, row in enumerate(data, 1))
            yield from settle_rows(read_objects(values, options), options)

    return replace(
        count_rows(rows, size), local_files=tuple(Path(file) for file in files if "://" not in file)
    )


def is_saved_dataset(path: Any) -> bool:
    """Whether this is the path of a folder that `save_to_disk` wrote."""
    if not isinstance(path, str | os.PathLike) or not path:
        return False
    markers = (["dataset_dict.json"], ["state.json", "dataset_info.json"])
    # Unlike pathlib, this raises no error for a folder that cannot be read. The reader of files explains that.
    return any(all(os.path.isfile(user_path(path) / name) for name in names) for names in markers)  # noqa: PTH113


def _load(name: str, subset: str | None) -> tuple[Any, list[str]]:
    """The splits, and their data files."""
    install = "Reading a data set needs the datasets package. Install it with: pip install 'datasets>=4'"
    try:
        import datasets
    except ImportError:
        raise PplError(install) from None
    # Earlier versions can run a data set's own code.
    if int(datasets.__version__.partition(".")[0]) < 4:
        raise PplError(install)
    saved = is_saved_dataset(name)
    if saved and subset is not None:
        raise PplError(
            f"{name} was written by save_to_disk, and has no subsets. Leave out {option('subset')}."
        )
    with _explain_errors(name):
        if saved:
            return datasets.load_from_disk(name), []
        builder = datasets.load_dataset_builder(name, subset)
        return _stream_splits(builder), [
            file for files in (builder.config.data_files or {}).values() for file in files
        ]


def _stream_splits(builder: Any) -> Any:
    if _is_plain_files(builder.config):
        return builder.config.data_files
    if hasattr(builder.config, "converters"):
        # CSV cells stay as they are written. pandas would read "NA" as null, and the id "007" as 7.
        builder.config.converters = dict.fromkeys(range(_MOST_CSV_COLUMNS), str)
        builder.config.na_filter = False
        builder.config.features = builder.info.features = None
    if hasattr(builder.config, "fragment_scan_options"):
        from pyarrow.dataset import ParquetFragmentScanOptions

        builder.config.fragment_scan_options = ParquetFragmentScanOptions(page_checksum_verification=True)
    return builder.as_streaming_dataset()


def _is_plain_files(config: Any) -> bool:
    """Whether the files are local tables, and the data set's card says nothing of how to parse them."""
    paths = [path for split in (config.data_files or {}).values() for path in split]
    if not (paths and all(_TABLE_SUFFIX.search(path) and Path(path).is_file() for path in paths)):
        return False
    if hasattr(config, "converters"):
        defaults = type(config)(sep=config.sep).pd_read_csv_kwargs
        return config.pd_read_csv_kwargs == defaults and config.sep in ",\t"
    # Our reader finds the rows in {"data": [...]} by itself.
    return getattr(config, "field", "") in (None, "data") and config.encoding == "utf-8"


def _choose_split(splits: Any, split: str | None, name: str) -> tuple[str | None, Any]:
    if not isinstance(splits, Mapping):
        if split is not None:
            raise PplError(f"{name} has no splits. Leave out {option('split')}.")
        return None, splits
    names = [str(each) for each in splits]
    if split is None and len(names) == 1:
        split = names[0]
    if split not in names:
        cause = "has several splits" if split is None else f'has no split "{split}"'
        raise PplError(
            f"{name} {cause}. Choose from {list_names(names)} with {option('split')}; "
            f"{option('limit')} keeps the first rows."
        )
    return split, splits[split]


@contextmanager
def _explain_errors(name: str) -> Iterator[None]:
    try:
        yield
    except BadRowError as error:
        raise PplError(f"{name}: {error}") from None
    except PplError:
        raise
    except MemoryError as error:
        raise unreadable_error(name, error) from None
    # `datasets` passes on the errors of every format and network library under it.
    except Exception as error:
        cause = " ".join(str(error).split()[:80]) if "config" in str(error).lower() else first_line(error)
        raise PplError(
            f"The data set {strip_secrets(name)} cannot be read: {strip_secrets(cause).rstrip('.')}. "
            f"Check {option('dataset')} and {option('subset')}."
        ) from None
