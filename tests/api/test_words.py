"""Each word's surprisal, against plain logits and the tokenizer's own offsets."""

import itertools
import math
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import ppl
from tests import tiny
from tests.scoring.test_processes import in_processes

MODEL, TOKENIZER = tiny.model(), tiny.tokenizer()
SPACED = "the penguin,  reads a naïve\ntext: 🐧 café end."
TEXTS = [SPACED, "", " cold river \n", "a"]


@pytest.fixture(scope="module")
def scorer():
    return ppl.Scorer(MODEL, TOKENIZER)


def plain_words(text, model=MODEL, tokenizer=TOKENIZER):
    """Each word with its log-probability and tokens. A token is of the first word that ends after its start."""
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    nll = tiny.plain_nll(model, [0, *encoding.input_ids])
    words = list(re.finditer(r"\S+", text))
    owners = torch.tensor(
        [
            next((at for at, word in enumerate(words) if word.end() > start), len(words) - 1)
            for start, _ in encoding.offset_mapping
        ]
    )
    return [
        (
            word[0],
            *word.span(),
            pytest.approx(-float(nll[owners == at].sum()), abs=1e-4),
            int((owners == at).sum()),
        )
        for at, word in enumerate(words)
    ]


def figures(word):
    return word.word, word.start, word.end, word.logprob, word.tokens


@pytest.mark.parametrize(
    "make", [tiny.tokenizer, lambda: tiny.tokenizer(adds_bos=True)], ids=["no BOS", "BOS"]
)
def test_every_word_has_the_loss_of_its_tokens(make):
    words = list(ppl.Scorer(MODEL, make()).words(TEXTS))
    assert [(word.document, figures(word)) for word in words] == [
        (at, word) for at, text in enumerate(TEXTS) if text for word in plain_words(text)
    ]
    assert words[0].bits == pytest.approx(-words[0].logprob / math.log(2))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.text("ab \n\t.世界。「🐧é\u0301ก", max_size=40), min_size=1, max_size=4))
def test_words_are_in_the_text_in_order_and_sum_to_its_loss(scorer, texts):
    words = list(scorer.words(texts))
    for at, text in enumerate(texts):
        own, ids = [word for word in words if word.document == at], TOKENIZER.encode(text)
        assert [word.word for word in own] == [text[word.start : word.end] for word in own]
        assert all(one.end <= other.start for one, other in itertools.pairwise(own))
        assert "".join("".join(word.word for word in own).split()) == "".join(text.split())
        assert sum(word.tokens for word in own) == len(ids)
        expected, _ = tiny.plain_sliding(MODEL, [0, *ids], 64, 32)
        assert -sum(word.logprob for word in own) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("你好。「猫」はcold", ["你", "好。", "「猫」", "は", "cold"]),
        ("น้ำ ケーキ 고양이", ["น้", "ำ", "ケー", "キ", "고양이"]),
        (" \n", [" \n"]),
    ],
)
def test_text_without_spaces_goes_by_character(scorer, text, expected):
    assert [word.word for word in scorer.words(text)] == expected


@pytest.mark.filterwarnings("ignore:The tokenizer has another vocabulary")
def test_words_that_share_a_token_are_one():
    tokenizer = tiny.tokenizer(300)
    tokenizer.add_tokens(["你好", "d r"])
    words = ppl.Scorer(MODEL, tokenizer).words("猫你好猫 cold river a")
    assert [word.word for word in words] == ["猫", "你好", "猫", "cold river", "a"]


@pytest.mark.parametrize(
    ("options", "rule"),
    [({"window": 8}, "document"), ({"window": 8, "stride": 8}, "window"), ({"protocol": "lm-eval"}, "auto")],
)
def test_words_across_windows_sum_to_the_score(options, rule):
    text = tiny.prose(80).replace("世界", "world")
    words = list(ppl.Scorer(MODEL, TOKENIZER, **options).words(text))
    result = ppl.perplexity(MODEL, text, tokenizer=TOKENIZER, bos=rule, **options)
    assert [word.word for word in words] == text.split()
    assert (-sum(word.logprob for word in words), result.unscored_tokens) == (pytest.approx(result.nll), 0)


@pytest.mark.parametrize("reading", ["text", "parse"])
def test_a_bos_that_begins_the_text_is_its_prefix_and_no_word(reading):
    words = ppl.Scorer(MODEL, TOKENIZER, special_tokens=reading).words([tiny.BOS + "cold river", tiny.BOS])
    assert [(word.word, word.start - len(tiny.BOS), word.logprob) for word in words] == [
        (word, start, logprob) for word, start, _, logprob, _ in plain_words("cold river")
    ]


def test_only_completions_and_the_assistants_turns_have_words():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:\n{% endif %}"
    )
    chat = [
        {"role": role, "content": text} for role, text in [("user", "cold"), ("assistant", "a river")] * 2
    ]
    rows, scorer = (
        [{"prompt": "the penguin:", "completion": "cold river"}, chat],
        ppl.Scorer(MODEL, tokenizer),
    )
    words = list(scorer.words(rows))
    assert [word.word for word in words] == ["cold", "river", *["a", "river", tiny.BOS] * 2]
    assert (words[0].start, words[0].end) == (12, 16)
    assert [-sum(word.logprob for word in words if word.document == at) for at in (0, 1)] == pytest.approx(
        [document.nll for document in scorer.documents(rows)]
    )


