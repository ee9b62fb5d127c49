"""From the command's arguments to a source of rows."""

import io
import json
import re
import sys
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

from ppl.cli.flags import InputFlags, get_given
from ppl.core.paths import user_path
from ppl.errors import PplError, option
from ppl.inputs.readers.paths import MissingFileError
from ppl.inputs.reading import read
from ppl.inputs.rows import EncodedText, Row, Source, as_source, limit_rows, path_among

_SHOWN_CHARACTERS = 50_000
_SHOWN_ROWS = 200
_WEIGHTS = ("*.safetensors", "*.gguf", "pytorch_model*.bin", "adapter_model.bin")


def read_source(files: list[str] | None, flags: InputFlags, distributed: bool, **more: Any) -> Source:
    """The input that the arguments name. `more` has a verb's own keywords for `read`."""
    files = files or []
    if flags.text:
        return _read_typed_text(files, flags)
    for file in filter(_is_model, files):
        raise PplError(
            f'"{file}" is a model, where a text belongs. To rank several models against a base, use: '
            "ppl leaderboard BASE MODEL... -i FILE"
        )
    if not files and flags.dataset is None and not distributed and not sys.stdin.isatty():
        files = ["-"]
    if "-" in files and distributed:
        raise PplError("Processes cannot share standard input. Give a file.")
    settings = {name: value for name, value in asdict(flags).items() if name != "text"}
    settings |= {name: unescape(settings[name]) for name in ("prompt", "separator") if settings[name]}
    if flags.shard is not None:
        if not (numbers := re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", flags.shard)):
            raise PplError(
                f"--shard takes a job's number from 0 and the number of jobs, as in 3/8, not {flags.shard!r}."
            )
        settings["shard"] = int(numbers[1]), int(numbers[2])
    try:
        return read(*files, **settings, **more)
    except MissingFileError as error:
        if " " not in str(error).partition(": no such file")[0]:
            raise
        raise PplError(f"{error} If these are the words to score, give them with --text.") from None


def unescape(text: str) -> str:
    """Turn the escapes of a line break and a tab into those characters, which a shell leaves as typed."""
    return re.sub(r"\\[nt\\]", lambda escape: json.loads(f'"{escape[0]}"'), text)


def _is_model(name: str) -> bool:
    path = user_path(name)
    if not path.is_dir():
        return name.lower().endswith(".gguf")
    return any(next(path.glob(pattern), None) for pattern in _WEIGHTS)


def hold_short_input(source: Source) -> tuple[Source, list[Source]]:
    """An input that is short enough to print, held in memory: whole, and as one source for each document."""
    if source.shard:
        raise PplError("--show-tokens prints a whole short text. Leave out --shard.")
    rows = list(islice(source.rows(), _SHOWN_ROWS + 1))
    is_long = len(rows) > _SHOWN_ROWS or any(isinstance(row.content, EncodedText) for row in rows)
    if is_long or sum(len(str(row.content)) for row in rows) > _SHOWN_CHARACTERS:
        raise PplError(
            f"--show-tokens prints at most {_SHOWN_CHARACTERS:,} characters in {_SHOWN_ROWS} rows. "
            "Use --limit, or --html for a longer text."
        )

    def hold(held: list[Row]) -> Source:
        return replace(source, rows=held.__iter__)

    return hold(rows), [hold(rows)] if source.join else [hold([row]) for row in rows]


def _read_typed_text(files: list[str], flags: InputFlags) -> Source:
    if files or flags.dataset is not None:
        raise PplError("--text is an input of its own. Leave out the files and --dataset, or --text.")
    for name in get_given(flags).keys() - {"text", "lines", "join", "limit"}:
        raise PplError(f"{option(name)} is for files and data sets, not for --text. Leave it out.")
    texts = flags.text or []
    if path := path_among(texts):
        raise PplError(
            f'"{path}" names a file or a folder. To score what is in it, leave out --text. '
            "To score the name itself, give it on standard input."
        )
    if flags.lines:
        texts = [line.removesuffix("\n") for text in texts for line in io.StringIO(text, newline=None)]
    return replace(limit_rows(as_source(iter(texts)), flags.limit), join=flags.join)
