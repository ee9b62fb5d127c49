"""Other tools' protocols, end to end, against their rules in a plain loop."""

import math

import pytest
import torch

import ppl
from ppl.core.protocols import Rules
from tests import tiny

MODEL = tiny.model()
TEXTS = [tiny.prose(30, seed) + "\n" for seed in range(3)]
WINDOW = 16


def chunks(ids):
    return [ids[start : start + WINDOW] for start in range(0, len(ids) - WINDOW + 1, WINDOW)]


@pytest.fixture(params=[False, True], ids=["no bos", "adds bos"])
def tokenizer(request):
    return tiny.tokenizer(adds_bos=request.param)


def test_gptq_joins_the_documents_and_drops_the_tail(tokenizer):
    texts = [*TEXTS, "", f"a{tiny.BOS}model " * 6]
    nll = torch.cat(
        [tiny.plain_nll(MODEL, chunk) for chunk in chunks(tokenizer("\n\n".join(texts)).input_ids)]
    )
    result = ppl.perplexity(MODEL, texts, tokenizer=tokenizer, protocol="gptq", window=WINDOW)
    assert (result.nll, result.tokens) == (pytest.approx(float(nll.sum()), rel=1e-5), len(nll))


def test_llama_cpp_gives_its_figure_and_its_error(tokenizer):
    text = "".join(TEXTS)
    ids = tokenizer(text[:-1]).input_ids
    read = [[0, *chunk[1:]] if ids[0] == 0 else chunk for chunk in chunks(ids)]
    nll = torch.cat([tiny.plain_nll(MODEL, chunk)[WINDOW // 2 :] for chunk in read])
    perplexity = math.exp(nll.mean())
    result = ppl.perplexity(MODEL, text, tokenizer=tokenizer, protocol="llama.cpp", window=WINDOW)
    assert (result.perplexity, result.tokens) == (pytest.approx(perplexity, rel=1e-5), len(nll))
    assert result.llama_cpp_error == pytest.approx(
        perplexity * float(nll.std()) / math.sqrt(len(nll)), rel=1e-4
    )


def test_lm_eval_predicts_a_whole_window_at_a_time(tokenizer):
    # Its prefix token stands before the tokenizer's own BOS, if there is one.
    ids = [0, *tokenizer(TEXTS[0]).input_ids]
    stops = [*range(WINDOW + 1, len(ids), WINDOW), len(ids)]
    nll = sum(
        float(tiny.plain_nll(MODEL, ids[stop - WINDOW - 1 : stop])[start - stop :].sum())
        for start, stop in zip([1, *stops], stops, strict=False)
    )
    result = ppl.perplexity(MODEL, TEXTS[0], tokenizer=tokenizer, protocol="lm-eval", window=WINDOW)
    assert (result.nll, result.tokens) == (pytest.approx(nll, rel=1e-5), len(ids) - 1)
    assert result.bytes == len(TEXTS[0].encode())


@pytest.mark.parametrize(
    ("protocol", "context", "window"),
    [
        ("sliding", 4096, 2048),
        ("sliding", 64, 64),
        ("gptq", 4096, 2048),
        ("llama.cpp", 4096, 512),
        ("lm-eval", 4096, 4096),
    ],
)
def test_default_windows(protocol, context, window):
    assert ppl.Scorer(tiny.model(context=context), protocol=protocol).run.rules.window == window


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (TEXTS, {"protocol": "gptq", "stride": 8}, "contradicts the gptq protocol"),
        (TEXTS, {"protocol": "gptq", "bos": "window"}, "contradicts the gptq protocol"),
        (TEXTS, {"protocol": "lm-eval", "bos": "never"}, "contradicts the lm-eval protocol"),
        (TEXTS, {"protocol": "llama.cpp"}, "one document.*`join=True`"),
        ("a model", {"protocol": "gptq", "window": 32}, "needs 32 tokens"),
        ("a model", {"protocol": "llama.cpp", "window": 32}, "needs 64 tokens"),
        ([{"prompt": "a", "completion": "b"}], {"protocol": "lm-eval"}, "no prompts"),
        (TEXTS, {"protocol": "awq"}, "Unknown `protocol`.*sliding, gptq"),
    ],
)
def test_what_contradicts_a_protocol_is_refused(texts, options, message):
    with pytest.raises(ppl.PplError, match=message):
        ppl.perplexity(MODEL, texts, tokenizer=tiny.tokenizer(), **options)


def test_a_window_that_the_prefix_fills_is_refused_for_completions_too():
    rules = Rules.settle("sliding", 2, None, "window", None)
    with pytest.raises(ppl.PplError, match="puts 2 tokens before a text"):
        rules.completion_windows(5, 3, "window", prefix_length=2)
