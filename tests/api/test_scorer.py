"""The driver against a loop over plain logits."""

import copy
import itertools
import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ppl
from tests import tiny

MODEL, TOKENIZER = tiny.model(), tiny.tokenizer()
TEXT = tiny.prose(150)
TEXTS = [tiny.prose(words, seed) for seed, words in enumerate([3, 40, 1, 90, 12, 12, 25, 70])]


def ids_of(text):
    return TOKENIZER(text, add_special_tokens=False, split_special_tokens=True).input_ids


def score(texts, model=MODEL, tokenizer=TOKENIZER, **options):
    return ppl.perplexity(model, texts, tokenizer=tokenizer, **options)


def figures(result):
    return pytest.approx(result.nll, rel=1e-5), result.tokens


@pytest.mark.parametrize(("window", "stride"), [(64, 32), (64, 64), (17, 5), (2, 1), (2, 2), (9, 8)])
def test_sliding_gives_the_guides_loop(window, stride):
    ids = ids_of(TEXT)
    assert figures(score(TEXT, window=window, stride=stride)) == tiny.plain_sliding(
        MODEL, ids, window, stride
    )
    with_prefix = score(TEXT, window=window, stride=stride, bos="document")
    assert figures(with_prefix) == tiny.plain_sliding(MODEL, [0, *ids], window, stride)


def test_a_prefix_in_every_window_scores_every_token_and_shortens_the_stride():
    ids = ids_of(TEXT)
    nll = sum(float(tiny.plain_nll(MODEL, [0, *ids[at : at + 15]]).sum()) for at in range(0, len(ids), 15))
    result = score(TEXT, window=16, stride=16, bos="window")
    assert figures(result) == (nll, len(ids))
    assert "window=16 stride=15 bos=window" in result.signature


def test_auto_follows_the_tokenizer_for_text_and_the_first_token_for_ids():
    ids, adding = ids_of(TEXT), tiny.tokenizer(adds_bos=True)
    prefixed = figures(score(TEXT, bos="window"))
    assert figures(score(TEXT, tokenizer=adding)) == prefixed
    assert figures(score([[0, *ids]], tokenizer=None)) == prefixed
    assert figures(score([ids], tokenizer=None)) == tiny.plain_sliding(MODEL, ids, 64, 32)


@pytest.mark.parametrize("bos", ["document", "window"])
def test_a_documents_own_bos_is_never_doubled(bos):
    expected = figures(score(TEXT, bos=bos))
    assert figures(score(tiny.BOS + TEXT, bos=bos)) == expected
    assert figures(score([[0, *ids_of(TEXT)]], bos=bos)) == expected


def test_a_spelled_special_token_is_text():
    text = f"the end{tiny.BOS}a model"
    assert 0 not in ids_of(text)
    assert figures(score(text)) == tiny.plain_sliding(MODEL, ids_of(text), 64, 32)


def test_documents_are_weighted_by_their_tokens():
    expected = [tiny.plain_sliding(MODEL, ids_of(text), 64, 32) for text in TEXTS]
    scorer = ppl.Scorer(MODEL, TOKENIZER)
    assert [figures(document) for document in scorer.documents(TEXTS)] == expected
    nll, tokens = map(sum, zip(*expected, strict=True))
    assert scorer.score(TEXTS).perplexity == pytest.approx(math.exp(nll / tokens), rel=1e-5)


@settings(max_examples=15)
@given(st.permutations(TEXTS), st.sampled_from([1, 50, 200, 10_000]), st.sampled_from(["left", "right"]))
def test_batch_size_order_and_padding_side_change_nothing(texts, batch_tokens, padding_side):
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.padding_side, tokenizer.pad_token = padding_side, tiny.BOS
    tokenizer(texts, padding=True, truncation=True, max_length=4)
    expected = [tiny.plain_sliding(MODEL, ids_of(text), 64, 32) for text in texts]
    scorer = ppl.Scorer(MODEL, tokenizer, batch_tokens=batch_tokens)
    assert [figures(document) for document in scorer.documents(texts)] == expected


def test_bytes_leave_out_unscored_tokens_and_words_need_them_all():
    text = "the café  reads 世界 🐧 slowly\n"
    first = len(TOKENIZER.decode(ids_of(text)[:1]))
    partial, whole = score(text), score(text, bos="document")
    assert (partial.bytes, partial.word_perplexity) == (len(text.encode()) - first, None)
    assert whole.bits_per_byte == pytest.approx(whole.nll / len(text.encode()) / math.log(2))
    assert whole.word_perplexity == pytest.approx(math.exp(whole.nll / 7))
    assert score([ids_of(text)]).byte_perplexity is None


def test_the_signature_holds_what_changes_the_figure_and_nothing_else():
    plain = score(TEXT).signature
    assert score(["", TEXT, None], batch_tokens=7, model=tiny.model(seed=1)).signature == plain
    others = [
        score(TEXT + "."),
        score(TEXT, window=32),
        score(TEXT, stride=8),
        score(TEXT, bos="document"),
        score(TEXT, protocol="gptq"),
        score(TEXT, tokenizer=tiny.tokenizer(300)),
        score(TEXT, model=tiny.model().bfloat16()),
    ]
    assert len({plain, *(other.signature for other in others)}) == 1 + len(others)


