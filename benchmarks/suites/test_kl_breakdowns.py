"""What the statistics of the divergence cost, beside the comparison that they are part of."""

from unittest import mock

import pytest

import ppl
from benchmarks.suites.models import SMOLLM2, TINY_MODEL
from benchmarks.suites.quantized import Case, prepare
from benchmarks.support import names
from benchmarks.support.harness import Bench
from ppl.analysis.differences import Divergence
from ppl.analysis.positions import Positions


@pytest.mark.parametrize("contender", [names.AGAINST_REFERENCE, names.KL_STATISTICS])
@pytest.mark.sized("case", tiny=[Case(TINY_MODEL, 4, 64)], cpu=[Case(SMOLLM2, 2, 256)], gpu=[])
def test_kl_breakdowns(
    bench: Bench, tmp_path_factory: pytest.TempPathFactory, case: Case, contender: str
) -> None:
    """The accumulators are timed alone, on the job's own token tables, since 2% is within a job's noise."""
    work = prepare(case, tmp_path_factory.getbasetemp(), as_gguf=False)
    entry = case.entry(names.KL_BREAKDOWNS, contender, names.AGAINST_REFERENCE)

    def compare() -> ppl.Comparison:
        options = {"other_tokenizer": work.base.tokenizer, "by_position": True}
        return ppl.compare(work.reference, work.other, work.text, **options)

    if contender == names.AGAINST_REFERENCE:
        bench(entry, compare, lambda found: work.check(found.kl), whole_job=True)
        return
    with mock.patch.object(Divergence, "update", autospec=True, side_effect=Divergence.update) as update:
        results = compare().results

    def accumulate() -> float:
        divergence, positions = Divergence(), Positions(2)
        for call in update.call_args_list:
            divergence.update(*call.args[1:])
            positions.update(*call.args[1:])
        bins = divergence.fields(*results)["kl_by_position"]
        return float(sum(each.tokens * each.mean_kl for each in bins) / case.scored_tokens)

    bench(entry, accumulate, work.check, whole_job=True)
