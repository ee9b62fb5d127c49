"""`read`: files, folders, standard input or a data set, as a stream of rows."""

import os
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ppl.errors import BadRowError, PplError, PplWarning
from ppl.inputs.readers import limits
from ppl.inputs.readers.dataset import DatasetRows
from ppl.inputs.readers.decoding import check_encoding
from ppl.inputs.readers.fields import Fields
from ppl.inputs.readers.file_rows import FileRows
from ppl.inputs.readers.files import FORMATS, InputFile
from ppl.inputs.readers.finding import find_files
from ppl.inputs.rows import Row, Source

PathLike = str | os.PathLike[str]


def read(
    *paths: PathLike,
    dataset: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    format: str | None = None,
    field: str | None = None,
    id_field: str | None = None,
    prompt_field: str | None = None,
    chat: bool = False,
    lines: bool = False,
    join: bool = False,
    limit: int | None = None,
    encoding: str | None = None,
    skip_bad_rows: bool = False,
    exclude: Sequence[PathLike] = (),
) -> Source:
    """Documents to pass as `texts`, streamed from files, folders, patterns, "-" or a data set.

    Each keyword is the flag of the same name. `exclude` lists paths that folders and patterns leave out.
    What can be refused without reading far is refused here, before a model is loaded.
    """
    fields = Fields(field, id_field, prompt_field, chat)
    _check_fields(fields, join)
    if limit is not None and (type(limit) is not int or limit < 1):
        raise PplError(f"--limit must be a whole number of rows, 1 or more, not {limit!r}.")
    reader: FileRows | DatasetRows
    if dataset is None:
        _refuse(
            {"--subset": subset, "--split": split}, "chooses part of a data set. Name one with --dataset."
        )
        reader = _file_rows(paths, format, fields, lines, encoding or "UTF-8", exclude, skip_bad_rows)
    else:
        if paths:
            raise PplError("Files and --dataset are two inputs. Give one of them.")
        flags = {"--format": format, "--encoding": encoding, "--lines": lines}
        _refuse(flags, "is for files, not for --dataset. Leave it out.")
        reader = DatasetRows(os.fspath(dataset), subset, split, fields)
    limited = reader if limit is None else _FirstRows(reader.rows, reader.fraction, limit)
    return Source(limited.rows, limited.fraction, join, skip_bad_rows)


def _file_rows(
    paths: Sequence[PathLike],
    format: str | None,
    fields: Fields,
    lines: bool,
    encoding: str,
    exclude: Sequence[PathLike],
    skip_bad_rows: bool,
) -> FileRows:
    if not paths:
        raise PplError("There is no input. Give files, - for standard input, --text or --dataset.")
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise PplError("Each path must be a string or a Path. For a list of them, write read(*paths).")
    if paths.count("-") > 1:
        raise PplError("Standard input can be read only once. Give - once.")
    if format is not None and (format := format.lower()) not in FORMATS:
        raise PplError(f"--format must be one of {', '.join(FORMATS)}, not {format!r}.")
    check_encoding(encoding)
    excluded = [Path(path).resolve() for path in exclude]
    files = [file for path in paths for file in find_files(os.fspath(path), format, excluded)]
    _check_formats(files, fields, lines)
    if not skip_bad_rows:
        _check_start(files, fields, lines, encoding)
    return FileRows(files, fields, lines, encoding)


def _refuse(flags: Mapping[str, object], reason: str) -> None:
    for flag, value in flags.items():
        if value is not None and value is not False:
            raise PplError(f"{flag} {reason}")


def _check_fields(fields: Fields, join: bool) -> None:
    if fields.chat:
        _refuse({"--prompt-field": fields.prompt_field}, "and --chat are two kinds of row. Give one of them.")
    if join:
        flags = {"--prompt-field": fields.prompt_field, "--chat": fields.chat}
        _refuse(flags, "scores part of each row, so rows cannot be joined. Leave out --join.")
    if fields.field is not None and fields.field == fields.prompt_field:
        raise PplError("--field and --prompt-field name the same field. Give --field the completion's.")


def _check_formats(files: list[InputFile], fields: Fields, lines: bool) -> None:
    texts = [file for file in files if file.format == "text"]
    if not texts:
        reason = f"is for text files, and {files[0].name} is read as {files[0].format}."
        _refuse({"--lines": lines}, f"{reason} Leave it out, or add --format text.")
        return
    flags = {"--prompt-field": fields.prompt_field, "--chat": fields.chat}
    if len(texts) == len(files):
        flags |= {"--field": fields.field, "--id-field": fields.id_field}
    reason = f"needs rows with fields, and {texts[0].name} is read as plain text."
    _refuse(flags, f"{reason} Name its format with --format, such as jsonl or csv.")
    if len(texts) < len(files):
        # Beside shards, it is more often a list of checksums or a note than part of the corpus.
        warnings.warn(
            f"{texts[0].name} is scored as plain text, beside tables. "
            "To leave such files out, give a pattern that matches the tables alone.",
            PplWarning,
            stacklevel=4,
        )


def _check_start(files: list[InputFile], fields: Fields, lines: bool, encoding: str) -> None:
    """A wrong --field or --encoding nearly always shows in the first row."""
    for file in files:
        whole = file.format == "text" and not lines
        if whole and not file.compressed and (file.size or 0) > limits.TEXT_FILE_BYTES:
            raise PplError(f"{file.name}: {limits.text_file_too_large()}")
    if files[0].size is None or (files[0].format == "text" and not lines):
        return
    rows = FileRows(files[:1], fields, lines, encoding).rows()
    # The real pass gives the warnings.
    with warnings.catch_warnings(action="ignore"), closing(rows):
        row = next(rows, None)
    if row and isinstance(row.content, BadRowError):
        raise BadRowError(f"{row.where}: {row.content}")


@dataclass
class _FirstRows:
    all_rows: Callable[[], Iterator[Row]]
    fraction_of_all: Callable[[], float | None]
    limit: int
    taken: int = 0

    def rows(self) -> Generator[Row, None, None]:
        self.taken = 0
        for row in islice(self.all_rows(), self.limit):
            self.taken += 1
            yield row

    def fraction(self) -> float:
        """The limit or the input's end, whichever is nearer."""
        return max(self.taken / self.limit, self.fraction_of_all() or 0.0)
