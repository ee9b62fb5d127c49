"""The model reads the ids that its tokenizer gives, whatever that adds and whatever the text spells out."""

import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

import ppl
from ppl.core.signature import signature_fields
from tests import tiny

MODEL = tiny.model()
TEXT = tiny.prose(12)


def assert_scores(result, ids, first_scored=1):
    nll = tiny.plain_nll(MODEL, ids)[first_scored - 1 :]
    assert (result.nll, result.tokens) == (pytest.approx(float(nll.sum()), rel=1e-5), len(nll))


@pytest.mark.parametrize("roles", [{}, {"bos_token": tiny.BOS}])
@pytest.mark.parametrize(("template", "length"), [("<A> $A", 1), ("<A> <B> $A", 2)])
def test_what_the_tokenizer_puts_first_is_the_prefix(template, length, roles):
    tokenizer = tiny.tokenizer_adding(template, **roles)
    ids = tokenizer(TEXT).input_ids
    result = ppl.perplexity(MODEL, TEXT, tokenizer=tokenizer)
    assert_scores(result, ids, length)
    assert (result.unscored_tokens, result.bytes) == (0, len(TEXT.encode()))
    fields = signature_fields(result.signature)
    assert (fields["prefix"], fields.get("added")) == (str(ids[0]), str(ids[1]) if length == 2 else None)
    assert_scores(ppl.perplexity(MODEL, TEXT, tokenizer=tokenizer, protocol="gptq", window=len(ids)), ids)


TWO_FIRST = tiny.tokenizer_adding("<A> <B> $A")


@given(window=st.integers(3, 20), stride=st.integers(1, 20))
def test_a_prefix_of_two_tokens_begins_every_window(window, stride):
    stride = min(stride, window)
    first, second, *ids = TWO_FIRST(TEXT).input_ids
    nll, reached = 0.0, 0
    for start in range(0, len(ids), min(stride, window - 2)):
        losses = tiny.plain_nll(MODEL, [first, second, *ids[start : start + window - 2]])[1:]
        nll, reached = nll + float(losses[reached - start :].sum()), start + len(losses)
    result = ppl.perplexity(MODEL, TEXT, tokenizer=TWO_FIRST, window=window, stride=stride)
    assert (result.nll, result.tokens) == (pytest.approx(nll, rel=1e-5), len(ids))


def test_a_completion_that_fills_the_window_keeps_both_tokens_of_the_prefix():
    ids = TWO_FIRST(TEXT + " the river").input_ids
    count = len(ids) - len(TWO_FIRST(TEXT).input_ids)
    with pytest.warns(ppl.PplWarning, match="did not fit"):
        result = ppl.perplexity(
            MODEL, {"prompt": TEXT, "completion": " the river"}, tokenizer=TWO_FIRST, window=count + 2
        )
    assert_scores(result, ids[:2] + ids[-count:], 2)


@pytest.mark.parametrize("text", ["<s>the river", "<s>the</s>river stone", "the<s>river"])
def test_a_spelled_token_that_is_parsed_gives_the_ids_of_the_whole_text(text):
    tokenizer = tiny.tokenizer_with_space_first()
    ids = tokenizer(text, add_special_tokens=not text.startswith("<s>")).input_ids
    result = ppl.perplexity(MODEL, text, tokenizer=tokenizer, special_tokens="parse")
    assert_scores(result, ids)
    assert "special_tokens=parse" in result.signature
    # That tool lets the tokenizer add its BOS in any case.
    ids = tokenizer(text).input_ids
    assert_scores(ppl.perplexity(MODEL, text, tokenizer=tokenizer, protocol="gptq", window=len(ids)), ids)


def test_text_after_markup_gets_no_space_of_its_own():
    tokenizer, text = tiny.tokenizer_with_space_first(), "the</s>river"
    tokenizer.chat_template = "{% for m in messages %}<s>{{ m.content }}{% endfor %}"
    # Without </s> among its special tokens, the tokenizer itself reads <s> as markup and </s> as text.
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str().replace('"</s>"', '"<end>"'))
    ids = backend.encode("<s>" + text, add_special_tokens=False).ids
    assert ids[1:] != tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
    scorer = ppl.Scorer(MODEL, tokenizer, special_tokens="text")
    assert [token.id for token in scorer.tokens("<s>" + text)] == ids
    chat = {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "a"}]}
    assert [token.id for token in scorer.tokens(chat)][: len(ids)] == ids


def test_markup_that_is_read_as_text_gets_a_warning_whose_remedies_work():
    tokenizer, text = tiny.tokenizer_adding("$A"), "the<A>river"
    with pytest.warns(ppl.PplWarning, match='special_tokens="parse"'):
        ppl.perplexity(MODEL, text, tokenizer=tokenizer)
    with warnings.catch_warnings(action="error", category=ppl.PplWarning):
        warnings.filterwarnings("ignore", "The loss is above")
        for reading in ("text", "parse"):
            ids = tokenizer.encode(text, split_special_tokens=reading == "text")
            assert_scores(ppl.perplexity(MODEL, text, tokenizer=tokenizer, special_tokens=reading), ids)


def test_a_bos_that_only_the_chat_template_writes_gets_a_warning_whose_remedy_works():
    tokenizer = tiny.tokenizer_adding("$A", bos_token="<A>")
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
    with pytest.warns(ppl.PplWarning, match='bos="window"'):
        ppl.perplexity(MODEL, TEXT, tokenizer=tokenizer)
    result = ppl.perplexity(MODEL, TEXT, tokenizer=tokenizer, bos="window")
    assert_scores(result, tokenizer("<A>" + TEXT).input_ids)


def test_another_vocabulary_gets_a_warning(tmp_path):
    with pytest.warns(ppl.PplWarning, match="another vocabulary"):
        ppl.Scorer(tiny.model(vocab_size=1000), tiny.tokenizer())
    with pytest.warns(ppl.PplWarning, match="another vocabulary"):
        ppl.Scorer(tiny.save(tmp_path), tiny.tokenizer_with_space_first())
    with warnings.catch_warnings(action="error", category=ppl.PplWarning):
        ppl.Scorer(tmp_path, tiny.tokenizer_adding("$A"))


def test_a_loss_above_a_uniform_guess_gets_a_warning_and_one_equal_to_it_does_not():
    with pytest.warns(ppl.PplWarning, match="uniform guess among the 320 tokens"):
        assert ppl.perplexity(MODEL, TEXT, tokenizer=tiny.tokenizer()).perplexity > 320
    uniform = tiny.model()
    uniform.transformer.ln_f.weight.data.zero_()
    with warnings.catch_warnings(action="error", category=ppl.PplWarning):
        assert ppl.perplexity(uniform, TEXT, tokenizer=tiny.tokenizer()).perplexity == pytest.approx(320)
