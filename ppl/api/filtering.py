"""Keep the rows of a corpus whose saved scores lie in a range. It needs no model."""

import os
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
from ppl.core.paths import is_url, user_path
from ppl.core.signature import signature_fields
from ppl.errors import BadRowError, PplError, option, warn, without_warnings
from ppl.inputs.copying.rows import FileRows, any_has_row_labels, copy_rows
from ppl.inputs.file_rows import file_source
from ppl.inputs.groups import MOST_GROUPS, NO_GROUP, name_groups, parse_group_fields, too_many_groups_error
from ppl.inputs.readers.opening import InputFile, is_named_like_a_file
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.reading import PathLike, find_input_files
from ppl.inputs.rows import Row
from ppl.results.corpus import Result
from ppl.results.documents import Filtered
from ppl.storage.manifest import named_folder
from ppl.storage.new_files import NewFiles, new_files
from ppl.storage.row_scores import SKIPPED, RowScores
from ppl.storage.tables import read_reading

# The readers settle a file's layout within this many rows.
_ROWS_READ_BACK = 100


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
    wanted, fields = Range.parse(keep, keep_values), parse_group_fields(group_by)
    if fields and not wanted.are_percentiles:
        raise PplError(
            f"{option('group_by')} takes percentiles within each group, and {option('keep_values')} is the same "
            f"for all rows. Leave it out, or use {option('keep')}."
        )
    measure = measure or ("perplexity" if minus is None else "loss")
    folders = [named_folder(each) for each in (run, minus) if each is not None]
    results = [saved_result(folder) for folder in folders]
    _check_measure(measure, results)
    score = partial(measured, measure, whole_number("min_tokens", min_tokens, 0))
    readings = [read_reading(folder) for folder in folders]
    files = find_input_files(paths, readings[0].get("options", {}).get("format"), folders)
    if field is not None:
        readings = _rename_field(readings, field, files)
    out, names = user_path(out), _name_outputs(files, paths)
    _check_out(out, names, files)

    def read_scores(folder: Path, reading: dict[str, Any], result: Result) -> RowScores:
        if reading:
            return RowScores.read(folder, reading, result, score)
        if measure == "bits-per-byte":
            raise PplError(
                f'"{folder}" does not record the bytes of its rows. Use {option("measure", "loss")}, or score again.'
            )
        return RowScores.matched(folder, result, score, files, field)

    with new_files(out, names) as outputs:
        saved, *subtracted = map(read_scores, folders, readings, results)
        if subtracted:
            # Popped, so that its arrays are freed before the files are read.
            _subtract(saved, subtracted.pop(), files)
        found, groups = _match_rows(files, saved, fields)
        kept = selected(saved.scores, groups, wanted)
        _write(found, kept, saved, names, outputs)
    if len(kept) == saved.limit:
        warn(f"The run read only the first {saved.limit:,} rows, so any later ones are left out.")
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
            "The runs' tokenizers differ, so their scores for each token cannot be subtracted. "
            f"Use {option('measure', 'bits-per-byte')}."
        )


def _rename_field(readings: list[dict[str, Any]], field: str, files: list[InputFile]) -> list[dict[str, Any]]:
    """Read `field` in place of the scored column, which was renamed. A run that read another column keeps it."""
    if all(file.format == "text" for file in files):
        raise PplError(
            f"{option('field')} needs rows with fields, and {files[0].name} is plain text. Leave it out."
        )
    scored = readings[0].get("options", {}).get("field")
    return [
        each | {"options": each["options"] | {"field": field}}
        if each and each["options"]["field"] == scored
        else each
        for each in readings
    ]


def _subtract(saved: RowScores, other: RowScores, files: list[InputFile]) -> None:
    """Subtract the other run's scores in place. It may have read other fields of the same rows."""
    if len(saved.scores) != len(other.scores):
        raise PplError(
            f'The runs in "{saved.folder}" and "{other.folder}" have {len(saved.scores):,} and '
            f"{len(other.scores):,} rows. Score both on the same files."
        )
    if other.options != saved.options or not np.array_equal(other.checksums, saved.checksums):
        _match_rows(files, other, ())
    with np.errstate(invalid="ignore"):
        np.subtract(saved.scores, other.scores, out=saved.scores)


