import math
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ppl import PplError
from ppl.compat.evaluate import compute
from tests import tiny

TEXTS = ["the river", tiny.prose(14), f"{tiny.BOS}a stone{tiny.BOS}", "the river", tiny.prose(6, seed=1)]


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.fixture(scope="module")
def tokenizers():
    return {adds_bos: tiny.tokenizer(adds_bos=adds_bos) for adds_bos in (False, True)}


def plain_figures(model, tokenizer, start, max_length=None):
    """evaluate's rule, one text at a time."""
    cut = {"truncation": True, "max_length": max_length - len(start)} if max_length else {}
    rows = tokenizer(TEXTS, add_special_tokens=False, **cut)["input_ids"]
    nlls = [tiny.plain_nll(model, start + ids) for ids in rows]
    perplexities = [math.exp(nll.mean()) for nll in nlls]
    corpus = math.exp(sum(nll.sum() for nll in nlls) / sum(map(len, nlls)))
    return {"perplexities": perplexities, "mean_perplexity": fmean(perplexities), "corpus_perplexity": corpus}


def assert_same(figures, expected):
    assert figures == {key: pytest.approx(value, rel=1e-4) for key, value in expected.items()}


@settings(max_examples=30)
@given(
    batch_size=st.integers(1, 6),
    add_start_token=st.booleans(),
    max_length=st.none() | st.integers(2, 30),
    side=st.sampled_from(["left", "right"]),
    adds_bos=st.booleans(),
)
def test_figures_follow_evaluates_rule(
    model, tokenizers, batch_size, add_start_token, max_length, side, adds_bos
):
    tokenizer = tokenizers[adds_bos]
    tokenizer.truncation_side = side
    figures = compute(TEXTS, model, batch_size, add_start_token, None, max_length, tokenizer=tokenizer)
    assert_same(figures, plain_figures(model, tokenizer, [0] * add_start_token, max_length))


def test_a_folder_brings_its_tokenizer(folder, model):
    figures = compute(predictions=iter(TEXTS), model_id=folder, device="cpu")
    assert_same(figures, plain_figures(model, tiny.tokenizer(), [0]))


def test_without_a_bos_there_is_no_start_token(model):
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = None
    assert_same(compute(TEXTS, model, tokenizer=tokenizer), plain_figures(model, tokenizer, []))
    with pytest.raises(PplError, match="add_start_token=False"):
        compute(TEXTS, model, max_length=8, tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("predictions", "options", "message"),
    [
        (["the river", ""], {}, "Prediction 1 is too short.*one token"),
        (["a"], {"add_start_token": False}, "Prediction 0 is too short.*two tokens"),
        ([tiny.prose(99)], {}, "max_length to at most 64"),
        ([], {}, "predictions is empty"),
        ("the river", {}, "list of strings"),
        (["a", 3], {}, "Prediction 1: expected text"),
        (["a"], {"batch_size": 0}, "`batch_size` must be"),
        (["a"], {"max_length": 1}, "`max_length` must be"),
        (["a"], {"device": "abacus"}, "Unknown device"),
    ],
)
def test_bad_input_is_explained(folder, predictions, options, message):
    with pytest.raises(PplError, match=message):
        compute(predictions, folder, **options)


@pytest.mark.hub
def test_distilgpt2_gets_the_figures_of_evaluate():
    figures = compute(
        ["Hello world.", "The quick brown fox jumps over the lazy dog."], "distilgpt2", device="cpu"
    )
    assert_same(
        figures, {"perplexities": [197.508, 272.216], "mean_perplexity": 234.86, "corpus_perplexity": 252.79}
    )
