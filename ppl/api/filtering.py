"""Keep the rows of a corpus whose saved scores lie in a range. It needs no model."""

import os
import re
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ppl.analysis.selection import MEASURES, Range, measured, selected
from ppl.core.options import METRICS, whole_number
from ppl.core.paths import is_url, user_path
from ppl.core.signature import signature_fields
from ppl.errors import BadRowError, PplError, is_on_command_line, option, warn, without_warnings
from ppl.inputs.copying.fields import NewFields
from ppl.inputs.copying.rows import FileRows, any_has_row_labels, copy_rows
from ppl.inputs.file_rows import file_source
from ppl.inputs.groups import MOST_GROUPS, NO_GROUP, name_groups, parse_group_fields, too_many_groups_error
from ppl.inputs.matching import find_layout
from ppl.inputs.readers.opening import InputFile, is_named_like_a_file
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.reading import PathLike, find_input_files
from ppl.inputs.rows import Row
from ppl.results.corpus import Result
from ppl.results.documents import Filtered
from ppl.storage.files import DOCUMENTS
from ppl.storage.manifest import Manifest, named_folder
from ppl.storage.new_files import NewFiles, new_files
from ppl.storage.row_scores import SKIPPED, RowScores
from ppl.storage.saved_result import saved_result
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
    min_tokens: int | None = None,
    field: str | None = None,
    add_scores: bool = False,
    score_prefix: str = "",
) -> Filtered:
    """Write the kept rows of each file to a file of the same name in `out`. Each keyword is a flag of `ppl filter`."""
    wanted = None if add_scores and keep is None and keep_values is None else Range.parse(keep, keep_values)
    fields, least = parse_group_fields(group_by), whole_number("min_tokens", min_tokens or 0, 0)
    _check_options(wanted, fields, add_scores, score_prefix)
    measure = measure or ("perplexity" if minus is None else "loss")
    folders = [named_folder(each) for each in (run, minus) if each is not None]
    results = [saved_result(folder) for folder in folders]
    if part := next((folder for folder in folders if Manifest.read(folder).is_partial), None):
        raise PplError(
            f'"{part}" has only some rows of a file, which other jobs shared. Merge the jobs first.'
        )
    _check_measure(measure, results, folders)
    readings = [read_reading(folder) for folder in folders]
    files = find_input_files(paths, readings[0].get("options", {}).get("format"), folders)
    if file := next((file for file in files if file.format == "tokens"), None):
        raise PplError(
            f"{file.name} is a token file, and those cannot be filtered. Each document's scores are in "
            f'"{folders[0] / DOCUMENTS}". To filter token ids, save them as input_ids in Parquet or JSON Lines.'
        )
    if field is not None:
        readings = _rename_field(readings, field, files)
    out, names = user_path(out), _name_outputs(files, paths)
    _check_out(out, names, files)

    def read_scores(folder: Path, reading: dict[str, Any], result: Result) -> RowScores:
        metrics = [name for name in Manifest.read(folder).metrics if add_scores or name == measure]
        if reading:
            return RowScores.read(folder, reading, result, metrics)
        if measure == "bits-per-byte":
            raise PplError(
                f'"{folder}" does not record the bytes of its rows. Use {option("measure", "loss")}, or score again.'
            )
        return RowScores.matched(folder, result, metrics, files, field)

    with new_files(out, names) as outputs:
        saved = read_scores(folders[0], readings[0], results[0])
        scores, tokens = measured(measure, saved.columns), saved.columns["tokens"]
        added = _list_scores(saved.columns) if add_scores else {}
        # The sums are freed before more is read.
        saved = replace(saved, columns={})
        if minus is not None:
            _subtract(scores, saved, read_scores(folders[1], readings[1], results[1]), measure, files)
            added |= {"difference": scores} if add_scores else {}
        scores[tokens < least] = np.nan
        found, groups = _match_rows(files, saved, fields)
        kept = (
            selected(scores, groups, wanted) if wanted else (saved.checksums != SKIPPED) & (tokens >= least)
        )
        _write(found, kept, saved, names, outputs, {score_prefix + name: it for name, it in added.items()})
    if len(kept) == saved.limit:
        warn(f"The run read only the first {saved.limit:,} rows, so any later ones are left out.")
    taken = scores[kept & ~np.isnan(scores)]
    return Filtered(
        rows=len(kept),
        kept_rows=int(kept.sum()),
        tokens=int(tokens.sum()),
        kept_tokens=int(tokens[kept].sum()),
        unscored_rows=int(np.isnan(scores[~kept]).sum()),
        measure=measure if minus is None else f"difference in {measure}",
        kept_range=(float(taken.min()), float(taken.max())) if len(taken) else None,
    )


