"""A saved run's scores, by the row of the input."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ppl.core.protocols import SLIDING
from ppl.core.signature import signature_fields
from ppl.errors import PplError, option
from ppl.inputs.corpus import Corpus
from ppl.inputs.file_rows import file_source
from ppl.inputs.readers.opening import InputFile
from ppl.inputs.readers.options import ReadOptions
from ppl.results.corpus import Result
from ppl.storage.files import DOCUMENTS, reading
from ppl.storage.manifest import Manifest
from ppl.storage.tables import read_batches

# In place of the checksum of a bad row that the run skipped.
SKIPPED = -1


@dataclass(frozen=True)
class RowScores:
    """Arrays with an entry for each row of the input. A packed row has the sums of its documents."""

    folder: Path
    options: ReadOptions
    limit: int | None
    checksums: np.ndarray
    # Its nll, tokens and bytes, and the metrics that were asked for. A packed row has the mean of each metric.
    columns: dict[str, np.ndarray]

    @classmethod
    def read(
        cls, folder: Path, settings: Mapping[str, Any], result: Result, metrics: Sequence[str]
    ) -> "RowScores":
        """Read a run, whose `settings` are those of `read_reading`."""
        most = result.documents + result.skipped_rows
        checksums = np.full(most, SKIPPED)
        sums: dict[str, np.ndarray] = {name: np.zeros(most) for name in ("nll", *metrics)}
        sums |= {name: np.zeros(most, np.uint32) for name in ("tokens", "bytes")}
        # Only metrics need the count of each row's scored documents.
        scored = np.zeros(most if metrics else 0, np.uint32)
        for batch in read_batches(folder / DOCUMENTS, ["row", "checksum", *sums]):
            owners = batch["row"].to_numpy()
            # A protocol that scores one document passes over empty rows without counting them.
            if batch["checksum"].null_count or owners.max() >= most:
                raise PplError(
                    f'The run in "{folder}" joined its rows into one document, so no row has a score of its own. '
                    f"Score them under the sliding protocol, without {option('join', True)}."
                )
            checksums[owners] = batch["checksum"].to_numpy()
            for name, column in sums.items():
                np.add.at(column, owners, batch[name].fill_null(0).to_numpy().astype(column.dtype))
            if metrics:
                np.add.at(scored, owners, batch["tokens"].to_numpy() > 0)
        with np.errstate(invalid="ignore"):
            for name in metrics:
                sums[name] /= scored
        rows = np.count_nonzero(checksums != SKIPPED) + result.skipped_rows
        with reading(folder / DOCUMENTS):
            options, limit = ReadOptions(**settings["options"]), settings["limit"]
        return cls(folder, options, limit, checksums[:rows], {name: it[:rows] for name, it in sums.items()})

    @classmethod
    def matched(
        cls,
        folder: Path,
        result: Result,
        metrics: Sequence[str],
        files: list[InputFile],
        field: str | None,
    ) -> "RowScores":
        """Match a run without checksums, as of Python objects, to files that give the digest of its text."""
        count = result.documents + result.skipped_rows
        # A text file that gave several documents was read by lines.
        options = ReadOptions(field, None, None, False, count > len(files), "UTF-8", None, None)
        source = replace(file_source(files, options), skip_bad_rows=result.skipped_rows > 0)
        another = PplError(
            f'These rows are not the texts of the run in "{folder}", which does not record how its input was read. '
            f"Give the same files and {option('field')}, or score them into a new {option('out')} folder."
        )

        def refuse_a_chat(*_: object) -> NoReturn:
            raise another

        corpus = Corpus(source, SLIDING, refuse_a_chat, vocabulary=sys.maxsize)
        checksums, sizes = np.full(count, SKIPPED), np.zeros(count)
        columns: dict[str, np.ndarray] = {name: np.full(count, np.nan) for name in ("nll", *metrics)}
        columns["tokens"] = np.zeros(count, np.uint32)
        for document in (document for chunk in corpus.chunks() for document in chunk.documents):
            if document.index >= count or document.index != document.origin.row:
                raise another
            checksums[document.index], sizes[document.index] = document.origin.checksum, document.size
        for batch in read_batches(folder / DOCUMENTS, ["index", *columns]):
            rows = batch["index"].to_numpy()
            if rows.max() >= count:
                raise another
            for name, column in columns.items():
                column[rows] = batch[name].to_numpy(zero_copy_only=False)
        # The digest leaves out empty rows, so it cannot tell whether they have moved.
        has_moved = corpus.ledger.count("rows") != count or columns["tokens"][sizes == 0].any()
        if has_moved or corpus.joined_digest() != (
            Manifest.read(folder).text or signature_fields(result.signature)["text"]
        ):
            raise another
        return cls(folder, options, None, checksums, columns)
