"""The items of well-known tasks, in rows of our own, and how a file's answers are read."""

import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl
from ppl.inputs.fields import merge_roles
from ppl.inputs.matching import standardize_row
from ppl.inputs.rows import as_source
from ppl.inputs.shapes import Mode

Q, P = "What melts?", "It is warm."
FOUR = ["oak", "ice", "tin", "fog"]
THREE, TWO = FOUR[:3], FOUR[:2]
ASKED = [{"from": "human", "value": Q}]
REPLIES = [{"from": "gpt", "value": each} for each in TWO]
CHATS = [[{"role": "user", "content": Q}, {"role": "assistant", "content": each}] for each in TWO]


def spread(names, values=FOUR):
    return dict(zip(names.split(), values, strict=False))


def labelled(labels="ABCD"):
    return {"text": FOUR, "label": list(labels)}


# Each row, with the prompt, the choices and the right ones that it stands for.
TASKS = {
    "ARC": ({"id": "a", "question": Q, "choices": labelled("1234"), "answerKey": "2"}, Q, FOUR, 1),
    "ARC by its authors": (
        {"question": {"stem": Q, "choices": pd.DataFrame(labelled()).to_dict("records")}, "answerKey": "B"},
        *(Q, FOUR, 1),
    ),
    "CommonsenseQA": (
        {"question": Q, "question_concept": "ice", "choices": labelled(), "answerKey": "B"},
        Q,
        FOUR,
        1,
    ),
    "OpenBookQA": ({"question_stem": Q, "choices": labelled(), "answerKey": "B"}, Q, FOUR, 1),
    "HellaSwag": ({"ind": 2, "ctx_a": P, "ctx": Q, "endings": FOUR, "label": "1"}, Q, FOUR, 1),
    "PIQA": ({"goal": Q, **spread("sol1 sol2"), "label": 1}, Q, TWO, 1),
    "SciQ": (
        {"question": Q, **spread("distractor1 distractor2 distractor3 correct_answer"), "support": P},
        *(Q, FOUR, 3),
    ),
    "SIQA": (
        {"context": P, "question": Q, **spread("answerA answerB answerC"), "label": "2"},
        f"{P} {Q}",
        THREE,
        1,
    ),
    "Winogrande": (
        {"sentence": "The _ melts.", **spread("option1 option2"), "answer": "1"},
        "The _ melts.",
        TWO,
        0,
    ),
    "MMLU": ({"question": Q, "subject": "x", "choices": FOUR, "answer": 1}, Q, FOUR, 1),
    "MMLU in columns": ({"input": Q, **spread("A B C D"), "target": "B"}, Q, FOUR, 1),
    "TruthfulQA": ({"question": Q, "mc1_targets": {"choices": [*TWO, ""], "labels": [0, 1, 0]}}, Q, TWO, 1),
    "TruthfulQA by its authors": ({"question": Q, "mc1_targets": {"oak": 0, "ice": 1}}, Q, TWO, 1),
    "marks as text": ({"question": Q, "choices": {"oak": "0", "ice": "1"}}, Q, TWO, 1),
    "TruthfulQA's table": (
        {"Question": Q, "Best Answer": "oak", "Incorrect Answers": "ice; tin"},
        Q,
        THREE,
        0,
    ),
    "BoolQ": ({"question": Q, "answer": True, "passage": P}, f"{P}\n{Q}", ["no", "yes"], 1),
    "BoolQ in SuperGLUE": (
        {"question": Q, "passage": P, "idx": 1, "label": 0},
        f"{P}\n{Q}",
        ["no", "yes"],
        0,
    ),
    "MedQA": ({"question": Q, "answer": "ice", "options": spread("A B C D"), "answer_idx": "B"}, Q, FOUR, 1),
    "MedQA on the hub": (
        {"sent1": Q, "sent2": "", **spread("ending0 ending1 ending2 ending3"), "label": 1},
        Q,
        FOUR,
        1,
    ),
    "MedMCQA": ({"question": Q, **spread("opa opb opc opd"), "cop": 1, "choice_type": "single"}, Q, FOUR, 1),
    "AGIEval": ({"query": Q, "choices": FOUR, "gold": [1, 2]}, Q, FOUR, 1, 2),
    "AGIEval by its authors": (
        {"passage": None, "question": Q, "options": FOUR, "label": "B", "answer": None},
        *(Q, FOUR, 1),
    ),
    "a passage": ({"question": Q, "context": P, "choices": FOUR, "label": 1}, f"{P}\n{Q}", FOUR, 1),
    "BLiMP": ({"sentence_bad": "ice", "sentence_good": "oak", "pair_id": 1, "simple": True}, None, TWO, 0),
    "RewardBench": ({"prompt": Q, **spread("chosen rejected"), "id": 1, "answer": "ice"}, Q, TWO, 0),
    "RewardBench 2": ({"prompt": Q, "chosen": TWO, "rejected": FOUR[2:], "num_correct": 2}, Q, FOUR, 0, 1),
    "LlamaFactory": (
        {"conversations": ASKED, **spread("chosen rejected", REPLIES)},
        ASKED,
        [[it] for it in REPLIES],
        0,
    ),
    "LlamaFactory as Alpaca": (
        {"instruction": Q, "input": P, **spread("chosen rejected")},
        f"{Q}\n{P}",
        TWO,
        0,
    ),
    "LlamaFactory as chats": (spread("chosen_messages rejected_messages", CHATS), None, CHATS, 0),
    "booleans": ({"prompt": Q, "choices": ["True", "False"], "answer": True}, Q, ["True", "False"], 0),
    "labels from 1": ({"prompt": Q, "choices": labelled("1234"), "answer": 1}, Q, FOUR, 0),
    "marked objects": (
        {"stem": Q, "choices": [{"text": it, "label": it[0], "is_correct": it == "tin"} for it in FOUR]},
        *(Q, FOUR, 2),
    ),
    "labels as marks": ({"problem": Q, "choices": labelled([0, 0, 1, 0])}, Q, FOUR, 2),
    "two marks": ({"choices": [{"text": "oak", "label": 0}, {"text": "ice", "label": 1}]}, None, TWO, 1),
    "two numbers": ({"choices": {"text": TWO, "label": [0, 1]}, "answer": 0}, None, TWO, 0),
    "marks beside an answer": ({"choices": labelled([0, 1, 0, 0]), "answer": "1"}, None, FOUR, 1),
    "a context": ({"context": P, "prompt": Q, "choices": FOUR}, f"{P}\n{Q}", FOUR, 0),
    "a context in the prompt": ({"context": P, "prompt": f"{P} {Q}", "choices": FOUR}, f"{P} {Q}", FOUR, 0),
    "MedQA with numbers": (
        {"options": spread("A B C D", "2103"), "answer": "2", "answer_idx": "A"},
        *(None, list("2103"), 0),
    ),
    "MedQA with letters": (
        {"options": spread("A B C", "BCA"), "answer": "A", "answer_idx": "C"},
        *(None, list("BCA"), 2),
    ),
    "text in a list": ({"choices": FOUR, "answer": ["tin"]}, None, FOUR, 2),
    "text in capitals": ({"choices": FOUR, "answer": "Tin"}, None, FOUR, 2),
    "text after its letter": ({"choices": FOUR, "answer": "(C) tin"}, None, FOUR, 2),
    "metadata": (
        {"choices": TWO, "source": "A book of things that melt.", "meta": {"id": 1, "answer_type": "noun"}},
        *(None, TWO, 0),
    ),
    "a described pair": ({**spread("good bad"), "description": "Nouns that do not agree."}, None, TWO, 0),
    "no answer": ({"id": 1, "prompt": Q, "choices": FOUR, "topic": "heat"}, Q, FOUR, 0),
}