def _check_options(
    wanted: Range | None, groups: tuple[str, ...], add_scores: bool, score_prefix: str
) -> None:
    if groups and not (wanted and wanted.are_percentiles):
        cause = f"{option('keep_values')} is the same for all rows" if wanted else "all rows are kept"
        raise PplError(
            f"{option('group_by')} takes percentiles within each group, and {cause}. "
            f"Leave it out, or use {option('keep')}."
        )
    if score_prefix and not add_scores:
        raise PplError(
            f"{option('score_prefix')} names the fields of {option('add_scores', True)}. Add that."
        )
    if not re.fullmatch(r"[\w.-]*", score_prefix, re.ASCII):
        raise PplError(
            f"{option('score_prefix')} may hold only ASCII letters, digits, dots, dashes and underscores."
        )


def _list_scores(columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The fields of `add_scores`."""
    scores = {name: measured(name, columns) for name in ("loss", "perplexity")}
    metrics = {name: column for name, column in columns.items() if name not in ("nll", "tokens", "bytes")}
    return scores | {"tokens": columns["tokens"].astype(np.int64)} | metrics


def _check_measure(measure: str, results: list[Result], folders: list[Path]) -> None:
    if measure not in MEASURES:
        settings = [Manifest.read(folder).metrics.get(measure) for folder in folders]
        if None in settings and measure not in METRICS:
            raise PplError(
                f"Unknown {option('measure')} {measure!r}. Choose one of {', '.join(MEASURES + METRICS)}."
            )
        if None in settings:
            raise PplError(
                f'The run in "{folders[settings.index(None)]}" has no {measure}. '
                f"Score into a new folder, with {option('metric' if is_on_command_line() else 'metrics', measure)}."
            )
        if settings[0] != settings[-1]:
            raise PplError(
                f"The runs' {measure} scores cannot be subtracted. Score both with one {option('min_k')}."
            )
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


def _subtract(
    scores: np.ndarray, saved: RowScores, other: RowScores, measure: str, files: list[InputFile]
) -> None:
    """Subtract the other run's scores in place. It may have read other fields of the same rows."""
    if len(scores) != len(other.checksums):
        raise PplError(
            f'The runs in "{saved.folder}" and "{other.folder}" have {len(scores):,} and '
            f"{len(other.checksums):,} rows. Score both on the same files."
        )
    if other.options != saved.options or not np.array_equal(other.checksums, saved.checksums):
        _match_rows(files, other, ())
    with np.errstate(invalid="ignore"):
        scores -= measured(measure, other.columns)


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
    found: list[FileRows],
    kept: np.ndarray,
    run: RowScores,
    names: list[Path],
    outputs: NewFiles,
    columns: Mapping[str, np.ndarray],
) -> None:
    store_labels = any_has_row_labels(rows.file for rows in found)
    stop = 0
    for rows, name in zip(found, names, strict=False):
        own, stop = slice(stop, stop + len(rows.lines)), stop + len(rows.lines)
        flags = kept[own]
        added = NewFields({key: column[own][flags] for key, column in columns.items()}) if columns else None
        # A text file that is one document is kept or not, where a table may be left with no rows.
        is_one_document = rows.file.format == "text" and not run.options.lines
        if is_one_document and not flags.any():
            continue
        with outputs.create(name) as file:
            copy_rows(rows, flags, run.options, file, store_labels, added)
        if not is_one_document:
            draft = outputs.drafts[name]
            copy = InputFile(
                str(outputs.folder / name), rows.file.format, draft.stat().st_size, partial(draft.open, "rb")
            )
            _read_back(copy, run.checksums[own][flags], run.options, added)


def _read_back(copy: InputFile, checksums: np.ndarray, options: ReadOptions, added: NewFields | None) -> None:
    """Check that a copy gives the kept rows. First rows decide a file's layout, and others may now come first."""
    # New cells change how each line of a table is parsed.
    count = None if added and copy.format in ("csv", "tsv") else _ROWS_READ_BACK
    try:
        if added and added.earlier_names and (layout := find_layout(added.earlier_names, options)).guessed:
            # The scored field is no longer the only one.
            options = replace(options, field=layout.scored[0])
        with without_warnings():
            rows = np.fromiter(
                map(Row.checksum, islice(file_source([copy], options).rows(), count)), np.int64
            )
        if not np.array_equal(rows, checksums[:count]):
            raise PplError(
                f"{copy.name} would give other rows, since its first lines suggest another layout."
            )
    except PplError as error:
        raise PplError(
            f"The kept rows would not read back as they were scored, so nothing is written. {error} "
            "If the same rows are saved as JSON Lines or Parquet, this run can filter them."
        ) from None
