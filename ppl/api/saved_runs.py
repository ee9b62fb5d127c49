"""Compare two saved runs, for models that do not fit in memory together."""

from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from ppl.analysis.gaps import DocumentGaps, Name
from ppl.comparison import Comparison, DocumentGap
from ppl.core.signature import signature_fields
from ppl.errors import PplError, option, recorded_warnings, recording_warnings, warn
from ppl.results import Result
from ppl.storage import files
from ppl.storage.integrity import read_result
from ppl.storage.manifest import Manifest, named_folder
from ppl.storage.tables import read_batches, read_blocks

_WINDOWS = ("window", "stride", "longest_window", "bos", "prefix", "added")


@recording_warnings()
def compare_runs(
    base: str | PathLike[str], other: str | PathLike[str], *, html: str | PathLike[str] | None = None
) -> Comparison:
    """Compare two run folders of the same text. KL and agreement need both models, and are None."""
    folders = named_folder(base), named_folder(other)
    base_result, result = map(saved_result, folders)
    by_byte = _check_comparable(folders, base_result, result)
    base_blocks, blocks = map(read_blocks, folders)
    comparison = Comparison(
        base_result,
        result,
        blocks.ratio_interval(base_blocks, "bytes" if by_byte else "tokens"),
        "byte" if by_byte else "token",
        top_documents=_top_documents(*folders, result.nll - base_result.nll),
    ).with_warnings(recorded_warnings())
    if html is not None:
        from ppl.report.page import Page

        Page(html, []).write(comparison)
    return comparison


def saved_result(folder: Path) -> Result:
    if not (folder / files.MANIFEST).is_file():
        raise PplError(
            f'"{folder}" holds no saved run. Score a model with {option("out", str(folder))} first.'
        )
    manifest = Manifest.read(folder)
    if not (folder / files.RESULT).is_file():
        raise PplError(f'The run in "{folder}" is not complete. Run its command again to finish it.')
    figures = read_result(folder)
    if "ratio" in figures:
        sides = " and ".join(f'"{folder / side}"' for side in files.SIDES)
        raise PplError(f'"{folder}" holds a comparison. Its two runs are {sides}.')
    with files.reading(folder / files.RESULT):
        result = Result.from_dict(figures)
    for fault in manifest.earlier_faults(result.model):
        warn(
            f'"{folder}" was saved by an earlier version, which {fault}. Score it again into another folder.'
        )
    return result


def _check_comparable(folders: tuple[Path, Path], base: Result, other: Result) -> bool:
    """Whether the tokenizers differ. Then each run may have its own windows."""
    first, second = signature_fields(base.signature), signature_fields(other.signature)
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


def _top_documents(base: Path, other: Path, total_gap: float) -> tuple[DocumentGap, ...]:
    """Empty unless the runs have the same rows. Even on one text, their ids and empty rows can differ."""
    if len({Manifest.read(folder).input for folder in (base, other)}) > 1:
        return ()
    gaps = DocumentGaps()
    # Folders of format 1 lack the last two, which are then left out.
    columns = ("index", "id", "nll", "file", "line")
    for base_rows, rows in zip(
        *(read_batches(folder / files.DOCUMENTS, columns) for folder in (base, other)), strict=True
    ):
        nlls = base_rows["nll"].to_numpy(), rows["nll"].to_numpy()
        gaps.add(rows["index"].to_numpy(), partial(_name, rows), *nlls)
    return gaps.toward(total_gap)


def _name(rows: Any, at: int) -> Name:
    """A saved run does not say whether it counts lines or rows, so its places read "reviews.csv:3"."""
    (row,) = rows.slice(at, 1).to_pylist()
    return row["id"], row.get("file") and row["file"] + ("" if row["line"] is None else f":{row['line']}")
