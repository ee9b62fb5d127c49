"""Keep the rows of a corpus whose saved scores lie in a range. It needs no model."""

import os
import tempfile
import warnings
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ppl.analysis.selection import MEASURES, Range, measured, selected
from ppl.api.saved_runs import saved_result
from ppl.core.options import whole_number
from ppl.core.signature import signature_fields
from ppl.errors import PplError, PplWarning, option
from ppl.inputs.copying import FileRows, copy_rows
from ppl.inputs.groups import MOST_GROUPS, NO_GROUP, group_fields, groups_of, too_many_groups
from ppl.inputs.readers.formats import file_source
from ppl.inputs.readers.opening import InputFile, is_named_like_a_file
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.reading import PathLike, input_files
from ppl.results import Filtered, Result
from ppl.storage.files import writing_in
from ppl.storage.row_scores import SKIPPED, RowScores
from ppl.storage.tables import read_reading


def filter_rows(
    run: PathLike,
    *paths: PathLike,
    out: PathLike,
    keep: str | None = None,
    keep_values: str | None = None,
    measure: str | None = None,
    minus: PathLike | None = None,
    group_by: str | Sequence[str] | None = None,
    min_tokens: int = 1,
    field: str | None = None,
) -> Filtered:
    """Write the kept rows of each file to a file of the same name in `out`. Each keyword is a flag of `ppl filter`."""
    wanted, fields = Range.parse(keep, keep_values), group_fields(group_by)
    measure = measure or ("perplexity" if minus is None else "loss")
    folders = [Path(each) for each in (run, minus) if each is not None]
    results = [saved_result(folder) for folder in folders]
    _check_measure(measure, results)
    score = partial(measured, measure, whole_number("min_tokens", min_tokens, 0))
    readings = [read_reading(folder) for folder in folders]
    files = input_files(paths, readings[0].get("options", {}).get("format"), folders)
    targets = _targets(files, Path(out))

    def scores_of(folder: Path, reading: dict[str, Any], result: Result) -> RowScores:
        if reading:
            return RowScores.read(folder, reading, result, score)
        if measure == "bits-per-byte":
            raise PplError(
                f'"{folder}" does not record the bytes of its rows. Use {option("measure", "loss")}, or score again.'
            )
        return RowScores.matched(folder, result, score, files, field)

    saved, *subtracted = map(scores_of, folders, readings, results)
    if subtracted:
        # Popped, so that its arrays are freed before the files are read.
        _subtract(saved, subtracted.pop(), files)
    found, groups = _recognised(files, saved, fields)
    kept = selected(saved.scores, groups, wanted)
    _write(found, kept, saved.options, targets, Path(out))
    tokens, taken = saved.tokens, saved.scores[kept]
    return Filtered(
        rows=len(kept),
        kept_rows=len(taken),
        tokens=int(tokens.sum()),
        kept_tokens=int(tokens[kept].sum()),
        unscored_rows=int(np.isnan(saved.scores).sum()),
        measure=measure if minus is None else f"difference in {measure}",
        kept_range=(float(taken.min()), float(taken.max())) if len(taken) else None,
    )


def _check_measure(measure: str, results: list[Result]) -> None:
    if measure not in MEASURES:
        raise PplError(f"Unknown {option('measure')} {measure!r}. Choose one of {', '.join(MEASURES)}.")
    if measure == "bits-per-byte":
        if any(result.bytes is None for result in results):
            raise PplError(f"Token ids have no bytes. Use {option('measure', 'loss')}.")
    elif len({signature_fields(result.signature).get("tokenizer") for result in results}) > 1:
        raise PplError(
            "The runs' tokenizers differ, so their figures for each token cannot be subtracted. "
            f"Use {option('measure', 'bits-per-byte')}."
        )


def _subtract(saved: RowScores, other: RowScores, files: list[InputFile]) -> None:
    """In place. The other run may have read other fields of the same rows."""
    if len(saved.scores) != len(other.scores):
        raise PplError(
            f'The runs in "{saved.folder}" and "{other.folder}" have {len(saved.scores):,} and '
            f"{len(other.scores):,} rows. Score both on the same files."
        )
    if other.options != saved.options or not np.array_equal(other.checksums, saved.checksums):
        _recognised(files, other, ())
    with np.errstate(invalid="ignore"):
        np.subtract(saved.scores, other.scores, out=saved.scores)