def _name_outputs(files: list[InputFile], given: Sequence[PathLike]) -> list[Path]:
    """Each file's path below the folder that holds all the files and folders that were given."""
    if file := next((file for file in files if file.size is None), None):
        raise PplError(
            f"{file.name} can be read only once, and filtering reads twice. Save it to a file first."
        )
    paths = [Path(os.path.abspath(file.name)) for file in files]  # noqa: PTH100
    if len(set(paths)) < len(paths):
        raise PplError(
            "A file is given twice, and its two copies would have one name. Score and filter it once."
        )
    # A subfolder may hold data, as lang=en/ does, so it stays even if it is the only one.
    folders = [os.path.abspath(each) for each in map(os.path.expanduser, given) if Path(each).is_dir()]  # noqa: PTH100
    root = os.path.commonpath([*folders, *(path.parent for path in paths)])
    return [path.relative_to(root) for path in paths]


def _check_out(out: Path, names: list[Path], files: list[InputFile]) -> None:
    if is_url(out):
        raise PplError(f"{option('out')} is a URL. Give a local or mounted folder.")
    inputs = {Path(file.name).resolve() for file in files}
    for target in (out, *(out / name for name in names)):
        if target.resolve() in inputs:
            raise PplError(
                f'"{target}" is an input, and would be overwritten. Give {option("out")} a new folder.'
            )
    if is_named_like_a_file(out):
        raise PplError(
            f"{option('out')} names a folder, in which each file keeps its name and format. "
            f'Give it a name such as "{out.name.partition(".")[0]}".'
        )


def _match_rows(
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
                raise _another_input_error(
                    run, f"{row.where} is past the {len(expected):,} rows that were scored"
                )
            if expected[len(groups)] not in (SKIPPED, row.checksum()):
                if isinstance(row.content, BadRowError):
                    raise PplError(f'{row.where} was scored in "{run.folder}", but now: {row.content}')
                field = "" if options.field is None else f' in "{options.field}"'
                raise _another_input_error(
                    run, f"{row.where} differs{field} from the row that was scored in its place"
                )
            groups.append(numbers.setdefault(fields and name_groups(row, fields), len(numbers)))
            if len(numbers) > MOST_GROUPS:
                raise too_many_groups_error('" with "'.join(fields))
            place = row.place
            lines.append(place.line or 0)
            heights.append(place.height)
        found.append(FileRows(file, place, np.asarray(lines), np.asarray(heights)))
    if len(groups) < len(expected):
        raise _another_input_error(run, f"it has {len(groups):,} rows, and {len(expected):,} were scored")
    for field, values in zip(fields, zip(*numbers, strict=True), strict=True):
        if set(values) == {NO_GROUP}:
            raise PplError(f'No row has a value in "{field}". Give {option("group_by")} another field.')
    return found, np.asarray(groups)


def _another_input_error(run: RowScores, cause: str) -> PplError:
    return PplError(
        f'This is not the input of the run in "{run.folder}": {cause}. '
        "Give the same files in the same order, or score these first."
    )


def _write(
    found: list[FileRows], kept: np.ndarray, run: RowScores, names: list[Path], outputs: NewFiles
) -> None:
    store_labels = any_has_row_labels(rows.file for rows in found)
    starts = np.cumsum([len(rows.lines) for rows in found[:-1]], dtype=int)
    for rows, flags, checksums, name in zip(
        found, np.split(kept, starts), np.split(run.checksums, starts), names, strict=False
    ):
        # A text file that is one document is kept or not, where a table may be left with no rows.
        is_one_document = rows.file.format == "text" and not run.options.lines
        if is_one_document and not flags.any():
            continue
        with outputs.create(name) as file:
            copy_rows(rows, flags, run.options, file, store_labels)
        if not is_one_document:
            draft = outputs.drafts[name]
            copy = InputFile(
                str(outputs.folder / name), rows.file.format, draft.stat().st_size, partial(draft.open, "rb")
            )
            _read_back(copy, checksums[flags][:_ROWS_READ_BACK].tolist(), run.options)


def _read_back(copy: InputFile, checksums: list[int], options: ReadOptions) -> None:
    """Check that a copy gives the kept rows. First rows decide a file's layout, and others may now come first."""
    try:
        with without_warnings():
            rows = list(map(Row.checksum, islice(file_source([copy], options).rows(), _ROWS_READ_BACK)))
        if rows != checksums:
            raise PplError(
                f"{copy.name} would give other rows, since its first lines suggest another layout."
            )
    except PplError as error:
        raise PplError(
            f"The kept rows would not read back as they were scored, so nothing is written. {error} "
            "If the same rows are saved as JSON Lines or Parquet, this run can filter them."
        ) from None
