"""`read`: files, folders, standard input or a data set, as a stream of rows."""

import io
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from itertools import chain, islice
from pathlib import Path

from ppl.core.paths import user_path
from ppl.errors import (
    BadRowError,
    PplError,
    option,
    recorded_warnings,
    recording_warnings,
    warn,
    without_warnings,
)
from ppl.inputs.chats import ChatReading
from ppl.inputs.file_rows import file_source
from ppl.inputs.groups import FILE, parse_group_fields
from ppl.inputs.readers import limits
from ppl.inputs.readers.dataset import is_saved_dataset, open_dataset
from ppl.inputs.readers.opening import InputFile
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.readers.paths import ABOUT_THE_DATA, drop_indexes, find_files
from ppl.inputs.readers.registry import READERS
from ppl.inputs.readers.sniffing import check_start, find_binary_error
from ppl.inputs.rows import Source, check_shard, limit_rows
from ppl.inputs.shapes import SHAPES_VERSION

PathLike = str | os.PathLike[str]
_ROWS_SEARCHED = 1000
# The options that a run folder does not need in order to read the same rows again.
_NOT_SAVED = ("group_by", "choices", "answer_field", "answers_from", "join_by", "strict")
_CHECKSUMS = re.compile(r"(md5|sha\d*|check)sums?(\.txt)?|.*\.(md5|sha\d+)", re.IGNORECASE)


@recording_warnings()
def read(
    *paths: PathLike,
    dataset: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    format: str | None = None,
    token_dtype: str | None = None,
    field: str | None = None,
    id_field: str | None = None,
    prompt_field: str | None = None,
    prompt: str | None = None,
    chat: bool = False,
    last_turn: bool = False,
    lines: bool = False,
    join: bool = False,
    limit: int | None = None,
    encoding: str | None = None,
    quotes: str | None = None,
    skip_bad_rows: bool = False,
    group_by: str | Sequence[str] | None = None,
    separator: str | None = None,
    choices: str | Sequence[str] | bool | None = None,
    answer_field: str | None = None,
    answers_from: int | None = None,
    join_by: str | None = None,
    shard: tuple[int, int] | None = None,
    exclude: PathLike | Sequence[PathLike] = (),
) -> Source:
    """Documents to pass as `texts`, streamed from files, folders, patterns, "-" or a data set.

    Each keyword is the flag of the same name. `exclude` lists paths that folders and patterns leave out.
    A missing file, options that contradict each other and a bad first row are refused at once.
    """
    groups = parse_group_fields(group_by)
    options = ReadOptions(
        field,
        id_field,
        prompt_field,
        chat,
        lines,
        encoding or "UTF-8",
        format,
        quotes,
        prompt,
        groups,
        strict=True,
        token_dtype=token_dtype,
        separator=separator,
        join_by=join_by,
        shapes_version=SHAPES_VERSION,
    )
    if choices is not None and choices is not False:
        reason = f"does not apply to {option('choices')}, each of which is scored by itself. Leave it out."
        _refuse(reason, field=field, join=join, lines=lines, last_turn=last_turn, join_by=join_by)
        choices = "choices" if choices is True else choices
        names = tuple(choices.split(",") if isinstance(choices, str) else choices) or ("",)
        options = replace(options, choices=names, answer_field=answer_field, answers_from=answers_from)
    else:
        _refuse(f"needs {option('choices')}.", answer_field=answer_field, answers_from=answers_from)
    _check_options(options, join, last_turn)
    if join_by is not None:
        reason = f"does not apply to {option('join_by')}, which gives back every row as a word. Leave it out."
        _refuse(
            reason,
            prompt_field=prompt_field,
            prompt=prompt,
            chat=chat,
            join=join,
            skip_bad_rows=skip_bad_rows,
        )
    excluded = [exclude] if isinstance(exclude, str | os.PathLike) else exclude
    if dataset is None and len(paths) == 1 and is_saved_dataset(paths[0]):
        dataset, paths = os.fspath(paths[0]), ()
    if dataset is None:
        _refuse(f"chooses part of a data set. Name one with {option('dataset')}.", subset=subset, split=split)
        source = _open_files(paths, excluded, options, skip_bad_rows)
    elif paths:
        raise PplError(f"Files and {option('dataset')} are two inputs. Give one of them.")
    else:
        reason = f"is for files, not for {option('dataset')}. Leave it out."
        _refuse(reason, format=format, lines=lines, token_dtype=token_dtype)
        found = open_dataset(os.path.expanduser(dataset), subset, split, options)  # noqa: PTH111
        if isinstance(found, Source):
            _refuse(reason, encoding=encoding, quotes=quotes)
            _check_groups([found], groups)
            source = replace(found, chats=ChatReading(from_arrow=True))
        else:
            source = _open_files(found, excluded, options, skip_bad_rows)
    keywords = {name: value for name, value in asdict(options).items() if name not in _NOT_SAVED}
    return replace(
        limit_rows(source, limit),
        join=join,
        skip_bad_rows=skip_bad_rows,
        chats=replace(source.chats, last_turn=last_turn),
        group_by=groups,
        shard=check_shard(shard),
        is_part=shard is not None,
        reading={"options": keywords, "limit": limit},
        warnings=dict.fromkeys(recorded_warnings()),
    )


