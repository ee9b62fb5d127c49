"""A leaderboard as plain text, Markdown and CSV. In each, a model's name stays text."""

import csv
import io
import re
from typing import Any

from ppl.analysis.leaderboard_rows import LeaderboardRow, Ranking
from ppl.core.signature import signature_fields
from ppl.report.characters import escape_formula, make_printable
from ppl.report.leaderboard_tables import list_groups, tabulate_leaderboard
from ppl.report.notation import describe_documents, format_count
from ppl.report.public_names import remove_paths, shorten_paths
from ppl.report.tables import shorten_group_name
from ppl.report.verdict import list_notes, list_warnings, state_verdict
from ppl.results.comparison import MAIN_PERCENTILES
from ppl.version import __version__

_INTERVALS = ("ratio_interval", "kl_interval")
# The last release that did not record its version.
_UNRECORDED_VERSION = "0.2.0 or earlier"


def format_text(board: Ranking) -> str:
    ranking, *others = map(str, tabulate_leaderboard(board))
    notes = [*_list_remarks(board), f"{_describe_extent(board)}: {state_signature(board)}"]
    return "\n\n".join(filter(None, [ranking, "\n".join(state_verdict(board)), *others, "\n".join(notes)]))


def _list_remarks(board: Ranking, with_errors: bool = True) -> list[str]:
    fields = [f"Fields read: {make_printable(board.base.fields_in_words)}"] if board.base.fields else []
    return [*list_notes(board, with_errors), *fields, *(f"Warning: {each}" for each in list_warnings(board))]


def _describe_extent(board: Ranking) -> str:
    text = "" if board.text is None else f" of {make_printable(board.text)}"
    turns, skipped = "the last assistant turn of " * board.last_turn, board.base.skipped_rows
    words = f"{board.base.tokens:,} tokens{text} scored in {turns}{describe_documents(board.base)}"
    return words + f", with {format_count(skipped, 'bad row')} skipped" * (skipped > 0)


def state_signature(board: Ranking) -> str:
    """The base's signature, without its dtype unless every row ran in that."""
    is_shared = len({row.dtype for row in board.rows if row.result}) == 1
    return board.base.signature if is_shared else re.sub(r" dtype=\S+", "", board.base.signature)


def format_markdown(board: Ranking) -> str:
    names = _choose_public_names(board)

    def format_paragraph(words: str) -> str:
        # It may start with a name, which must not begin a list or a heading.
        return re.sub(
            r"^( *\d*)([-+.)=])",
            r"\1\\\2",
            _escape(remove_paths(words, names, board.private_folders).strip()),
        )

    def format_cell(cell: str) -> str:
        name, role = re.fullmatch(r"(.*?)( \(base\)| \(noise floor\)|)", cell).groups()  # type: ignore[union-attr]
        return _escape(names.get(name, name) + role)

    blocks = []
    for table in tabulate_leaderboard(board, with_dtypes=True):
        rule = ["---"] * table.names + ["---:"] * (len(table.header) - table.names)
        rows = [map(_escape, table.header), rule, *(map(format_cell, row) for row in table.rows)]
        blocks += [f"**{_escape(table.title)}**", "\n".join(f"| {' | '.join(row)} |" for row in rows)]
    blocks.insert(2, format_paragraph(" ".join(state_verdict(board))))
    blocks += map(format_paragraph, _list_remarks(board, with_errors=False))
    method = f"{_escape(_describe_method(board))} Signature: `{state_signature(board)}`"
    return "\n\n".join(filter(None, [*blocks, method])) + "\n"


def _choose_public_names(board: Ranking) -> dict[str, str]:
    """What a card calls each model and each file, by its name in the other forms."""
    models = {row.model: row.model for row in board.rows}
    models |= shorten_paths([row.model for row in board.rows if row.is_local])
    files = shorten_paths((board.base.groups or {}).get("file", ()))
    return {make_printable(name): make_printable(short) for name, short in models.items()} | {
        shorten_group_name(name): shorten_group_name(short) for name, short in files.items()
    }


def _describe_method(board: Ranking) -> str:
    fields = signature_fields(board.base.signature)
    versions = dict.fromkeys(row.version or _UNRECORDED_VERSION for row in board.rows if row.comparison)
    sentences = [
        f"{_describe_extent(board)}, under the {fields['protocol']} protocol with a window of {fields['window']}.",
        "The ratio is a model's perplexity over the base's.",
    ]
    if any(row.comparison and row.kl is not None for row in board.rows):
        sentences.append("KL is KL(base ‖ model) over the whole vocabulary, in nats.")
    return " ".join([*sentences, f"Measured with fused-ppl {' and '.join(versions) or __version__}."])


def _escape(text: str) -> str:
    """Escape Markdown's marks, links, tags, formulas and emoji codes, but not the underscores of Q4_K_M."""
    marks = r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    return re.sub(marks, r"\\\g<0>", text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def format_csv(board: Ranking) -> str:
    """A row for each model, at full precision. With groups, a row for each model in each group follows."""
    records = [_flatten(each) for each in board.rows]
    in_groups = [
        _flatten(group) | {"field": field, "group": value}
        for row in board.rows
        for field in board.base.groups or ()
        for value, group in list_groups(row, field).items()
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, [*(in_groups or records)[0], "fields"], lineterminator="\n")
    writer.writeheader()
    whole = (each | {"fields": board.base.fields_in_words} for each in records + in_groups)
    writer.writerows({name: _escape_cell(name, value) for name, value in each.items()} for each in whole)
    return text.getvalue()


def _flatten(row: LeaderboardRow) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for name, value in row.to_dict().items():
        if name in _INTERVALS:
            stem = name.removesuffix("interval")
            record[stem + "low"], record[stem + "high"] = value or (None, None)
        elif name == "kl_percentiles":
            record |= {f"kl_p{percent}": (value or {}).get(percent) for percent in MAIN_PERCENTILES}
        else:
            record[name] = " ".join(map(str, value)) if isinstance(value, list) else value
    return record


def _escape_cell(name: str, value: Any) -> Any:
    is_users = (
        name in ("model", "error", "warnings", "quantization", "field", "group", "fields")
        and value is not None
    )
    return escape_formula(make_printable(value)) if is_users else value
