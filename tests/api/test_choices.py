"""`choose`, against the model's own logits and against lm-eval."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from transformers import AutoModelForCausalLM

import ppl
from tests import chats, tiny
from tests.chats import assistant, user

pytestmark = pytest.mark.filterwarnings("error::ppl.PplWarning")
MODEL, TOKENIZER = tiny.model(context=256), tiny.tokenizer()
HEADER = tiny.prose(40, seed=99)
ITEMS = [
    {
        "prompt": f"{HEADER} {tiny.prose(2 + seed, seed)}" + ["", "\n", " "][seed % 3],
        "choices": [tiny.prose(1 + (seed + at) % 4, 50 * seed + at) for at in range(2 + seed % 3)],
        "answer": seed % 2,
    }
    for seed in range(18)
]


@pytest.fixture(scope="module")
def scorer():
    return ppl.Scorer(MODEL, TOKENIZER)


def own_logprob(prompt, choice):
    context = TOKENIZER.encode(prompt) or [0]
    ids = TOKENIZER.encode(prompt + choice) if prompt else [0, *TOKENIZER.encode(choice)]
    return -float(tiny.plain_nll(MODEL, ids)[len(context) - 1 :].sum())


def test_the_figures_follow_from_the_models_own_logits(scorer):
    items = [item | {"prompt": item["prompt"].rstrip()} for item in ITEMS]
    found = scorer.choose(iter(items), separator=" ")
    own = [[own_logprob(item["prompt"], " " + choice) for choice in item["choices"]] for item in items]
    assert [list(item.logprobs) for item in found.items] == [pytest.approx(each, abs=1e-4) for each in own]
    right = [each.pop(item["answer"]) - max(each) for each, item in zip(own, items, strict=True)]
    assert found.margin == pytest.approx(sum(right) / 18, abs=1e-4)
    test = binomtest(sum(margin > 0 for margin in right), 18)
    assert (found.accuracy, *found.interval) == pytest.approx(
        (test.statistic, *test.proportion_ci(0.95, "wilson"))
    )
    assert (
        json.loads(json.dumps(found.to_dict(), allow_nan=False))["items"][3]["picked"]
        == found.items[3].picked
    )


def test_accuracies_and_logprobs_equal_lm_evals(scorer, tmp_path):
    pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM

    from tests.compat import local_tasks

    items = ITEMS + [item | {"prompt": ""} for item in ITEMS[:4]]
    items += [item | {"choices": ["é" * 9, "the cold river"]} for item in ITEMS[:3]]
    metrics = [{"metric": name} for name in ("acc", "acc_bytes", "acc_norm")]
    fields = {"doc_to_text": "prompt", "doc_to_choice": "choices", "doc_to_target": "answer"}
    local_tasks.write_task(
        tmp_path, "items", items, output_type="multiple_choice", metric_list=metrics, **fields
    )
    theirs = local_tasks.run(HFLM(MODEL, tokenizer=TOKENIZER), str(tmp_path), ["items"])
    ours, figures = scorer.choose(items, separator=" "), theirs["results"]["items"]
    assert (ours.accuracy, ours.accuracy_per_byte) == pytest.approx(
        (figures["acc,none"], figures["acc_bytes,none"])
    )
    assert ours.accuracy_per_character == pytest.approx(figures["acc_norm,none"])
    assert len({ours.accuracy, ours.accuracy_per_byte, ours.accuracy_per_character}) == 3
    assert [logprob for item in ours.items for logprob in item.logprobs] == pytest.approx(
        [logprob for logprob, _ in local_tasks.responses(theirs, "items")], abs=1e-4
    )


@pytest.mark.parametrize("bos", ["auto", "never", "window"])
def test_without_a_prompt_the_first_word_counts(bos):
    pair = ["the penguin", "a penguin"]
    (item,) = ppl.Scorer(MODEL, TOKENIZER, bos=bos).choose({"choices": pair}).items
    assert item.logprobs == pytest.approx([own_logprob("", choice) for choice in pair], abs=1e-4)


@pytest.mark.parametrize("answer", [1, 1.0, "1", " b", "B", "(B)", "warm", [1], [0, 1, 0]])
def test_an_answer_is_a_number_a_letter_or_the_text(scorer, answer):
    assert scorer.choose([{"choices": ["cold", "warm", "north"], "answer": answer}]).items[0].answer == 1


def test_choices_may_bring_their_labels(scorer):
    item = {"choices": {"text": ["cold", "warm"], "label": ["1", "2"]}, "answer": "1"}
    assert scorer.choose([item]).items[0].answer == 0


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({"choices": ["a"]}, "two or more"),
        ({"choices": "ab"}, "two or more"),
        ({"choices": ["a", ""]}, "choice 1 is empty"),
        ({"choices": [None, "a"]}, "choice 0 is empty"),
        *(
            ({"choices": ["a", bad]}, "must be text")
            for bad in ([1, 2], np.array([1, 2]), pd.NA, [assistant("b"), 5])
        ),
        ({"prompt": 5, "choices": ["a", [assistant("b")]]}, "expected text"),
        *(({"choices": ["a", "b"], "answer": bad}, "none of its 2") for bad in (2, -1, 0.5, True, "C", [2])),
        *(({"choices": ["a", "b"], "answer": bad}, "no answer") for bad in (None, "")),
        ({"choices": ["a", "b"], "key": "B"}, '"key" could be the answer'),
        ({"choices": ["a", "b"], "riddle": "What melts?"}, '"riddle" could be a part of the prompt'),
        ({"choices": ["a", "b"], "gold": 0, "label": 1}, "could each be the answer"),
        ({"choices": ["a", "b"], "question": "c", "premise": "d"}, "could each be the prompt"),
        ({"sentence": "a _ b", "option1": "c", "option2": "d", "answer": 0}, "a number from 1"),
        ({"choices": ["1", "0"], "answer": "1"}, "could be the text"),
        ({"choices": [[assistant("a")], [assistant("b")]]}, "needs a prompt"),
        ("text", 'needs "choices"'),
    ],
)
def test_a_malformed_item_is_a_bad_row(scorer, item, cause):
    with pytest.raises(ppl.PplError, match=f"Document 1: .*{cause}"):
        scorer.choose([{"choices": ["a", "b"]}, item])


def test_a_tie_goes_to_the_first_and_is_counted(scorer):
    found = scorer.choose([{"choices": ["cold", "cold"], "answer": 1}])
    assert (found.accuracy, found.ties, found.margin) == (0, 1, 0)


@pytest.mark.parametrize(
    "item",
    [
        {"choices": ["cold", "cold"]},
        {"good": "cold", "bad": "cold"},
        {"prompt": "the", "chosen": "cold", "rejected": "cold"},
        {"question": "the", "mc1_targets": {"choices": ["cold", "cold"], "labels": [1, 0]}},
    ],
)
def test_a_tie_is_wrong_where_the_first_choice_is_right_by_convention(scorer, item):
    found = scorer.choose(item)
    assert (found.accuracy, found.accuracy_per_byte, found.accuracy_per_character, found.ties) == (0, 0, 0, 1)


def test_any_of_several_right_choices_counts(scorer):
    choices = ["the", "cold river", "penguin of the north"]
    own = [own_logprob("", choice) for choice in choices]
    best, second, worst = sorted(range(3), key=own.__getitem__, reverse=True)
    answers = [worst, best], [second, worst], "A B C"
    found = scorer.choose([{"choices": choices, "answer": answer} for answer in answers])
    assert [item.is_right(item.picked) for item in found.items] == [True, False, True]
    assert [item.margin for item in found.items[:2]] == pytest.approx(
        [own[best] - own[second], own[second] - own[best]], abs=1e-4
    )
    assert found.margin == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(
    ("sentence", "context", "scored"),
    [
        ("the _ is cold.", "the {}", " is cold."),
        ("___ saw a_b", "{}", " saw a_b"),
        ("it is the _.", "it is the {}", " ."),
        ("it is the _", "it is the", " {}"),
        ("a_b is", "a_b is", " {}"),
    ],
)
def test_a_blank_is_filled_and_the_rest_of_the_sentence_is_scored(scorer, sentence, context, scored):
    (item,) = scorer.choose(
        {"sentence": sentence, "option1": "river", "option2": "stone", "answer": "2"}
    ).items
    expected = [own_logprob(context.format(it), scored.format(it)) for it in ("river", "stone")]
    assert (item.logprobs, item.answer) == (pytest.approx(expected, abs=1e-4), 1)


def pair_logprob(model, prompt, answer):
    """As TRL's DPOTrainer: the two are joined, the EOS is added unless it is there, and the prompt is cut off."""
    ids = TOKENIZER.encode(prompt + answer.removesuffix(TOKENIZER.eos_token) + TOKENIZER.eos_token)
    return -float(tiny.plain_nll(model, ids)[len(TOKENIZER.encode(prompt)) - 1 :].sum())


