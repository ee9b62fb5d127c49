"""Figures from plain-logits loops and from lm-eval 0.4.13, in float32."""

import pytest

import ppl
from tests import tiny

pytestmark = pytest.mark.hub
HELLO, FOX = "Hello world.", "The quick brown fox jumps over the lazy dog."


@pytest.fixture(scope="module")
def distilgpt2():
    return ppl.Scorer("distilbert/distilgpt2", dtype="float32")


def test_gpt2_gives_the_exponent_of_its_own_loss():
    result = ppl.perplexity("openai-community/gpt2", "The capital of France is Paris.", dtype="float32")
    assert (result.perplexity, result.tokens) == (pytest.approx(44.6241, rel=1e-4), 6)


@pytest.mark.parametrize(
    ("texts", "options", "perplexity", "tokens"),
    [
        (HELLO, {}, 667.95, 2),
        (HELLO, {"bos": "document"}, 197.508, 3),
        ([HELLO, FOX], {"bos": "document"}, 252.79, 13),
    ],
)
def test_distilgpt2(distilgpt2, texts, options, perplexity, tokens):
    result = ppl.perplexity(distilgpt2.engine.module, texts, **options)
    assert (result.perplexity, result.tokens) == (pytest.approx(perplexity, rel=1e-4), tokens)


def test_completions_give_lm_evals_figures_and_one_where_it_has_none(distilgpt2):
    ids = distilgpt2.run.tokenizer.for_text.hf("He was unbelievable").input_ids
    expected = {
        ("The capital of France is", " Paris"): (-5.89129, 1),
        ("The capital of France is ", "Paris"): (-5.89129, 1),
        ("", HELLO): (-15.85734, 3),
        ("He was unbeliev", "able"): (-float(tiny.plain_nll(distilgpt2.engine.module, ids)[-1]), 1),
    }
    for score, (logprob, tokens) in zip(distilgpt2.completions(expected), expected.values(), strict=True):
        assert (score.logprob, score.tokens, score.is_greedy) == (
            pytest.approx(logprob, rel=1e-4),
            tokens,
            False,
        )


def test_a_real_chat_template_scores_the_answer_and_its_ending():
    scorer = ppl.Scorer("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    tokenizer = scorer.run.tokenizer.for_text.hf
    messages = [{"role": "user", "content": "Name a bird."}, {"role": "assistant", "content": "A penguin."}]
    cue = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template(messages)["input_ids"]
    nll = tiny.plain_nll(scorer.engine.module, ids)[len(cue) - 1 :]
    result = scorer.score([{"messages": messages}])
    assert (result.nll, result.tokens) == (pytest.approx(float(nll.sum()), rel=1e-4), len(nll))