def save(folder, rows, format="jsonl"):
    path = folder / f"rows.{format}"
    if format == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        getattr(pd.DataFrame(rows), f"to_{format}")(path)
    return path


def read_answers(path, **flags):
    """Each row's right choice, or its error."""
    items = (row.content for row in ppl.read(path, **{"choices": True, "skip_bad_rows": True} | flags).rows())
    return [str(item) if isinstance(item, Exception) else item.right[0] for item in items]


def with_answers(answers, choices=THREE):
    return [{"choices": choices, "answer": answer} for answer in answers]


@pytest.mark.parametrize("task", TASKS)
def test_a_task_is_read_with_no_flags_from_every_source(tmp_path, task):
    row, prompt, choices, *right = TASKS[task]
    files = (ppl.read(save(tmp_path, [row], it), choices=True) for it in ("jsonl", "json", "csv", "parquet"))
    for source in (as_source([row]), *files):
        (item,) = (standardize_row(each, Mode.PYTHON_ITEM).content for each in source.rows())
        assert (item.prompt, item.choices, list(item.right)) == (prompt, choices, right)


def test_a_header_with_spaces_for_underscores_names_the_same_shape(tmp_path):
    row = {"Prompt": Q, "Chosen": TWO, "Rejected": FOUR[2:], "Num Correct": 2}
    ((item,),) = [[each.content for each in ppl.read(save(tmp_path, [row], "csv"), choices=True).rows()]]
    assert (item.choices, list(item.right)) == (FOUR, [0, 1])


