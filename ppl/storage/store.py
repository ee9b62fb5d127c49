"""Where a run's work goes. This base class keeps nothing, and serves a run that has no folder."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from ppl.inputs.chunks import Chunk
from ppl.inputs.corpus import Corpus
from ppl.results.comparison import Comparison
from ppl.results.corpus import Result
from ppl.scoring.division import RankSlice
from ppl.scoring.loop import Scoring
from ppl.scoring.processes import Processes
from ppl.scoring.run import Run
from ppl.scoring.token_table import TokenTable
from ppl.scoring.windows import Windows, tokenize_slice

if TYPE_CHECKING:
    from ppl.storage.saved_totals import SavedTotals

Outcome = Result | Comparison


class RunStore:
    """Opens, checkpoints and finishes the runs of one call."""

    # The columns of the token table that it saves, besides those that the accumulators need.
    needs: frozenset[str] = frozenset()

    @contextmanager
    def open(self, corpus: Corpus, processes: Processes) -> Iterator[Iterator[Chunk]]:
        """Gives the chunks of this process's shards, checked against what is saved."""
        corpus.divide(processes.rank, processes.world_size)
        yield corpus.chunks()

    def prepare(self, run: Run, needs: frozenset[str], rank_slice: RankSlice) -> Iterator[Windows]:
        """The windows of a slice, with those that are saved left out of `todo`."""
        # What is saved numbers windows through the whole chunk. Otherwise the rest need not be tokenized.
        if not any(engine.needs_whole_chunks for engine in run.engines):
            rank_slice = rank_slice.narrowed()
        return tokenize_slice(run, rank_slice, needs_whole_chunks=False)

    def resume(self, run: Run, windows: Windows, score: Scoring) -> Iterator[TokenTable]:
        """The tokens of the saved windows, and then those of the others, which are saved as they are scored."""
        return score(windows)

    def save_metrics(self, run: Run, chunks: Sequence[Chunk], metrics: Mapping[str, np.ndarray]) -> None:
        """Save `metrics`, which has a row for each document of these chunks and a column for each model."""

    def has_outcome(self, by_position: bool) -> bool:
        """Whether a complete run is saved, with the breakdowns that this call asks for."""
        return False

    def read_outcome(self) -> Outcome:
        """Read the saved result or comparison. It must exist, and the corpus must have been read to its end."""
        raise NotImplementedError

    def finish(self, outcome: Outcome, totals: "SavedTotals | None" = None) -> None:
        """Make the run complete. With its `totals`, it can be merged with others."""
