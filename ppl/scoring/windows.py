"""A chunk's token ids and windows, and which of the windows this process scores."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ppl.errors import option
from ppl.inputs.corpus import Chunk
from ppl.scoring.division import RankSlice
from ppl.scoring.run import Run
from ppl.scoring.window_table import Counts, WindowTable
from ppl.tokenizing.ids import tokenize_gradually


@dataclass(frozen=True)
class Windows:
    """This process's work on one chunk, or on as much of a long text as is tokenized so far."""

    slice: RankSlice
    # None if all the chunk's work is saved, so that it was not tokenized.
    table: WindowTable | None
    # The numbers of this process's windows, and of those among them that are not saved yet.
    own: np.ndarray
    todo: np.ndarray
    # The part of the corpus's bytes that they stand for in the progress bar.
    size: float
    # These cover the whole chunk, so the beginning of a long text has none.
    counts: Counts | None = None
    group_counts: Mapping[int, Counts] = field(default_factory=dict)

    @property
    def chunk(self) -> Chunk:
        return self.slice.chunk


def tokenize_slice(run: Run, slice: RankSlice, needs_whole_chunks: bool) -> Iterator[Windows]:
    """Tokenize this process's slice of a chunk. A long text comes in steps, so that scoring starts early."""
    chunk, rules = slice.chunk, run.rules
    starts_early = not (needs_whole_chunks or any(engine.needs_whole_chunks for engine in run.engines))

    def windows(table: WindowTable, first: int, stop: int, size: int) -> Windows:
        _prepare_engines(run, chunk, table)
        own = slice.own(np.arange(first, stop))
        return Windows(slice, table, own, own, slice.size * size / max(chunk.size, 1))

    first_window = first_byte = 0
    for tokenized, is_whole in tokenize_gradually(chunk.documents, run.tokenizer, rules):
        if not is_whole and starts_early and len(tokenized[-1].ids) > 2 * rules.window:
            table = WindowTable(tokenized, rules, chunk.start)
            stop_window, stop_byte = table.settled()
            yield windows(table, first_window, stop_window, stop_byte - first_byte)
            first_window, first_byte = stop_window, stop_byte
    table = WindowTable(tokenized, rules, chunk.start)
    group_counts = {
        group: WindowTable([tokenized[at] for at in members], rules, 0).counts
        for grouping in (chunk.groupings if slice.is_owner else ())
        for group, members in grouping.split(np.arange(len(tokenized)))
    }
    rest = windows(table, first_window, len(table), chunk.size - first_byte)
    yield replace(rest, counts=table.counts, group_counts=group_counts)


def _prepare_engines(run: Run, chunk: Chunk, table: WindowTable) -> None:
    """Check the ids now. Once the chunk's digest is saved, a corrected file would no longer match it."""
    for engine in run.engines:
        table.check_ids(engine.info.input_vocabulary, engine.head.width)
        # A reference's window for chats may be too long for the model that is compared with it.
        if (longest := int(table.lengths.max(initial=0))) > run.rules.window:
            engine.check_length(longest, "A chat or a completion", option("window"))
        engine.prepare_chunk(chunk.number, table.digest, len(table))
