"""A leaderboard as one self-contained HTML page."""

from collections.abc import Sequence

from ppl.analysis.leaderboard_rows import LeaderboardRow
from ppl.report.ranking_charts import charts
from ppl.report.ranking_tables import notes, tables
from ppl.report.rendering import environment
from ppl.results import Result


def as_page(board_rows: Sequence[LeaderboardRow], base: Result) -> bytes:
    template = environment().get_template("ranking.html")
    return template.render(
        results=[base],
        comparison=None,
        count=len(board_rows) - 1,
        plots=list(charts(board_rows)),
        tables=list(tables(board_rows)),
        notes=list(notes(board_rows)),
    ).encode()