def test_a_list_of_prompts_is_not_proposed_as_the_choices(tmp_path):
    row = {"context_options": [Q, P], "continuation": "It melts.", "gold": 0}
    with pytest.raises(ppl.PplError, match="FIELD,FIELD"):
        list(ppl.read(save(tmp_path, [row]), choices=True).rows())


def test_a_data_set_is_read_as_its_file_is(datasets):
    for task in ("PIQA", "BoolQ", "ARC by its authors", "RewardBench 2"):
        row, prompt, choices, *right = TASKS[task]
        datasets.Dataset.from_list([row]).save_to_disk(task)
        ((item,),) = [[each.content for each in ppl.read(dataset=task, choices=True).rows()]]
        assert (item.prompt, item.choices, list(item.right)) == (prompt, choices, right)


def test_arrays_are_read_as_datasets_writes_them_to_csv(datasets, tmp_path):
    for task in ("TruthfulQA", "AGIEval", "text in a list", "labels as marks", "marked objects"):
        row, _, choices, *right = TASKS[task]
        datasets.Dataset.from_list([row]).to_csv(tmp_path / "a.csv")
        (item,) = (each.content for each in ppl.read(tmp_path / "a.csv", choices=True).rows())
        assert (item.choices, list(item.right)) == (choices, right)


def test_a_field_that_the_prompt_quotes_may_still_be_the_answer(tmp_path):
    path = save(tmp_path, with_answers([2]))
    with pytest.raises(ppl.PplError, match="could be the answer"):
        read_answers(path, prompt="Not {answer}:")
    assert read_answers(path, prompt="Not {answer}:", answer_field="answer") == [2]


def test_mmlus_own_files_have_no_header(tmp_path):
    (tmp_path / "a.csv").write_text('"Two\nlines?",A,B,None,D,C\nWhich?,B,A,choices,4,A\n')
    items = [row.content for row in ppl.read(tmp_path / "a.csv", choices=True, prompt="Q: {question}").rows()]
    assert [(it.prompt, it.choices[2], it.right) for it in items] == [
        ("Q: Two\nlines?", "None", (2,)),
        ("Q: Which?", "choices", (0,)),
    ]


def test_the_fields_that_were_read_are_named(tmp_path):
    (row,) = ppl.read(save(tmp_path, [TASKS["BoolQ"][0]]), choices=True).rows()
    assert dict(row.fields)["choices"] == '"no" and "yes"'
    rows = ppl.read(save(tmp_path, [TASKS["SIQA"][0]]), choices=True).rows()
    assert merge_roles(row.fields for row in rows) == {
        "prompt": "context, question",
        "choices": "answerA, answerB, answerC",
        "answer": "label",
        "answer_format": "numbers from 1",
    }


NOTATIONS = [lambda at, _: at, lambda at, _: at + 1, lambda at, _: "abc"[at], lambda at, choices: choices[at]]


@given(
    st.lists(st.tuples(st.permutations(["0", "1", "b"]), st.integers(0, 2)), max_size=6),
    st.sampled_from(NOTATIONS),
    st.sampled_from([str, lambda answer: answer]),
)
def test_one_row_that_is_clear_settles_the_notation_of_all(tmp_path_factory, items, notation, spell):
    items += [(THREE, 0), (THREE, 2)]
    rows = [{"choices": choices, "answer": spell(notation(at, choices))} for choices, at in items]
    assert read_answers(save(tmp_path_factory.getbasetemp(), rows)) == [at for _, at in items]


@pytest.mark.parametrize(
    ("answers", "flags", "right"),
    [
        ([1, 2], {}, [1, 2]),
        ([1, 2], {"answers_from": 1}, [0, 1]),
        ([[1], [2], "[1]"], {"answers_from": 1}, [0, 1, 0]),
        ([[0, 1, 0]], {"answers_from": 1}, [1]),
        ([1, 2, 3], {"limit": 1}, [0]),
        ([1] * 1001 + [3], {}, [0] * 1001 + [2]),
    ],
)
def test_numbers_count_from_0_unless_something_says_otherwise(tmp_path, answers, flags, right):
    assert read_answers(save(tmp_path, with_answers(answers)), **flags) == right