def test_words_come_before_the_input_ends(scorer):
    words = itertools.islice(scorer.words(itertools.repeat("cold river")), 300)
    assert [word.document for word in words] == [at // 2 for at in range(300)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bos": "never"}, 'bos="never"'),
        ({"bos": "document", "stride": 64}, 'bos="document"'),
        ({"protocol": "gptq"}, "gptq protocol"),
    ],
)
def test_options_that_leave_tokens_out_are_refused_at_once(options, message):
    with pytest.raises(ppl.PplError, match=f"every token.*{message}"):
        ppl.Scorer(MODEL, TOKENIZER, **options).words("a")


def test_token_ids_are_refused(scorer):
    with pytest.raises(ppl.PplError, match="Decode them"):
        list(scorer.words([[1, 2, 3]]))


def test_a_tokens_offsets_cut_its_text_from_the_document(scorer):
    text = tiny.BOS + SPACED
    tokens = ppl.Scorer(MODEL, TOKENIZER, bos="document").tokens(text)
    assert [text[start:end] for start, end in zip(tokens.start, tokens.end, strict=True)] == tokens.text
    assert (tokens[1].start, tokens[-1].end) == (len(tiny.BOS), len(text))
    assert scorer.tokens([1, 2]).start == [None, None]


def plain_corrected(model, tokenizer, text, window):
    """Token by token: each that starts a word gives the mass of all such tokens to the one before it."""
    ids = [0, *tokenizer.encode(text, add_special_tokens=False)]
    marked = {id for token, id in tokenizer.get_vocab().items() if token[0] in "Ġ▁"}
    # Row i predicts token i + 1, and the last predicts past the end. Windows move by half their size.
    starts = [max((i + 1) // (window // 2) - 1, 0) * (window // 2) for i in range(len(ids))]
    rows = torch.stack(
        [tiny.plain_logprobs(model, [*ids[start : i + 1], 0])[-1] for i, start in enumerate(starts)]
    )
    scores, mass = rows[range(len(ids) - 1), ids[1:]], rows[:, sorted(marked)].logsumexp(-1)
    for at in range(1, len(scores)):
        if ids[at + 1] in marked:
            scores[at - 1] += mass[at]
            scores[at] -= mass[at]
    scores[-1] += 0 if text[-1].isspace() else mass[-1]
    return scores


@pytest.mark.filterwarnings("ignore:The tokenizer has another vocabulary")
@pytest.mark.parametrize("window", [64, 8])
@pytest.mark.parametrize("make", [tiny.tokenizer, tiny.tokenizer_with_space_first])
def test_the_correction_equals_that_of_plain_logits(make, window):
    texts = [
        "the penguin  reads a naïve stop.\ntext 世界 café",
        " cold river \n",
        "a",
        "the cold river in a window",
    ]
    tokenizer = make()
    words = list(
        ppl.Scorer(MODEL, tokenizer, window=window, bos="document").words(texts, bow_correction=True)
    )
    for at, text in enumerate(texts):
        own = [word for word in words if word.document == at]
        expected = plain_corrected(MODEL, tokenizer, text, window).split([word.tokens for word in own])
        assert [word.logprob for word in own] == pytest.approx(
            [float(each.sum()) for each in expected], abs=1e-4
        )


def test_the_correction_changes_no_word_and_a_completion_gets_that_of_the_whole_text():
    scorer, rows = (
        ppl.Scorer(MODEL, TOKENIZER, bos="document"),
        [{"prompt": "the penguin", "completion": " cold river"}],
    )
    plain, whole = (
        list(scorer.words("the penguin cold river", bow_correction=each)) for each in (False, True)
    )
    assert [(word.word, word.tokens) for word in whole] == [(word.word, word.tokens) for word in plain]
    assert [word.logprob for word in scorer.words(rows, bow_correction=True)] == pytest.approx(
        [word.logprob for word in whole[2:]], abs=1e-4
    )


def test_a_text_with_no_token_does_not_shift_the_corrected_words_of_the_next(scorer):
    words = scorer.words([tiny.BOS, "cold river stone"], bow_correction=True)
    assert [word.word for word in words] == ["cold", "river", "stone"]


@pytest.mark.filterwarnings("ignore:The tokenizer has another vocabulary")
def test_the_correction_is_refused_where_no_token_marks_a_start():
    backend = Tokenizer(models.WordLevel({"a": 1, "<s>": 0}, "<s>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    scorer = ppl.Scorer(MODEL, PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>"))
    assert [word.word for word in scorer.words("a b a")] == ["a", "b", "a"]
    with pytest.raises(ppl.PplError, match=r"bow_correction.*this one does not"):
        scorer.words("a", bow_correction=True)


def corrected_words(rank, out, batches):
    scorer = ppl.Scorer(MODEL, TOKENIZER, distributed=out is not None)
    words = list(scorer.words([tiny.prose(300), "", *TEXTS * 20], bow_correction=True))
    return {"words": [word.word for word in words], "logprobs": [word.logprob for word in words]}


def test_every_process_of_a_team_gets_all_the_words(tmp_path):
    alone = corrected_words(0, None, None)
    for shared in in_processes(2, corrected_words, tmp_path):
        assert (shared["words"], shared["logprobs"]) == (
            alone["words"],
            pytest.approx(alone["logprobs"], abs=1e-4),
        )
