"""One model's sums as totals.parquet holds them, and the sums of several such runs together."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, replace
from typing import Any

import numpy as np

from ppl.analysis.positions import add_bins
from ppl.analysis.sums import CorpusSums, ModelFacts, Sums
from ppl.analysis.totals import Totals
from ppl.core.arrays import group_places
from ppl.core.intervals import FILE_SHIFT, BlockSums
from ppl.core.protocols import Rules
from ppl.inputs.ledger import Group, Ledger, Tally
from ppl.results.corpus import Result
from ppl.scoring.counts import Counts
from ppl.storage.saved_totals import SavedTotals

Columns = Mapping[str, np.ndarray]
_SCALARS = ("nll", "squares", "tokens", "bytes")


def save_totals(totals: Totals, result: Result) -> SavedTotals:
    """The whole run's record, with this process's rows."""
    # Those that follow from the sums are given anew after a merge.
    derived = set(totals.warnings())
    warnings = [warning for warning in result.warnings if warning not in derived]
    return SavedTotals(_make_record(totals, warnings, totals.corpus.is_by_file), lambda: _list_rows(totals))


def _make_record(sums: CorpusSums, warnings: Sequence[str], is_by_file: bool) -> dict[str, Any]:
    groups = [
        {
            "group": group,
            "files": [[file, *astuple(tally)] for file, tally in sums.ledger.files(group).items()],
            "counts": asdict(sums.counts[group]),
            "sums": {name: getattr(sums.sums(0, group), name) for name in _SCALARS},
        }
        for group in sorted(sums.ledger.tallies)
    ]
    about = {"facts": asdict(sums.facts[0]), "warnings": warnings, "is_by_file": is_by_file}
    return about | {"group_by": list(sums.ledger.values), "groups": groups}


def _list_rows(totals: Totals) -> Iterator[Columns]:
    for number, group in enumerate(sorted(totals.ledger.tallies)):
        own = totals.unplaced[group, 0]
        for by_document, sums in ((False, own.blocks), (True, own.documents)):
            for keys, values in sums.list_rows():
                about = {"group": np.full(len(keys), number), "by_document": np.full(len(keys), by_document)}
                yield about | dict(zip(("key", "nll", "tokens", "bytes"), (keys, *values), strict=True))


def read_ledger(record: Mapping[str, Any], numbers: np.ndarray | None = None) -> Ledger:
    """A record's ledger, with its files renumbered if there are `numbers`."""
    ledger = Ledger(record["group_by"])
    for each in record["groups"]:
        for file, *tally in each["files"]:
            ledger.enter(tuple(each["group"]), file if numbers is None else int(numbers[file]), Tally(*tally))
    return ledger


class MergedSums(CorpusSums):
    """The sums of several runs. `numbers` has, for each run, the number that each of its files has in the whole."""

    def __init__(self, rules: Rules, saved: Sequence[SavedTotals], numbers: Sequence[np.ndarray]) -> None:
        self._saved, self._numbers = saved, numbers
        records = [each.record for each in saved]
        # A run knows its tokenizer only if it had text, its template only if it had chats, and so on.
        facts = next((it["facts"] for it in records if it["facts"]["tokenizer"]), records[0]["facts"]).copy()
        for name in ("prefix", "chats"):
            facts[name] = next((it["facts"][name] for it in records if it["facts"][name] is not None), None)
        super().__init__(rules, Ledger(records[0]["group_by"]), [ModelFacts(**facts)])
        for record, own in zip(records, numbers, strict=True):
            self.ledger.merge(read_ledger(record, own))
        self._groups = sorted(self.ledger.tallies)
        self._other_warnings = list(dict.fromkeys(it for record in records for it in record["warnings"]))
        self._place_rows()
        for each in (each for record in records for each in record["groups"]):
            self.counts[tuple(each["group"])] += Counts(**each["counts"])
            self.by_model[tuple(each["group"]), 0] += Sums(**each["sums"])

    def _place_rows(self) -> None:
        firsts = {
            (group, by_document): self.ledger.firsts("indices" if by_document else "blocks", group)
            for group in self._groups
            for by_document in (False, True)
        }
        for rows in self._list_rows():
            for kind, own in group_places(2 * rows["group"] + rows["by_document"]):
                group, by_document, unplaced = self._groups[kind // 2], bool(kind % 2), BlockSums()
                unplaced.add(*(rows[name][own] for name in ("key", "nll", "tokens", "bytes")))
                sums = self.sums(0, group).documents if by_document else self.sums(0, group).blocks
                sums += unplaced.placed(firsts[group, by_document])

    def _list_rows(self) -> Iterator[Columns]:
        places: dict[Group, int] = {group: number for number, group in enumerate(self._groups)}
        for saved, numbers in zip(self._saved, self._numbers, strict=True):
            groups = np.array([places[tuple(each["group"])] for each in saved.record["groups"]])
            for rows in saved.rows():
                files, within = np.divmod(rows["key"], 1 << FILE_SHIFT)
                yield {**rows, "group": groups[rows["group"]], "key": (numbers[files] << FILE_SHIFT) + within}

    def save(self) -> SavedTotals:
        record = _make_record(self, self._other_warnings, self._saved[0].record["is_by_file"])
        return SavedTotals(record, self._list_rows)

    def merge_results(self, results: Sequence[Result]) -> Result:
        """The result of the whole. `results` are the runs' own, which hold their breakdowns by position."""
        bins = [result.by_position for result in results if result.by_position is not None]
        whole = replace(self.result(), by_position=add_bins(bins) if bins else None)
        return whole.with_warnings((*self._other_warnings, *self.warnings()))
