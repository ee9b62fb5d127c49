"""What ranking many models against one base returns."""

from dataclasses import dataclass
from typing import Any

from ppl.analysis.leaderboard_rows import LeaderboardRow
from ppl.report.text.leaderboard import format_csv, format_markdown, format_text
from ppl.results.comparison import Comparison
from ppl.results.corpus import Result


@dataclass(frozen=True)
class Leaderboard:
    """Models against one base, on one text. Printing it gives its tables."""

    base: Result
    # One for each other model, in the order given. A model that failed has None, and its error is in `rows`.
    comparisons: list[Comparison | None]
    # All the models and the base, best first.
    rows: tuple[LeaderboardRow, ...]

    @property
    def failures(self) -> dict[str, str]:
        """The error of each model that could not be scored, by its name."""
        return {row.model: row.error for row in self.rows if row.error is not None}

    def to_dict(self) -> dict[str, Any]:
        """Every field and metric, ready for strict JSON."""
        return {
            "rows": [row.to_dict() for row in self.rows],
            "base": self.base.to_dict(),
            "comparisons": [each and each.to_dict() for each in self.comparisons],
        }

    def to_markdown(self) -> str:
        """Tables for a model card, with the signature."""
        return format_markdown(self.rows, self.base)

    def to_csv(self) -> str:
        return format_csv(self.rows)

    def __repr__(self) -> str:
        return format_text(self.rows, self.base)