def _targets(files: list[InputFile], out: Path) -> list[Path]:
    """Where each file's rows go: its path below the folder that holds all the files."""
    for file in (file for file in files if file.size is None):
        raise PplError(
            f"{file.name} can be read only once, and filtering reads twice. Save it to a file first."
        )
    paths = [Path(os.path.abspath(file.name)) for file in files]  # noqa: PTH100
    if len(set(paths)) < len(paths):
        raise PplError(
            "A file is given twice, and its two copies would have one name. Score and filter it once."
        )
    root = os.path.commonpath([path.parent for path in paths])
    targets = [out / path.relative_to(root) for path in paths]
    inputs = {path.resolve() for path in paths}
    for target in (out, *targets):
        if target.resolve() in inputs:
            raise PplError(
                f'"{target}" is an input, and would be overwritten. Give {option("out")} a new folder.'
            )
        if target is not out and os.path.lexists(target):
            raise PplError(f'"{target}" exists already. Delete it, or give {option("out")} a new folder.')
    if is_named_like_a_file(out):
        raise PplError(
            f"{option('out')} names a folder, in which each file keeps its name and format. "
            f'Give it a name such as "{out.name.partition(".")[0]}".'
        )
    return targets


def _recognised(
    files: list[InputFile], run: RowScores, fields: tuple[str, ...]
) -> tuple[list[FileRows], np.ndarray]:
    """Read the files as the run did, and refuse any row that it did not score. Gives each row's group too."""
    options, expected = replace(run.options, group_by=fields), run.checksums.data
    numbers: dict[tuple[str, ...], int] = {}
    found, groups = [], array("H")
    for file in files:
        if len(groups) == run.limit:
            break
        lines, heights, place = array("q"), array("I"), None
        for row in islice(file_source([file], options).rows(), run.limit and run.limit - len(groups)):
            if len(groups) == len(expected):
                raise _another_input(run, f"{row.where} is past the {len(expected):,} rows that were scored")
            if expected[len(groups)] not in (SKIPPED, row.checksum()):
                raise _another_input(run, f"{row.where} differs from the row that was scored in its place")
            groups.append(numbers.setdefault(fields and groups_of(row, fields), len(numbers)))
            if len(numbers) > MOST_GROUPS:
                raise too_many_groups('" with "'.join(fields))
            place = row.place
            lines.append(place.line or 0)
            heights.append(place.height)
        found.append(FileRows(file, place, np.asarray(lines), np.asarray(heights)))
    if len(groups) < len(expected):
        raise _another_input(run, f"it has {len(groups):,} rows, and {len(expected):,} were scored")
    for field, values in zip(fields, zip(*numbers, strict=True), strict=True):
        if set(values) == {NO_GROUP}:
            raise PplError(f'No row has a value in "{field}". Give {option("group_by")} another field.')
    if len(groups) == run.limit:
        message = f"The run read only the first {run.limit:,} rows, so any later ones are left out."
        warnings.warn(message, PplWarning, stacklevel=3)
    return found, np.asarray(groups)


def _another_input(run: RowScores, cause: str) -> PplError:
    return PplError(
        f'This is not the input of the run in "{run.folder}": {cause}. '
        "Give the same files in the same order, or score these first."
    )


def _write(
    found: list[FileRows], kept: np.ndarray, options: ReadOptions, targets: list[Path], out: Path
) -> None:
    """No file appears until all are whole."""
    by_file = np.split(kept, np.cumsum([len(rows.lines) for rows in found[:-1]], dtype=int))
    with writing_in(out):
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=out) as scratch:
            drafts = {}
            for rows, flags, target in zip(found, by_file, targets, strict=False):
                # A text file that is one document is kept or not, where a table may be left with no rows.
                if rows.file.format == "text" and not options.lines and not flags.any():
                    continue
                drafts[target] = Path(scratch, target.relative_to(out))
                drafts[target].parent.mkdir(parents=True, exist_ok=True)
                # Without the inner `writing_in`, a full disk would be blamed on the input.
                with rows.file.open() as source, writing_in(out), drafts[target].open("wb") as file:
                    copy_rows(source, rows, flags, options, file)
                    file.flush()
                    os.fsync(file.fileno())
            for target, draft in drafts.items():
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(target)