def _open_files(
    paths: Sequence[PathLike], exclude: Sequence[PathLike], options: ReadOptions, skip_bad_rows: bool
) -> Source:
    by_path = _find_files_by_path(paths, options.format, exclude)
    files = list(chain.from_iterable(by_path))
    _check_formats(files, options)
    _check_texts_beside_tables(by_path)
    if not skip_bad_rows:
        _check_start(files, options)
    if all(file.size is not None for file in files):
        tables = (file_source([file], options) for file in files if file.format != "text")
        _check_groups(tables, options.group_by)
    return replace(file_source(files, options), chats=ChatReading(from_arrow=files[0].format == "parquet"))


def find_input_files(
    paths: Sequence[PathLike], format: str | None, exclude: Sequence[PathLike]
) -> list[InputFile]:
    return list(chain.from_iterable(_find_files_by_path(paths, format, exclude)))


def _find_files_by_path(
    paths: Sequence[PathLike], format: str | None, exclude: Sequence[PathLike]
) -> list[list[InputFile]]:
    if not paths:
        raise PplError(f"There is no input. Give files, - for standard input, or {option('dataset')}.")
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise PplError("Each path must be a string or a Path. For a list of them, write read(*paths).")
    if paths.count("-") > 1:
        raise PplError("Standard input can be read only once. Give - once.")
    if format is not None and (format := format.lower()) not in READERS:
        raise PplError(f"{option('format')} must be one of {', '.join(READERS)}, not {format!r}.")
    excluded = [user_path(path).resolve() for path in exclude]
    return [find_files(path, format, excluded) for path in drop_indexes(paths)]


def _refuse(reason: str, **values: object) -> None:
    """Refuses the first of these options that was given."""
    for name, value in values.items():
        if value is not None and value is not False:
            raise PplError(f"{option(name)} {reason}")


def _check_options(options: ReadOptions, join: bool, last_turn: bool) -> None:
    prompts = {"prompt_field": options.prompt_field, "prompt": options.prompt}
    if options.prompt is not None:
        _refuse(f"and {option('prompt')} both give the prompt. Give one.", prompt_field=options.prompt_field)
    if join:
        reason = f"scores part of each row, so rows cannot be joined. Leave out {option('join')}."
        _refuse(reason, **prompts, chat=options.chat)
    if not options.chat:
        _refuse(f"chooses among a chat's turns. Add {option('chat', True)}.", last_turn=last_turn)
    if options.field in {name for _, name in options.prompt_parts if name}:
        _refuse(
            f"and {option('field')} name the same field. Give {option('field')} the completion's.", **prompts
        )
    if options.chat and not options.choices:
        _refuse(f"does not apply to {option('chat', True)}. Leave it out.", separator=options.separator)
    if not (options.prompt_parts or options.choices or options.join_by):
        reason = f"goes after a prompt. Name one with {option('prompt_field')} or {option('prompt')}."
        _refuse(reason, separator=options.separator)
    if options.answers_from not in (None, 0, 1):
        raise PplError(f"{option('answers_from')} must be 0 or 1, not {options.answers_from!r}.")
    if options.quotes not in (None, "parse", "text"):
        raise PplError(f"{option('quotes')} must be parse or text, not {options.quotes!r}.")
    try:
        io.TextIOWrapper(io.BytesIO(), options.encoding)
    except LookupError:
        raise PplError(
            f"{option('encoding', options.encoding)} is not a text encoding. "
            "Use a name such as utf-8, utf-16 or cp1252."
        ) from None


