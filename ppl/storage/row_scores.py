"""A saved run's figures, by the row of the input."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ppl.errors import PplError, option
from ppl.inputs.readers.options import ReadOptions
from ppl.results import Result
from ppl.storage.files import DOCUMENTS, reading
from ppl.storage.tables import read_batches, read_reading

# In place of the checksum of a bad row that the run skipped.
SKIPPED = -1


@dataclass(frozen=True)
class RowScores:
    """Each array has an entry for each row. A packed row has the sums of its documents."""

    folder: Path
    options: ReadOptions
    limit: int | None
    checksums: np.ndarray
    tokens: np.ndarray
    scores: np.ndarray

    @classmethod
    def read(cls, folder: Path, result: Result, score: Callable[..., np.ndarray]) -> "RowScores":
        """`score` takes the rows' summed loss, tokens and bytes."""
        if not (settings := read_reading(folder)):
            raise PplError(
                f'"{folder}" does not record which rows it scored, as it was made from Python objects or by an '
                f"earlier version. Score the files into a new {option('out')} folder."
            )
        most = result.documents + result.skipped_rows
        checksums = np.full(most, SKIPPED)
        sums: dict[str, np.ndarray] = {
            "nll": np.zeros(most),
            "tokens": np.zeros(most, np.uint32),
            "bytes": np.zeros(most, np.uint32),
        }
        for batch in read_batches(folder / DOCUMENTS, ["row", "checksum", *sums]):
            if batch["checksum"].null_count:
                raise PplError(
                    f'The run in "{folder}" joined its rows into one document, so no row has a score of its own. '
                    f"Score them under the sliding protocol, without {option('join', True)}."
                )
            owners = batch["row"].to_numpy()
            checksums[owners] = batch["checksum"].to_numpy()
            for name, column in sums.items():
                np.add.at(column, owners, batch[name].to_numpy().astype(column.dtype))
        rows = np.count_nonzero(checksums != SKIPPED) + result.skipped_rows
        with reading(folder / DOCUMENTS):
            options, limit = ReadOptions(**settings["options"]), settings["limit"]
        return cls(
            folder, options, limit, checksums[:rows], sums["tokens"][:rows], score(*sums.values())[:rows]
        )