@pytest.mark.parametrize(
    ("header", "answers", "right"),
    [
        ("x1,x2", "11", [0, 0]),
        ("x1,x2", "10", [1, 0]),
        ("x2,x1", "1", [1]),
        ("B,A", "A", [1]),
        ("x,y", "y", [1]),
        ("sol2,sol1", "1", [0]),
    ],
)
def test_the_names_of_the_choices_fields_say_what_an_answer_means(tmp_path, header, answers, right):
    (tmp_path / "a.csv").write_text(f"goal,{header},label\n" + "".join(f"Q,B,A,{it}\n" for it in answers))
    assert read_answers(tmp_path / "a.csv", choices=header) == right


@pytest.mark.parametrize("choices", ["rejected,chosen", "wrong,correct_ending"])
def test_the_right_choice_is_known_by_its_name_in_any_order(tmp_path, choices):
    assert read_answers(save(tmp_path, [spread(choices.replace(",", " "))]), choices=choices) == [1]


def test_each_file_is_decided_by_itself(tmp_path):
    save(tmp_path, with_answers([1, 3]))
    save(tmp_path, with_answers([1, 0]), "parquet")
    assert read_answers(tmp_path) == [0, 2, 1, 0]


@pytest.mark.parametrize(
    ("rows", "bad", "cause"),
    [
        (with_answers([1, 3, 0]), 1, "read as numbers from 0"),
        (with_answers(["A", 1, "B"]), 1, "read as letters"),
        (with_answers([1, None, 0]), 1, "no answer"),
        ([{"choices": THREE}, *with_answers([1])], 0, "no answer"),
        ([*with_answers(["0"], ["0", "1"]), *with_answers(["1"], ["1", "0"])], 1, "could be the text"),
    ],
)
def test_a_row_that_does_not_fit_its_file_is_a_bad_row(tmp_path, rows, bad, cause):
    found = read_answers(save(tmp_path, rows))
    assert [cause in str(each) for each in found] == [at == bad for at in range(len(rows))]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"choices": THREE, "key": key} for key in "CA"], "--answer-field key"),
        ([{"choices": THREE, "key": key} for key in ("C", "N/A", "A")], "--answer-field key"),
        ([{"choices": THREE, "meta": {"key": "C"}}], "--answer-field meta.key"),
        ([{"choices": THREE, "groundTruth": "the third"}], "--answer-field groundTruth"),
        ([{"choices": {"text": TWO, "label": [0, 1]}, "key": 0}], "--answer-field key"),
        ([{"choices": [{"text": it, "wrong": it != "ice"} for it in THREE]}] * 2, "could say which is right"),
        ([{"passage": P, "question": Q, **spread("choice1 choice2"), "label": 1}] * 2, "choice1,choice2"),
        ([{"passage": P, "question": Q, "answers": TWO, "answer": 1}] * 2, "--choices answers"),
        ([{"passage": P, "question": Q, "answer": "B"}] * 2, "not those of a known task"),
        ([{"riddle": it, "choices": THREE} for it in ("Heat", Q)], "--prompt-field riddle"),
        ([{"context": P, "riddle": Q, "choices": THREE}], "--prompt-field riddle"),
        ([{"wiki_passage": P, "question": Q, "choices": THREE}], "--prompt-field wiki_passage"),
        ([{"riddle": Q, **spread("chosen rejected")}], "--prompt-field riddle"),
        ([{"context": P, "prompt": ASKED, **spread("chosen rejected")}] * 2, "lacks the text"),
        *(
            (
                [{name: P, "question": "cause", **spread("x1 x2"), "label": 1}] * 2,
                rf"{{{name}}}..{{question}}",
            )
            for name in ("premise", "flores_passage")
        ),
        (with_answers([-1, -1]), "split that has answers"),
        (with_answers(["", ""]), "split that has answers"),
        (with_answers(["heat", "cold", "ice"]), "split that has answers"),
        ([{"choices": THREE}] * 1000 + with_answers([1]), "line 1001: this row has an answer"),
        ([{"goal": Q, **spread("sol1 sol2")}] * 2, "file of their own"),
        ([{"sentence": Q, **spread("option1 option2 option3"), "answer": 1}] * 2, "option1,option2,option3"),
    ],
)
def test_an_answer_is_never_guessed_even_if_bad_rows_are_skipped(tmp_path, rows, cause):
    with pytest.raises(ppl.PplError, match=cause):
        read_answers(save(tmp_path, rows))