PAIRS = [
    *(
        (tiny.prose(4, seed) + "?", tiny.prose(2, seed + 9), " " + tiny.prose(5, seed + 20))
        for seed in range(6)
    ),
    ("the river", " is cold" + TOKENIZER.eos_token, ""),
]


def test_a_reference_gives_the_implicit_reward(scorer):
    other = tiny.model(seed=1, context=256)
    rows = [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in PAIRS]
    rows.append({"chosen": "the river is cold", "rejected": "the river is calm"})
    margins = [
        sum(
            sign * (pair_logprob(MODEL, prompt, answer) - pair_logprob(other, prompt, answer))
            for sign, answer in ((1, chosen), (-1, rejected))
        )
        for prompt, chosen, rejected in [*PAIRS, ("the river is", " cold", " calm")]
    ]
    found = scorer.choose(rows, reference=other)
    assert [item.margin for item in found.items] == pytest.approx(margins, abs=1e-3)
    assert 0 < found.accuracy == sum(margin > 0 for margin in margins) / 8 < 1
    itself = scorer.choose([*rows, ITEMS[0]], reference=MODEL)
    assert (itself.accuracy, itself.ties) == (0, 9)


def test_a_pair_of_strings_ends_with_the_eos_without_a_reference_too(scorer):
    (item,) = scorer.choose({"prompt": "the river", "chosen": "is cold", "rejected": " is"}).items
    expected = [pair_logprob(MODEL, "the river", answer) for answer in (" is cold", " is")]
    assert item.logprobs == pytest.approx(expected, abs=1e-4)


