"""Compare two saved runs, for models that do not fit in memory together."""

from functools import partial
from itertools import zip_longest
from os import PathLike
from pathlib import Path
from typing import Any

from ppl.analysis.differences import pair
from ppl.analysis.gaps import DocumentGaps, Name
from ppl.core.intervals import LEAST_DOCUMENTS, BlockSums
from ppl.core.signature import signature_fields
from ppl.errors import PplError, option, recorded_warnings, recording_warnings
from ppl.results.comparison import Comparison
from ppl.results.corpus import Result
from ppl.storage import files
from ppl.storage.integrity import read_result
from ppl.storage.manifest import Manifest, named_folder
from ppl.storage.saved_result import saved_result
from ppl.storage.tables import read_batches, read_blocks

_WINDOWS = ("window", "stride", "longest_window", "bos", "prefix", "added")


@recording_warnings()
def compare_runs(
    base: str | PathLike[str], other: str | PathLike[str], *, html: str | PathLike[str] | None = None
) -> Comparison:
    """Compare two run folders of the same text. KL and agreement need both models, and are None."""
    folders = named_folder(base), named_folder(other)
    results = [saved_result(folder) for folder in folders]
    if empty := next((folder for folder, it in zip(folders, results, strict=True) if not it.tokens), None):
        raise PplError(
            f'The job in "{empty}" had nothing to score. Merge the jobs, and compare the merged runs.'
        )
    by_byte = _check_comparable(folders, *results)
    blocks = [read_blocks(folder) for folder in folders]
    if len({signature_fields(result.signature)["text"] for result in results}) > 1:
        blocks = _align_blocks(folders) or blocks
    comparison = pair(results, blocks, by_byte, _document_gaps(folders, results)).with_warnings(
        recorded_warnings()
    )
    if html is not None:
        from ppl.report.html.page import Page

        Page(html, []).write(comparison)
    return comparison


def _check_comparable(folders: tuple[Path, Path], base: Result, other: Result) -> bool:
    """Refuse runs that cannot be compared. Returns whether the tokenizers, and so maybe the windows, differ."""
    first, second = signature_fields(base.signature), signature_fields(other.signature)
    if first["text"] != second["text"] and _is_same_text(folders):
        second["text"] = first["text"]
    # Other prefix tokens count as other tokenizers. A base and its chat variant often differ only in that.
    prefixes = {
        fields["prefix"] for fields in (first, second) if "prefix" in fields and "tokenizer" in fields
    }
    by_byte = first.get("tokenizer") != second.get("tokenizer") or len(prefixes) > 1
    differences = [
        f"{name} ({first.get(name, 'none')} and {second.get(name, 'none')})"
        for name in ("text", "protocol", "special_tokens", *(() if by_byte else _WINDOWS))
        if first.get(name) != second.get(name)
    ]
    if differences:
        raise PplError(
            f'The runs in "{folders[0]}" and "{folders[1]}" differ in {" and in ".join(differences)}. '
            "Score both on the same text with the same protocol."
        )
    for folder, result in zip(folders, (base, other), strict=True):
        if by_byte and result.words is None:
            raise PplError(
                f'The runs\' tokenizers differ, so both must score every byte of the text, and that in "{folder}" '
                f"does not. Score plain text with {option('bos', 'window')}, or with "
                f"{option('bos', 'document')} and a stride below the window."
            )
    return by_byte


def _is_same_text(folders: tuple[Path, Path]) -> bool:
    """Whether two runs have one text in different files, or in several files under an earlier signature."""
    manifests = [Manifest.read(folder) for folder in folders]
    first, second = (
        manifest.text
        or (manifest.migrated_from and signature_fields(read_result(folder)["signature"])["text"])
        for folder, manifest in zip(folders, manifests, strict=True)
    )
    if first and second:
        return first == second
    # Checksums are of rows as they were read, before a chat template or an option such as `last_turn`.
    return not any(each.is_partial for each in manifests) and _have_same_rows(folders, "checksum", "bytes")


def _have_same_rows(folders: tuple[Path, Path], *columns: str) -> bool:
    """Whether the runs' documents agree in these columns. A row that came from no file has no checksum."""
    for first, second in zip_longest(
        *(read_batches(folder / files.DOCUMENTS, columns) for folder in folders)
    ):
        if not (first and second and first.num_columns == len(columns) and first.equals(second)):
            return False
        if first["checksum"].null_count:
            return False
    return True


def _align_blocks(folders: tuple[Path, Path]) -> list[BlockSums] | None:
    """Sums by document, which pair exactly where each run has begun blocks at its own files. None if they are few."""
    if not _have_same_rows(folders, "index", "checksum"):
        return None
    sides = [BlockSums(), BlockSums()]
    for folder, sums in zip(folders, sides, strict=True):
        for batch in read_batches(folder / files.DOCUMENTS, ("index", "nll", "tokens", "bytes")):
            sums.add(*(column.to_numpy() for column in batch.columns))
    return sides if sides[0].interval(LEAST_DOCUMENTS) else None


def _document_gaps(folders: tuple[Path, Path], results: list[Result]) -> DocumentGaps | None:
    """The documents that differ most, or None unless the runs have the same rows, ids and empty rows."""
    if results[0].documents != results[1].documents:
        return None
    is_same_input = len({Manifest.read(folder).input for folder in folders}) == 1
    if not (is_same_input or _have_same_rows(folders, "index", "id", "checksum")):
        return None
    gaps, columns = DocumentGaps(), ("index", "id", "nll", "file", "line")
    for base, rows in zip(
        *(read_batches(folder / files.DOCUMENTS, columns) for folder in folders), strict=True
    ):
        gaps.add(
            rows["index"].to_numpy(), partial(_name, rows), base["nll"].to_numpy(), rows["nll"].to_numpy()
        )
    return gaps


def _name(rows: Any, at: int) -> Name:
    """A document's place, such as "reviews.csv:3". A saved run does not say whether it counts lines or rows."""
    (row,) = rows.slice(at, 1).to_pylist()
    return row["id"], row.get("file") and row["file"] + ("" if row["line"] is None else f":{row['line']}")
