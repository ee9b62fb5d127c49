"""A run's figures taken apart: by group of documents, and by the length of a token's context."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ppl.analysis.collector import Collector, Scored
from ppl.analysis.totals import Evaluation, Totals
from ppl.core.intervals import BLOCK_BYTES
from ppl.results import PositionBin
from ppl.scoring.token_table import TokenTable
from ppl.scoring.window_table import Counts

_FOR_TOTALS = ("nll", "squares", "kl", "argmax", "tokens", "bytes")
# The longest context in each bin: 1 to 8, 10, 12, 14, 16, 20 and so on, four to each doubling.
_LAST_CONTEXTS = np.unique([1, 2, 3, *(step << power for power in range(40) for step in (4, 5, 6, 7))])


class Groups(Collector):
    """Each group's totals. Its tokens get the blocks that they would lie in if the group were the whole corpus."""

    def __init__(self) -> None:
        # By the numbers of the group and the model.
        self._totals: dict[tuple[int, int], Totals] = defaultdict(Totals)

    def add_counts(self, models: range, by_group: Mapping[int, Counts]) -> None:
        for group, counts in by_group.items():
            for model in models:
                self._totals[group, model] += Totals(counts)

    def add(self, scored: Scored) -> None:
        scores = scored.scores
        owners = np.searchsorted([each.index for each in scored.chunk.documents], scores["document"])
        columns = {name: scores[name] for name in _FOR_TOTALS if name in scores}
        for grouping in scored.chunk.groupings:
            blocks = (grouping.starts[owners] + scores["offset"]) // BLOCK_BYTES
            regrouped = TokenTable(columns | {"block": blocks, "document": grouping.indices[owners]})
            for group, rows in grouping.split(owners):
                own = regrouped.take(rows)
                for at, model in enumerate(scored.models):
                    self._totals[group, model] += Totals.of(own, at, Counts())

    def merge(self, other: "Groups") -> None:
        for key, totals in other._totals.items():
            self._totals[key] += totals

    def added_to(self, evaluation: Evaluation) -> Evaluation:
        """A group in which nothing was scored has no result, and is left out."""
        groups: dict[str, dict[str, Evaluation]] = {field: {} for field in evaluation.corpus.groups}
        for field, tallies in evaluation.corpus.groups.items():
            for value, tally in sorted(tallies.items()):
                totals = [self._totals[tally.number, model] for model in range(len(evaluation.totals))]
                if all(each.tokens for each in totals):
                    groups[field][value] = Evaluation(tally, evaluation.runs, totals)
        return replace(evaluation, groups=groups)


class Positions(Collector):
    """Each model's loss, by how many tokens it had read."""

    def __init__(self, models: int) -> None:
        # Tokens and their loss, by model and bin.
        self._sums = np.zeros((models, 2, len(_LAST_CONTEXTS)))
        self._longest = np.zeros(models, int)

    def add(self, scored: Scored) -> None:
        contexts = scored.scores["context"]
        bins = np.searchsorted(_LAST_CONTEXTS, contexts)
        for model, scores in scored.by_model():
            self._sums[model] += [
                np.bincount(bins, scores[name], len(_LAST_CONTEXTS)) for name in ("tokens", "nll")
            ]
            self._longest[model] = max(self._longest[model], contexts.max())

    def merge(self, other: "Positions") -> None:
        self._sums += other._sums
        self._longest = np.maximum(self._longest, other._longest)

    def added_to(self, evaluation: Evaluation) -> Evaluation:
        firsts = np.concatenate([[0], _LAST_CONTEXTS[:-1]]) + 1
        by_model = [
            tuple(
                PositionBin(int(first), int(min(last, longest)), int(tokens), float(nll))
                for first, last, tokens, nll in zip(firsts, _LAST_CONTEXTS, *sums, strict=True)
                if tokens
            )
            for sums, longest in zip(self._sums, self._longest, strict=True)
        ]
        return replace(evaluation, by_position=by_model)
