"""What ranking many models against one base returns."""

from dataclasses import dataclass
from typing import Any

from ppl.analysis.leaderboard_rows import Ranking
from ppl.report.text.leaderboard import format_csv, format_markdown, format_text
from ppl.report.verdict import state_verdict
from ppl.results.comparison import Comparison


@dataclass(frozen=True, repr=False)
class Leaderboard(Ranking):
    """Models against one base, on one text. Printing it gives its tables."""

    # One for each other model, in the order given. A model that failed has None, and its error is in `rows`.
    comparisons: list[Comparison | None]
    # How many of those, at the end, were not named but kept from earlier calls.
    kept: int = 0

    @property
    def failures(self) -> dict[str, str]:
        """The error of each model that could not be scored, by its name."""
        return {row.model: row.error for row in self.rows if row.error is not None}

    @property
    def verdict(self) -> str:
        return " ".join(state_verdict(self))

    def to_dict(self) -> dict[str, Any]:
        """Every field and metric, ready for strict JSON."""
        return {
            "rows": [row.to_dict() for row in self.rows],
            "rank_by": self.rank_by,
            "verdict": self.verdict,
            "ties": list(map(list, self.ties)),
            "text": self.text,
            "base": self.base.to_dict(),
            "comparisons": [each and each.to_dict() for each in self.comparisons],
            "noise_floor": self.noise_floor and self.noise_floor.to_dict(),
        }

    def to_markdown(self) -> str:
        """A section for a model card. It has no local path."""
        return format_markdown(self)

    def to_csv(self) -> str:
        return format_csv(self)

    def __repr__(self) -> str:
        return format_text(self)