def test_an_adapter_shares_its_weights_with_the_reference(tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    base = tiny.save(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(base)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    scorer, (prompt, *answers) = ppl.Scorer(tmp_path / "adapter"), PAIRS[0]
    plain = AutoModelForCausalLM.from_pretrained(base)
    monkeypatch.setattr(
        type(plain), "from_pretrained", lambda *_, **__: pytest.fail("a second copy was loaded")
    )
    row = {"prompt": prompt, "chosen": answers[0], "rejected": answers[1]}
    for found in (
        scorer.choose(row, reference=base),
        ppl.Scorer(adapted, TOKENIZER).choose(row, reference=model),
    ):
        (item,) = found.items
        for logprobs, own in ((item.logprobs, adapted), (item.reference_logprobs, plain)):
            assert logprobs == pytest.approx([pair_logprob(own, prompt, it) for it in answers], abs=1e-3)
        assert item.logprobs != pytest.approx(item.reference_logprobs, abs=1e-2)
    with pytest.raises(ppl.PplError, match="both would run with it"):
        ppl.Scorer(model, TOKENIZER).choose(row, reference=adapted)


def test_a_reference_with_another_vocabulary_is_refused(scorer, tmp_path):
    for part in (tiny.model(vocab_size=257), tiny.tokenizer(257)):
        part.save_pretrained(tmp_path)
    with pytest.raises(ppl.PplError, match="another vocabulary"):
        scorer.choose(ITEMS[0], reference=tmp_path)


@pytest.mark.parametrize(
    ("prompt", "choices", "separator", "scored"),
    [
        ("Answer:", ["cold", " warm"], None, [" cold", " warm"]),
        ("Ответ", ["да", "(нет)"], None, [" да", " (нет)"]),
        ("Answer:\n", ["cold", "warm"], None, ["\ncold", "\nwarm"]),
        ("答案：", ["A", "冷"], None, ["A", "冷"]),
        ("Answer:", ["เย็น", "warm"], None, ["เย็น", " warm"]),
        ("Answer:", ["cold", "warm"], "", ["cold", "warm"]),
    ],
)
def test_a_choice_gets_a_space_where_its_script_needs_one(scorer, prompt, choices, separator, scored):
    (item,) = scorer.choose([{"prompt": prompt, "choices": choices}], separator=separator).items
    assert item.logprobs == pytest.approx([own_logprob(prompt.rstrip(), each) for each in scored], abs=1e-4)
    assert item.bytes == tuple(len(choice.encode()) for choice in choices)


def test_each_shape_of_a_preference_pair_scores_the_last_answers_alone():
    scorer, start = chats.scorer_with(), [user("hi"), assistant("hello"), user("why?")]
    answers = [[assistant("because")], [assistant("no")]]
    shapes = [
        {"prompt": start, "chosen": answers[0], "rejected": answers[1]},
        {"prompt": start, "choices": ["because", "no"]},
        {"chosen": start + answers[0], "rejected": start + answers[1]},
        {"prompt": "why?", "chosen": start + answers[0], "rejected": start + answers[1]},
        {"prompt": start[:1], "chosen": start + answers[0], "rejected": start + answers[1]},
    ]
    expected = []
    for answer, scored in zip(answers, ("because<close>", "no<close>"), strict=True):
        tokenizer = chats.tokenizer_with()
        ids = tokenizer.encode(tokenizer.apply_chat_template(start + answer, tokenize=False))
        expected.append(-float(tiny.plain_nll(chats.MODEL, ids)[-len(tokenizer.encode(scored)) :].sum()))
    for item in scorer.choose(shapes).items:
        assert (item.logprobs, item.bytes) == (pytest.approx(expected, abs=1e-4), (7, 2))
    strings = scorer.choose([{"prompt": "why?", "choices": ["because", "no"]}], chat=True)
    assert strings.items == scorer.choose([{"prompt": start[2:], "choices": answers}]).items


def test_a_prompt_is_kept_before_choices_that_begin_with_the_same_answer():
    choices = [[assistant("hello"), user("why?"), assistant(last)] for last in ("because", "no")]
    items = [{"prompt": prompt, "choices": choices} for prompt in ("hi", [user("hi")])]
    text, turns = chats.scorer_with().choose(items).items
    assert text.logprobs == pytest.approx(turns.logprobs, abs=1e-4)


def test_a_preference_pair_of_whole_chats_needs_no_other_field(tmp_path):
    pair = {"chosen": [user("hi"), assistant("hello")], "rejected": [user("hi"), assistant("no")]}
    row, scorer = pair | {"instruction": "hi", "label": 1}, chats.scorer_with()
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    for items in ([row], ppl.read(tmp_path / "a.jsonl", choices="chosen,rejected")):
        assert scorer.choose(items).items == scorer.choose([pair]).items


def test_a_whole_table_is_refused(scorer):
    with pytest.raises(ppl.PplError, match="Pass its rows"):
        scorer.choose(pd.DataFrame(ITEMS))
