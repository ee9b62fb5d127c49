"""Limits that turn a comparison into a check for CI."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from typer import Exit, Option

from ppl.cli.flags import given, spelled
from ppl.cli.messages import say
from ppl.comparison import Comparison
from ppl.errors import PplError

_STATUS_OF_EXCESS = 3
_gate = partial(Option, rich_help_panel="Gate", show_default=False)


@dataclass(frozen=True)
class GateFlags:
    """The most that a model may differ from the base."""

    max_ratio: Annotated[
        float | None, _gate(help="Exit with status 3 if a model's perplexity over the base's is above this.")
    ] = None
    max_kl: Annotated[float | None, _gate(help="Exit with status 3 if a model's mean KL is above this.")] = (
        None
    )

    def check_limits(self) -> None:
        for name, limit in given(self).items():
            if not 0 <= limit < math.inf:
                raise PplError(f"{spelled(name)} must be a finite number, 0 or more, not {limit}.")

    def enforce(self, comparisons: Iterable[Comparison]) -> None:
        """A model that has no KL does not pass a limit on it."""
        comparisons = list(comparisons)
        excesses = [excess for comparison in comparisons for excess in self._excesses(comparison)]
        for excess in excesses:
            say(excess)
        if excesses:
            raise Exit(_STATUS_OF_EXCESS)
        for comparison in comparisons:
            if self.max_kl is not None and comparison.kl is None:
                raise PplError(
                    f"--max-kl cannot be checked, since {comparison.other.model} has no KL from the base. That needs "
                    "one tokenizer, and the base as a model or as a saved reference with its text. Use --max-ratio."
                )

    def _excesses(self, comparison: Comparison) -> Iterator[str]:
        if comparison.has_other_ids and given(self):
            yield f"{comparison.other.model} fails the gate, since its own tokenizer gives other ids than the base's."
        figures = {"max_ratio": ("ratio", comparison.ratio), "max_kl": ("mean KL", comparison.kl)}
        for name, limit in given(self).items():
            label, figure = figures[name]
            # Written so that NaN, the ratio of two infinite perplexities, fails too.
            if figure is not None and not figure <= limit:
                yield f"Above {spelled(name)} {limit:g}: {comparison.other.model} has a {label} of {figure:.6g}."
