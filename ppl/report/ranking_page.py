"""A leaderboard as one self-contained HTML page."""

from collections.abc import Sequence

from ppl.analysis.standings import Standing
from ppl.report.ranking_charts import charts
from ppl.report.ranking_tables import notes, tables
from ppl.report.rendering import environment
from ppl.results import Result


def as_page(standings: Sequence[Standing], base: Result) -> bytes:
    template = environment().get_template("ranking.html")
    return template.render(
        results=[base],
        comparison=None,
        count=len(standings) - 1,
        plots=list(charts(standings)),
        tables=list(tables(standings)),
        notes=list(notes(standings)),
    ).encode()
