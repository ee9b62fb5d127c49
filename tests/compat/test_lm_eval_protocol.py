"""The `lm-eval` protocol of the Scorer, beside lm-eval's own code."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.utils import get_rolling_token_windows

import ppl
from ppl.core import windows
from tests import tiny

PREFIX = -1


@given(count=st.integers(0, 70), window=st.integers(1, 20))
def test_windows_read_and_predict_what_lm_evals_do(count, window):
    ids = list(range(count))
    ours = [
        ([PREFIX] * each.prefixed + ids[each.start : each.stop - 1], ids[each.first_target : each.stop])
        for each in windows.lm_eval(count, window, window, "document")
    ]
    assert ours == list(get_rolling_token_windows(ids, PREFIX, window, context_len=1))


@pytest.mark.parametrize("window", [None, 10])
def test_documents_get_lm_evals_rolling_figures(folder, window):
    texts = ["a", tiny.prose(90), f"the river{tiny.BOS}a stone"]
    hf = HFLM(folder, device="cpu", max_length=window)
    expected = hf.loglikelihood_rolling([Instance("loglikelihood_rolling", {}, (text,), 0) for text in texts])
    scores = list(ppl.Scorer(folder, protocol="lm-eval", window=window, device="cpu").documents(texts))
    assert [-score.nll for score in scores] == pytest.approx(expected, rel=1e-6)
    assert [score.tokens for score in scores] == [len(hf.tok_encode(text)) for text in texts]


@pytest.mark.parametrize("template", [f"{tiny.BOS} $A", "<A> $A", "<A> <B> $A <B>"])
def test_what_a_tokenizer_adds_is_scored_as_lm_eval_scores_it(template):
    model, tokenizer = tiny.model(), tiny.tokenizer_adding(template, bos_token=tiny.BOS)
    texts = ["a", tiny.prose(30), f"{tiny.BOS}a stone"]
    hf = HFLM(model, tokenizer=tokenizer, device="cpu", max_length=10)
    expected = hf.loglikelihood_rolling([Instance("loglikelihood_rolling", {}, (text,), 0) for text in texts])
    scores = list(ppl.Scorer(model, tokenizer, protocol="lm-eval", window=10).documents(texts))
    assert [-score.nll for score in scores] == pytest.approx(expected, rel=1e-6)
    assert [score.tokens for score in scores] == [len(hf.tok_encode(text)) for text in texts]
