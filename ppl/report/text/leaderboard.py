"""A leaderboard as plain text, Markdown and CSV. In each, a model's name stays text."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from ppl.analysis.leaderboard_rows import LeaderboardRow
from ppl.report.characters import escape_formula, make_printable
from ppl.report.notation import describe_documents
from ppl.report.tables import list_leaderboard_notes, list_leaderboard_warnings, tabulate_leaderboard
from ppl.results.corpus import Result

_INTERVALS = ("ratio_interval", "kl_interval")
_PERCENTILES = ("50", "90", "99", "99.9", "100")


def format_text(board: Sequence[LeaderboardRow], base: Result) -> str:
    blocks = map(str, tabulate_leaderboard(board))
    notes = [*_list_notes(board, base), f"{_describe_extent(base)} {base.signature}"]
    return "\n\n".join([*blocks, "\n".join(notes)])


def _list_notes(board: Sequence[LeaderboardRow], base: Result) -> list[str]:
    return [
        *list_leaderboard_notes(board),
        *([f"Fields read: {make_printable(base.fields_in_words)}"] if base.fields else []),
        *(f"Warning: {each}" for each in list_leaderboard_warnings(board)),
    ]


def _describe_extent(base: Result) -> str:
    return f"{base.tokens:,} tokens scored in {describe_documents(base)}:"


def format_markdown(board: Sequence[LeaderboardRow], base: Result) -> str:
    blocks = []
    for table in tabulate_leaderboard(board):
        rule = ["---"] * table.names + ["---:"] * (len(table.header) - table.names)
        rows = [map(_escape, table.header), rule, *(map(_escape, row) for row in table.rows)]
        blocks += [f"**{_escape(table.title)}**", "\n".join(f"| {' | '.join(row)} |" for row in rows)]
    for note in _list_notes(board, base):
        # A note starts with a name, which must not begin a list or a heading.
        blocks.append(re.sub(r"^( *\d*)([-+.)=])", r"\1\\\2", _escape(note.strip())))
    return "\n\n".join([*blocks, f"{_describe_extent(base)} `{base.signature}`"]) + "\n"


def _escape(text: str) -> str:
    """Escape Markdown's marks, links, tags, formulas and emoji codes, but not the underscores of Q4_K_M."""
    marks = r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    return re.sub(marks, r"\\\g<0>", text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def format_csv(board: Sequence[LeaderboardRow]) -> str:
    """A row for each model, at full precision. With groups, a row for each model in each group follows."""
    records = [_flatten(each) for each in board]
    in_groups = [
        _flatten(LeaderboardRow(each.model, group.other, group)) | {"field": field, "group": value}
        for each in board
        for field, groups in ((each.comparison and each.comparison.groups) or {}).items()
        for value, group in groups.items()
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list((in_groups or records)[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(
        {name: _escape_cell(name, value) for name, value in each.items()} for each in records + in_groups
    )
    return text.getvalue()


def _flatten(row: LeaderboardRow) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for name, value in row.to_dict().items():
        if name in _INTERVALS:
            stem = name.removesuffix("interval")
            record[stem + "low"], record[stem + "high"] = value or (None, None)
        elif name == "kl_percentiles":
            record |= {f"kl_p{percent}": (value or {}).get(percent) for percent in _PERCENTILES}
        else:
            record[name] = " ".join(value) if name == "warnings" else value
    return record


def _escape_cell(name: str, value: Any) -> Any:
    is_users = name in ("model", "error", "warnings", "field", "group") and value is not None
    return escape_formula(make_printable(value)) if is_users else value
