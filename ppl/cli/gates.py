"""Limits that turn a comparison into a check for CI."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from typer import Exit

from ppl.cli.flags import get_given
from ppl.cli.messages import say
from ppl.core.options import Flag
from ppl.errors import PplError, option
from ppl.results.comparison import Comparison

_STATUS_OF_EXCESS = 3
_gate = partial(Flag, section="Gate")


@dataclass(frozen=True)
class GateFlags:
    """The most that a model may differ from the base."""

    max_ratio: Annotated[float | None, _gate("Exit with status 3 above this ratio of perplexities.")] = None
    max_kl: Annotated[float | None, _gate("Exit with status 3 above this mean KL.")] = None

    def check_limits(self) -> None:
        for name, limit in get_given(self).items():
            if not 0 <= limit < math.inf:
                raise PplError(f"{option(name)} must be a finite number, 0 or more, not {limit}.")

    def enforce(self, comparisons: Iterable[Comparison]) -> None:
        """Exit if a model is above a limit. One that has no KL does not pass a limit on it."""
        comparisons = list(comparisons)
        excesses = [excess for comparison in comparisons for excess in self._find_excesses(comparison)]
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

    def _find_excesses(self, comparison: Comparison) -> Iterator[str]:
        if comparison.has_other_ids and get_given(self):
            yield f"{comparison.other.model} fails the gate, since its own tokenizer gives other ids than the base's."
        scores = {"max_ratio": ("ratio", comparison.ratio), "max_kl": ("mean KL", comparison.kl)}
        for name, limit in get_given(self).items():
            label, score = scores[name]
            # Written so that NaN, the ratio of two infinite perplexities, fails too.
            if score is not None and not score <= limit:
                yield f"Above {option(name)} {limit:g}: {comparison.other.model} has a {label} of {score:.6g}."