def test_ids_come_in_any_container_and_padding_is_dropped():
    rows = [ids_of(text) for text in TEXTS[:2]]
    expected = figures(score(TEXTS[:2]))
    padded = copy.deepcopy(TOKENIZER)
    padded.pad_token, padded.padding_side = tiny.BOS, "left"
    batch = padded(TEXTS[:2], padding=True, return_tensors="pt")
    for texts in (
        rows,
        map(np.array, rows),
        map(torch.tensor, rows),
        [{"input_ids": row} for row in rows],
        batch,
        {"input_ids": rows, "labels": None},
    ):
        assert figures(score(texts, tokenizer=None)) == expected


def test_empty_documents_keep_their_place():
    documents = list(ppl.Scorer(MODEL, TOKENIZER).documents(["", TEXT, None, "a", []]))
    assert [document.index for document in documents] == [0, 1, 2, 3, 4]
    assert [document.perplexity is None for document in documents] == [True, False, True, True, True]


@pytest.mark.parametrize("null", [math.nan, pd.NA])
def test_a_null_of_pandas_keeps_its_row(null):
    documents = ppl.Scorer(MODEL, TOKENIZER).documents(pd.Series([null, TEXT], dtype=object))
    assert [document.tokens for document in documents] == [0, len(ids_of(TEXT)) - 1]


def test_documents_are_lazy():
    taken = itertools.count()
    endless = (TEXTS[0] for _ in taken)
    assert next(ppl.Scorer(MODEL, TOKENIZER).documents(endless)).index == 0
    assert next(taken) < 500


def test_tokens_give_the_plain_logits_figures_and_join_to_the_text():
    text = "a penguin 𐍈 in ünknown 世界"
    ids = ids_of(text)
    logprobs = tiny.plain_logprobs(MODEL, ids)
    wanted = logprobs[torch.arange(len(ids) - 1), ids[1:]]
    tokens = ppl.Scorer(MODEL, TOKENIZER).tokens(text)
    assert ("".join(tokens.text), [token.id for token in tokens]) == (text, ids)
    assert tokens[0].logprob is None
    assert tokens.logprob[1:] == pytest.approx(wanted.tolist(), abs=1e-4)
    assert tokens.entropy[1:] == pytest.approx((-logprobs.exp() * logprobs).sum(1).tolist(), abs=1e-4)
    assert tokens.rank[1:] == (logprobs > wanted[:, None]).sum(1).tolist()
    assert tokens.first_choice[1:] == [TOKENIZER.decode([best]) for best in logprobs.argmax(1)]


@pytest.mark.parametrize(
    ("document", "ids", "unscored"),
    [
        ([0, 5, 6], [0, 5, 6], 1),
        ({"prompt": "a the", "completion": " a"}, ids_of("a the a"), 2),
        ({"messages": [{"role": "assistant", "content": "a the a"}]}, ids_of("a the a"), 1),
    ],
    ids=["ids with a BOS", "completion", "chat"],
)
def test_tokens_list_all_of_any_one_document(document, ids, unscored):
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokens = ppl.Scorer(MODEL, tokenizer).tokens(document)
    expected = (-tiny.plain_nll(MODEL, ids))[unscored - 1 :].tolist()
    assert [token.id for token in tokens] == ids
    assert tokens.logprob == pytest.approx([None] * unscored + expected, abs=1e-4)


def test_the_triton_kernel_gives_the_same_figure():
    model = tiny.model().to("cuda" if torch.cuda.is_available() else "cpu")
    result = score(TEXTS[:3], model=model, backend="triton")
    assert result.backend == "triton"
    assert figures(result) == figures(score(TEXTS[:3]))


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ([], {}, "nothing to score"),
        ("", {}, "nothing to score"),
        ("a", {}, 'nothing to score.*`bos="document"`'),
        (TEXT, {"window": 8, "stride": 9}, r"stride \(9\) is above the window \(8\)"),
        (TEXT, {"window": 65}, "above the model's context"),
        (TEXT, {"window": 1}, "`window` must be"),
        (TEXT, {"stride": 0}, "`stride` must be"),
        (TEXT, {"strid": 4}, 'Unknown option "strid"'),
        (TEXT, {"bos": "always"}, "Unknown `bos`"),
        (TEXT, {"dtype": "float16"}, "keeps its own"),
        (TEXT, {"save_tokens": True}, "`out`"),
        (TEXT, {"distributed": True}, "torchrun"),
        (TEXT, {"tokenizer": None}, "no tokenizer"),
        ([[1, 2], [3, 320]], {}, "Document 1: token id 320 at position 1 is outside"),
        ([[1, -1]], {}, "outside the model's vocabulary"),
        ([[1.5, 2.0]], {}, "whole numbers"),
        ([{"input_ids": [1, 2], "labels": [1]}], {}, "must match"),
        (["fine", "lone \ud800"], {}, "Document 1.*lone surrogate"),
        ([b"bytes"], {}, "expected text"),
        ({"text": ["a"]}, {}, "one column"),
    ],
)
def test_bad_input_is_named(texts, options, message):
    with pytest.raises(ppl.PplError, match=message):
        score(texts, **options)
