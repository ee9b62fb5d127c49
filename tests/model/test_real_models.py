"""Published checkpoints, against a plain loop over their own logits."""

import math
import warnings
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ppl
from tests import tiny

pytestmark = pytest.mark.hub

MODELS = ["distilbert/distilgpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
SAMPLE = Path(__file__).parents[2] / "examples" / "sample.txt"
TEXTS = [
    "The river had frozen overnight, and by morning the children were daring each other to cross it. "
    "Their grandmother, who had seen a horse go through the ice in 1962, stood on the bank and said nothing.",
    "To make the sauce, melt the butter over a low heat and stir in the flour.",
    "def area(radius):\n    return math.pi * radius ** 2\n",
]


@pytest.mark.parametrize("name", MODELS)
def test_float32_matches_a_plain_loop(name):
    with warnings.catch_warnings():
        warnings.simplefilter("error", ppl.PplWarning)
        scorer = ppl.Scorer(name, device="cpu", window=32, stride=16)
    # Float32 rounding in Pythia's body moves each token by about 3e-4 nats, which many tokens average out.
    texts = [*TEXTS, SAMPLE.read_text("utf-8")] if "pythia" in name else TEXTS
    result = scorer.score(texts)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    nll, tokens = map(
        sum,
        zip(*(tiny.plain_sliding(model, tokenizer(text).input_ids, 32, 16) for text in texts), strict=True),
    )
    assert (result.path, result.tokens, scorer.engine.can_batch) == ("fused", tokens, True)
    assert result.perplexity == pytest.approx(math.exp(nll / tokens), rel=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", MODELS)
def test_16_bits_raise_no_false_alarm(name, dtype):
    with warnings.catch_warnings():
        warnings.simplefilter("error", ppl.PplWarning)
        model = ppl.Scorer(name, dtype=dtype).engine
    assert (model.head.name, model.can_batch, model.info.dtype) == ("fused", True, dtype)


@pytest.mark.filterwarnings("ignore::ppl.PplWarning")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("google-bert/bert-base-uncased", "float32"),
        ("google-bert/bert-base-uncased", "bfloat16"),
        ("google-t5/t5-small", "float32"),
    ],
)
def test_bert_and_t5_are_refused(name, dtype):
    with pytest.raises(ppl.PplError, match="Perplexity needs a causal language model"):
        ppl.Scorer(name, dtype=dtype)