def _check_formats(files: list[InputFile], options: ReadOptions) -> None:
    texts = [file for file in files if file.format == "text"]
    first = f"{files[0].name} is read as {files[0].format}"
    if not any(file.format in ("csv", "tsv") for file in files):
        _refuse(f"is for CSV and TSV files, and {first}. Leave it out.", quotes=options.quotes)
    if not texts:
        _refuse(
            f"is for text files, and {first}, where each row is a document. Leave it out.",
            lines=options.lines,
        )
        return
    remedy = f"Name its format with {option('format')}, such as jsonl or csv."
    if len(texts) < len(files):
        remedy = "To leave such files out, give a pattern that matches the tables alone."
    reason = f"needs rows with fields, and {texts[0].name} is read as plain text. {remedy}"
    _refuse(reason, prompt_field=options.prompt_field, prompt=options.prompt, chat=options.chat)
    _refuse(reason, choices=options.choices or None, join_by=options.join_by)
    if len(texts) == len(files):
        _refuse(reason, field=options.field, id_field=options.id_field)


def _check_texts_beside_tables(by_path: list[list[InputFile]]) -> None:
    """Refuse a text file among tables, where it is more often a note or a list of checksums than data."""
    if all(file.format == "text" for files in by_path for file in files):
        return
    for files in by_path:
        if name := next((file.name for file in files if file.format == "text"), None):
            # A shell turns shards/* into the name of each file, so a README may come by name too.
            is_a_note = any(pattern.fullmatch(Path(name).name) for pattern in (ABOUT_THE_DATA, _CHECKSUMS))
            if is_a_note or any(file.format != "text" for file in files):
                raise PplError(
                    f"{name} is plain text beside tables, and may not be part of the corpus. To leave it out, give "
                    "a pattern that matches the tables alone. To score it too, "
                    f"{'rename it and ' if is_a_note else ''}give it as a path of its own. "
                    f"To score every file as plain text, use {option('format', 'text')}."
                )
    first = next((file for files in by_path for file in files if file.format == "text"), None)
    if first:
        warn(f"{first.name} is scored as plain text, beside tables.")


def _check_groups(sources: Iterable[Source], fields: Sequence[str]) -> None:
    """Refuse a field of `group_by` that all files lack at their start. Some rows or files may lack it."""
    missing = {at: name for at, name in enumerate(fields) if name != FILE}
    rows = (row for source in sources for row in islice(source.rows(), _ROWS_SEARCHED))
    with without_warnings():
        while missing and (row := next(rows, None)):
            missing = {at: name for at, name in missing.items() if not (row.groups and row.groups[at])}
    if name := next(iter(missing.values()), None):
        raise PplError(
            f'No row has a value in "{name}", among the first {_ROWS_SEARCHED:,} of each file. Give '
            f"{option('group_by')} a field, a nested one such as meta.lang, or {FILE}."
        )


def _check_start(files: list[InputFile], options: ReadOptions) -> None:
    """Checks sizes and the first row, where a wrong field or encoding nearly always shows."""
    whole_texts = [] if options.lines else [file for file in files if file.format == "text"]
    for file in whole_texts:
        if not file.compressed and (file.size or 0) > limits.TEXT_FILE_BYTES:
            raise PplError(f"{file.name}: {limits.text_file_too_large_error()}")
    if files[0].size is None:
        return
    if files[0] in whole_texts[:1]:
        with files[0].open() as opened:
            if not find_binary_error(opened, options.encoding):
                check_start(opened, options)
        return
    # Warnings are left to the pass that scores the rows.
    with without_warnings():
        row = next(file_source(files[:1], options).rows(), None)
    if row and isinstance(row.content, BadRowError):
        raise BadRowError(f"{row.where}: {row.content}")
