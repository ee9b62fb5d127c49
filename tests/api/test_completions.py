"""Scoring part of a document: a completion, an assistant's turns, or labelled tokens."""

import pytest
from tokenizers import Tokenizer, models, normalizers
from transformers import PreTrainedTokenizerFast

import ppl
from tests import tiny

MODEL, TOKENIZER = tiny.model(context=128), tiny.tokenizer()
TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:\n{{ message.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}a:\n{% endif %}"
)


def ids_of(text):
    return TOKENIZER(text, split_special_tokens=True).input_ids


def last(ids, count):
    return pytest.approx(-float(tiny.plain_nll(MODEL, ids)[-count:].sum()), abs=1e-4), count


def complete(prompt, completion, **options):
    (score,) = ppl.Scorer(MODEL, TOKENIZER, **options).completions([(prompt, completion)])
    return score.logprob, score.tokens


def test_only_the_completion_is_scored():
    prompt, completion = "the model reads", " a long text"
    assert complete(prompt, completion) == last(ids_of(prompt + completion), len(ids_of(completion)))


def test_a_token_across_the_join_belongs_to_the_completion():
    assert len(ids_of(" the")) == 1
    expected = last(ids_of("a the"), 1)
    assert [complete("a th", "e"), complete("a ", "the"), complete("a", " the")] == [expected] * 3


def test_an_empty_prompt_gets_the_prefix_and_an_empty_completion_scores_nothing():
    assert complete("", "the model") == last([0, *ids_of("the model")], len(ids_of("the model")))
    assert complete("the model", "") == (0, 0)


def test_the_signature_shows_the_prefix_that_an_empty_prompt_gets():
    result = ppl.perplexity(MODEL, [{"prompt": "", "completion": "the model"}], tokenizer=TOKENIZER)
    assert "bos=document prefix=0" in result.signature


def test_the_space_that_sentencepiece_puts_in_front_goes_with_the_text_after_it():
    backend = Tokenizer(models.BPE({"</s>": 0, "▁": 1, "4": 2, "2": 3}, []))
    backend.normalizer = normalizers.Prepend("▁")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}</s>{% endfor %}"
    chat = [{"role": "user", "content": "4"}, {"role": "assistant", "content": "2"}]
    found = ppl.Scorer(MODEL, tokenizer).completions([("", "42"), {"messages": chat}])
    assert [(score.logprob, score.tokens) for score in found] == [
        last([0, 1, 2, 3], 3),
        last([1, 2, 0, 1, 3, 0], 3),
    ]


def test_a_long_prompt_loses_its_oldest_tokens_and_a_long_completion_slides():
    long, short = tiny.prose(60), " in the"
    assert complete(long, short, window=16) == last(ids_of(long + short)[-16:], len(ids_of(short)))
    ids = ids_of("a " + long)
    nll, tokens = tiny.plain_sliding(MODEL, ids, 16, 8)
    assert complete("a", " " + long, window=16) == (pytest.approx(-nll, rel=1e-5), tokens)


def test_a_completion_is_greedy_only_if_every_token_is_the_first_choice():
    ids = [5, 6]
    for _ in range(3):
        ids.append(int(tiny.plain_logprobs(MODEL, [*ids, 0])[-1].argmax()))
    strayed = [*ids[:-1], ids[-1] ^ 1]
    rows = [{"input_ids": row, "labels": [-100, -100, *row[2:]]} for row in (ids, strayed)]
    assert [score.is_greedy for score in ppl.Scorer(MODEL).completions(rows)] == [True, False]


def test_labels_choose_the_tokens_after_padding_is_dropped():
    row = {
        "input_ids": [1, 1, 5, 6, 7, 8, 1],
        "labels": [-100, -100, 5, -100, 7, 8, 1],
        "attention_mask": [0, 0, 1, 1, 1, 1, 0],
    }
    result = ppl.perplexity(MODEL, [row])
    assert (-result.nll, result.tokens) == last([5, 6, 7, 8], 2)


def test_shifted_labels_are_refused():
    with pytest.raises(ppl.PplError, match="not shifted"):
        ppl.perplexity(MODEL, [{"input_ids": [5, 6, 7], "labels": [6, 7, -100]}])


@pytest.mark.parametrize("aside", ["", tiny.BOS], ids=["plain", "spelled special token"])
def test_a_chat_scores_the_assistants_turns_with_their_endings(aside):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TEMPLATE
    turns = [
        ("system", "a"),
        ("user", f"the{aside}a"),
        ("assistant", "a stone"),
        ("user", "a"),
        ("assistant", "cold"),
    ]
    ids, scored = [], []
    for role, content in turns:
        cue, said = ids_of(f"{role[0]}:\n"), [*ids_of(content), 0]
        scored += [False] * len(cue) + [role == "assistant"] * len(said)
        ids += cue + said
    messages = [{"role": role, "content": content} for role, content in turns]
    result = ppl.perplexity(MODEL, [{"messages": messages}], tokenizer=tokenizer)
    expected = float(tiny.plain_nll(MODEL, ids)[scored[1:]].sum())
    assert (result.nll, result.tokens) == (pytest.approx(expected, rel=1e-5), sum(scored))


def test_a_template_that_asks_for_the_date_gets_the_same_one_every_day():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}\n" + TEMPLATE
    result = ppl.perplexity(MODEL, [[{"role": "assistant", "content": "cold"}]], tokenizer=tokenizer)
    said = [*ids_of("cold"), 0]
    assert (-result.nll, result.tokens) == last(ids_of("26 Jul 2024\na:\n") + said, len(said))


def test_a_chat_needs_a_template_and_pairs_need_two_parts():
    scorer = ppl.Scorer(MODEL, TOKENIZER)
    with pytest.raises(ppl.PplError, match="no chat template"):
        scorer.score([[{"role": "user", "content": "a"}]])
    with pytest.raises(ppl.PplError, match="pairs"):
        list(scorer.completions(("a prompt", "its completion")))


def test_what_does_not_fit_in_a_window_is_counted_and_the_window_that_is_named_holds_it():
    model, tokenizer = tiny.model(), tiny.tokenizer()
    rows = [{"prompt": tiny.prose(words), "completion": " the river"} for words in (1, 8, 12)]
    lengths = [len(tokenizer(row["prompt"] + row["completion"]).input_ids) for row in rows]
    with pytest.warns(ppl.PplWarning, match=f"2 of the chats and completions.*`window={lengths[2]}`"):
        assert (
            ppl.perplexity(
                model, [*rows, tiny.prose(50)], tokenizer=tokenizer, window=lengths[0]
            ).cut_documents
            == 2
        )
    held, whole = (
        ppl.perplexity(model, rows, tokenizer=tokenizer, window=window) for window in (lengths[2], 64)
    )
    assert (held.cut_documents, held.nll) == (0, pytest.approx(whole.nll))
