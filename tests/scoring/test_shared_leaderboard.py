"""A reference and a leaderboard, shared among processes."""

import warnings

import pytest
from scipy import stats

import ppl
from tests import tiny
from tests.analysis.reference import TEXTS, blunt, plain
from tests.scoring.test_processes import in_processes


def ranking(rank, out, batches):
    # The second model fails to load on one process alone, and there is no folder but a temporary one.
    models = {"base": tiny.model(), "half": "./none" if rank else tiny.model(1), "blunt": blunt()}
    with warnings.catch_warnings(action="ignore"), batches:
        return ppl.leaderboard(
            models, TEXTS, tokenizer=tiny.tokenizer(), distributed=True, by_position=True
        ).to_dict()


def test_processes_share_each_model_and_leave_out_one_that_any_of_them_cannot_load(tmp_path):
    expected = plain(tiny.model(), blunt(), tiny.tokenizer()(TEXTS).input_ids)
    for board in in_processes(2, ranking, tmp_path):
        failed, scored = board["comparisons"]
        assert (failed, scored["kl"]) == (None, pytest.approx(float(expected.kl.mean()), rel=1e-5))
        bins = scored["kl_by_confidence"], scored["kl_by_position"]
        assert [sum(it["tokens"] * it["mean_kl"] for it in each) for each in bins] == pytest.approx(
            [float(expected.kl.sum())] * 2, rel=1e-5
        )
        assert scored["standard_errors"]["kl"] == pytest.approx(stats.sem(expected.kl), rel=1e-4)
        assert scored["kl_percentiles"]["0"] == pytest.approx(float(expected.kl.min()), rel=1e-4)
        assert board["scored here"] == pytest.approx(len(expected.kl), rel=0.1)
