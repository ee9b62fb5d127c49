"""A chunk's token ids and windows, and which of the windows this process scores."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ppl.errors import option
from ppl.inputs.chunks import Chunk
from ppl.inputs.documents import Document
from ppl.inputs.ledger import Group
from ppl.scoring.counts import Counts
from ppl.scoring.division import RankSlice
from ppl.scoring.run import Run
from ppl.scoring.window_table import WindowTable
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
    # The bytes that they stand for in the progress bar.
    size: float
    # The counts of the whole chunk, so the beginning of a long text has none.
    counts: Counts | None = None
    # The counts of the documents that begin in the slice: of all, and of each group among them.
    own_counts: Mapping[Group, Counts] = field(default_factory=dict)

    @property
    def chunk(self) -> Chunk:
        return self.slice.chunk


def tokenize_slice(run: Run, slice: RankSlice, needs_whole_chunks: bool) -> Iterator[Windows]:
    """Tokenize this process's slice of a chunk. A long text comes in steps, so that scoring starts early."""
    chunk, rules = slice.chunk, run.rules
    starts_early = not (needs_whole_chunks or any(engine.needs_whole_chunks for engine in run.engines))

    def windows(table: WindowTable, first: int, stop: int, size: int) -> Windows:
        _prepare_engines(run, chunk, table)
        own = np.arange(first, stop)
        if not slice.is_whole:
            beginnings = table.beginnings()[own]
            own = own[(slice.start <= beginnings) & (beginnings < slice.stop)]
        return Windows(slice, table, own, own, slice.size * size / (chunk.size + len(chunk.documents)))

    first_window = first_byte = 0
    for tokenized, is_whole in tokenize_gradually(chunk.documents, run.tokenizer, rules):
        if not is_whole and starts_early and len(tokenized[-1].ids) > 2 * rules.window:
            table = WindowTable(tokenized, rules, chunk.whole)
            stop_window, stop_byte = table.settled()
            yield windows(table, first_window, stop_window, stop_byte - first_byte)
            first_window, first_byte = stop_window, stop_byte
    table = WindowTable(tokenized, rules, chunk.whole)
    counted, own_counts = np.arange(slice.counted.start, slice.counted.stop), {}
    for grouping in (chunk.whole, *chunk.groupings.values()):
        for group, members in grouping.split(counted):
            is_all = len(members) == len(tokenized)
            own = table if is_all else WindowTable([tokenized[at] for at in counted[members]], rules)
            own_counts[group] = with_documents(own.counts, own.documents)
    rest = windows(table, first_window, len(table), chunk.size - first_byte)
    yield replace(rest, counts=table.counts, own_counts=own_counts)


def with_documents(counts: Counts, documents: list[Document]) -> Counts:
    return replace(counts, documents=len(documents), empty_documents=sum(not each.size for each in documents))


def _prepare_engines(run: Run, chunk: Chunk, table: WindowTable) -> None:
    """Check the ids now. Once the chunk's digest is saved, a corrected file would no longer match it."""
    for engine in run.engines:
        table.check_ids(engine.info.input_vocabulary, engine.head.width)
        # A reference's window for chats may be too long for the model that is compared with it.
        if (longest := int(table.lengths.max(initial=0))) > run.rules.window:
            engine.check_length(longest, "A chat or a completion", option("window"))
        engine.prepare_chunk(chunk.number, table.digest, len(table))
