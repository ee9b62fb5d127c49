"""`choose`, against the model's own logits and against lm-eval."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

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
    metrics = [{"metric": name} for name in ("acc", "acc_bytes")]
    fields = {"doc_to_text": "prompt", "doc_to_choice": "choices", "doc_to_target": "answer"}
    local_tasks.write_task(
        tmp_path, "items", items, output_type="multiple_choice", metric_list=metrics, **fields
    )
    theirs = local_tasks.run(HFLM(MODEL, tokenizer=TOKENIZER), str(tmp_path), ["items"])
    ours, figures = scorer.choose(items, separator=" "), theirs["results"]["items"]
    assert (ours.accuracy, ours.accuracy_per_byte) == pytest.approx(
        (figures["acc,none"], figures["acc_bytes,none"])
    )
    assert ours.accuracy != ours.accuracy_per_byte
    assert [logprob for item in ours.items for logprob in item.logprobs] == pytest.approx(
        [logprob for logprob, _ in local_tasks.responses(theirs, "items")], abs=1e-4
    )


@pytest.mark.parametrize("bos", ["auto", "never", "window"])
def test_without_a_prompt_the_first_word_counts(bos):
    pair = ["the penguin", "a penguin"]
    (item,) = ppl.Scorer(MODEL, TOKENIZER, bos=bos).choose({"choices": pair}).items
    assert item.logprobs == pytest.approx([own_logprob("", choice) for choice in pair], abs=1e-4)


@pytest.mark.parametrize("answer", [1, 1.0, True, "1", " b", "B", "warm"])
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
        *(
            ({"choices": ["a", "b"], "answer": bad}, "none of its 2")
            for bad in (2, -1, 0.5, None, "C", "", [0])
        ),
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


@pytest.mark.parametrize(
    ("name", "role"),
    [("question", "prompt"), ("Prompt", "prompt"), ("answerKey", "answer"), ("gold_index", "answer")],
)
def test_a_field_that_looks_like_an_unread_prompt_or_answer_is_refused(scorer, name, role):
    item = {name: "B", "choices": ["a", "b"]}
    with pytest.raises(ppl.PplError, match=f'"{name}" looks like the {role}.*rename it to "{role}"'):
        scorer.choose([item])
    settled = scorer.choose([item | {"prompt": "", "answer": 0}])
    assert settled.items[0].logprobs == pytest.approx([own_logprob("", "a"), own_logprob("", "b")], abs=1e-4)


def test_a_preference_pair_of_whole_chats_needs_no_other_field(tmp_path):
    pair = {"chosen": [user("hi"), assistant("hello")], "rejected": [user("hi"), assistant("no")]}
    row, scorer = pair | {"instruction": "hi", "label": 1}, chats.scorer_with()
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    for items in ([row], ppl.read(tmp_path / "a.jsonl", choices="chosen,rejected")):
        assert scorer.choose(items).items == scorer.choose([pair]).items


def test_a_whole_table_is_refused(scorer):
    with pytest.raises(ppl.PplError, match="Pass its rows"):
        scorer.choose(pd.DataFrame(ITEMS))
