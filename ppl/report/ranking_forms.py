"""A leaderboard as plain text, Markdown and CSV. In each, a model's name stays text."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from ppl.analysis.leaderboard_rows import LeaderboardRow
from ppl.report.characters import printable, spreadsheet_text
from ppl.report.ranking_tables import notes, tables
from ppl.report.wording import scored_documents
from ppl.results import Result

_INTERVALS = ("ratio_interval", "kl_interval")
_PERCENTILES = ("50", "90", "99", "99.9", "100")


def as_text(board_rows: Sequence[LeaderboardRow], base: Result) -> str:
    blocks = ["\n".join([table.title, *table.aligned()]) for table in tables(board_rows)]
    return "\n\n".join([*blocks, "\n".join([*notes(board_rows), f"{_extent(base)} {base.signature}"])])


def _extent(base: Result) -> str:
    return f"{base.tokens:,} tokens scored in {scored_documents(base)}:"


def as_markdown(board_rows: Sequence[LeaderboardRow], base: Result) -> str:
    blocks = []
    for table in tables(board_rows):
        rule = ["---"] * table.names + ["---:"] * (len(table.header) - table.names)
        rows = [map(_escaped, table.header), rule, *(map(_escaped, row) for row in table.rows)]
        blocks += [f"**{_escaped(table.title)}**", "\n".join(f"| {' | '.join(row)} |" for row in rows)]
    # A note starts with a name, which must not begin a list or a heading.
    blocks += [re.sub(r"^( *\d*)([-+.)=])", r"\1\\\2", _escaped(note.strip())) for note in notes(board_rows)]
    return "\n\n".join([*blocks, f"{_extent(base)} `{base.signature}`"]) + "\n"


def _escaped(text: str) -> str:
    """Marks, links, tags, formulas and emoji codes. An underscore inside a word, as in Q4_K_M, is none of them."""
    marks = r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    return re.sub(marks, r"\\\g<0>", text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def as_csv(board_rows: Sequence[LeaderboardRow]) -> str:
    """A row for each model, at full precision. With groups, a row for each model in each group follows."""
    records = [_flat(each) for each in board_rows]
    in_groups = [
        _flat(LeaderboardRow(each.model, group.other, group)) | {"field": field, "group": value}
        for each in board_rows
        for field, groups in ((each.comparison and each.comparison.groups) or {}).items()
        for value, group in groups.items()
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list((in_groups or records)[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(
        {name: _cell(name, value) for name, value in each.items()} for each in records + in_groups
    )
    return text.getvalue()


def _flat(board_row: LeaderboardRow) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for name, value in board_row.to_dict().items():
        if name in _INTERVALS:
            stem = name.removesuffix("interval")
            record[stem + "low"], record[stem + "high"] = value or (None, None)
        elif name == "kl_percentiles":
            record |= {f"kl_p{percent}": (value or {}).get(percent) for percent in _PERCENTILES}
        else:
            record[name] = " ".join(value) if name == "warnings" else value
    return record


def _cell(name: str, value: Any) -> Any:
    is_users = name in ("model", "error", "warnings", "field", "group") and value is not None
    return spreadsheet_text(printable(value)) if is_users else value
