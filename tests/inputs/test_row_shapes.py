"""Every shape of a row gives the figure of the same conversation as plain messages, from every source."""

import csv
import json
import zlib
from contextlib import nullcontext
from functools import partial

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ppl
from ppl.cli.flags import InputFlags
from ppl.cli.inputs import read_source
from ppl.inputs import matching, shapes
from ppl.inputs.file_rows import file_source
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.reading import find_input_files
from tests import tiny
from tests.chats import MODEL, assistant, call, scorer_with, shown, user

SCORER = scorer_with()
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"properties": {key: {"type": "integer"}}}}}
    for name, key in (("boil", "cups"), ("pour", "mugs"))
]
TEA = "<open>user:Tea?<close><open>assistant:«Yes.<close>»"
MILK = "<open>user:Milk?<close><open>assistant:«No.<close>»"
ONLY_MILK = TEA.replace("«", "").replace("»", "") + MILK
BOIL = '<open>user:Tea?<close><open>assistant:«<call>boil{"cups": 2}<close>»'
POUR = '<open>tool:hot<close><open>assistant:«<call>pour{"mugs": 1}<close>»'
CHAT = [user("Tea?"), assistant("Yes."), user("Milk?"), assistant("No.")]
HOT = {"role": "tool", "content": "hot"}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def said(*turns):
    return [{"from": who, "value": text} for who, text in turns]


def rounds(first, second):
    calls = [assistant(None, tool_calls=[call(*each)]) for each in (("boil", first), ("pour", second))]
    return [user("Tea?"), calls[0], HOT, calls[1]]


SHAPES = {
    "tools": (
        {"messages": rounds({"cups": 2}, {"mugs": 1}), "tools": TOOLS},
        json.dumps(TOOLS) + BOIL + POUR,
    ),
    "JSON in strings": (
        {"messages": rounds('{"cups":2}', '{"mugs":1}'), "tools": json.dumps(TOOLS)},
        json.dumps(TOOLS) + BOIL + POUR,
    ),
    "function_call": (
        {
            "messages": [
                user("Tea?"),
                {"role": "assistant", "function_call": {"name": "boil", "arguments": '{"cups":2}'}},
            ]
        },
        BOIL,
    ),
    "parts": ({"messages": [user(parts("Te", "a?")), assistant(parts("Yes."))]}, TEA),
    **{
        key: (
            {
                "messages": [
                    CHAT[0],
                    assistant("Yes.", **{key: out}),
                    CHAT[2],
                    assistant("No.", **{key: kept}),
                ]
            },
            ONLY_MILK,
        )
        for key, out, kept in [
            ("weight", 0, 1),
            ("loss", False, True),
            ("loss_weight", 0.0, 1.0),
            ("loss_scale", 0.0, 1.0),
            ("train", False, None),
            ("trainable", False, True),
            ("step_loss_mask", 0, 1),
            ("masked", True, False),
        ]
    },
    "system": ({"messages": CHAT[:2], "system": "S"}, "<open>system:S<close>" + TEA),
    "system merged into a turn": ({"messages": CHAT[:2], "system": "Tea"}, TEA),
    "system inside a word": ({"messages": CHAT[:2], "system": "T"}, "<open>system:T<close>" + TEA),
    "Alpaca's system": (
        {"instruction": "Tea?", "output": "Yes.", "system": "Tea"},
        "<open>system:Tea<close>" + TEA,
    ),
    "ShareGPT": (
        {"conversations": said(("human", "Tea?"), ("gpt", "Yes.")), "system": "S"},
        "<open>system:S<close>" + TEA,
    ),
    "ShareGPT preference": (
        {"prompt": said(("human", "Tea?")), "chosen": said(("gpt", "Yes.")), "system": "S"},
        "<open>system:S<close>" + TEA,
    ),
    "ShareGPT with tools": (
        {
            "conversations": said(
                ("human", "Tea?"),
                ("function_call", '{"name": "boil", "arguments": {"cups": 2}}'),
                ("observation", "hot"),
                ("function_call", '{"name": "pour", "arguments": {"mugs": 1}}'),
            )
        },
        BOIL + POUR,
    ),
    "Alpaca": ({"instruction": "Tea?", "input": "", "output": "Yes."}, TEA),
    "Alpaca with all its fields": (
        {"instruction": "Milk", "input": "?", "output": "No.", "system": "S", "history": [["Tea?", "Yes."]]},
        "<open>system:S<close>" + TEA + MILK.replace("?", "\n?"),
    ),
    "Alpaca preference": (
        {"instruction": "Milk?", "chosen": "No.", "rejected": "Yes.", "history": [["Tea?", "Yes."]]},
        ONLY_MILK,
    ),
    "LlamaFactory preference": (
        {
            "conversations": said(("human", "Tea?"), ("gpt", "Yes."), ("human", "Milk?")),
            "chosen": said(("gpt", "No."))[0],
        },
        ONLY_MILK,
    ),
    "a whole chat beside chosen": ({"messages": CHAT, "chosen": True}, TEA + MILK),
    "a whole chat beside an instruction": ({"instruction": "Other", "chosen": CHAT}, TEA + MILK),
    "LlamaFactory parts": (
        {
            "messages": [
                user([{"type": "text", "value": "Tea?"}]),
                assistant([{"type": "tool_call", "value": '{"name": "boil", "arguments": {"cups": 2}}'}]),
            ]
        },
        BOIL,
    ),
    "completion": ({"prompt": CHAT[:3], "completion": CHAT[3:]}, ONLY_MILK),
    "preference": ({"prompt": CHAT[:1], "chosen": CHAT[1:2], "rejected": CHAT[3:]}, TEA),
    "prompt as text": ({"prompt": "Tea?", "chosen": CHAT[1:2]}, TEA),
    "prompt repeated": ({"prompt": "Tea?", "chosen": CHAT[:2], "rejected": CHAT[2:]}, TEA),
    "messages repeated": ({"prompt": CHAT[:3], "chosen": CHAT}, ONLY_MILK),
    "no prompt": ({"chosen": CHAT, "rejected": CHAT[:2]}, TEA + MILK),
}


def saved(folder, rows, format="jsonl"):
    path = folder / f"rows.{format}"
    if format == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif format == "csv":
        cells = [
            [value if isinstance(value, str) else json.dumps(value) for value in row.values()] for row in rows
        ]
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([list(rows[0]), *cells])
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(("row", "expected"), SHAPES.values(), ids=SHAPES)
def test_a_shape_is_the_same_chat_from_every_source(tmp_path, row, expected):
    files = [ppl.read(saved(tmp_path, [row], format), chat=True) for format in ("jsonl", "parquet", "csv")]
    padded = pa.Table.from_pylist([row]).to_pylist()
    for source in (row, padded, *files):
        assert shown(SCORER, source) == expected


def test_a_data_set_gives_no_call_the_arguments_of_another(tmp_path):
    datasets = pytest.importorskip("datasets")
    calls = [call("boil", {"cups": 2}), call("pour", {"mugs": 1})]
    rows = [{"prompt": CHAT[:1], "completion": [assistant("", tool_calls=[each])]} for each in calls]
    data = datasets.Dataset(pa.Table.from_pylist(rows))
    data.save_to_disk(tmp_path / "data")
    parquet = ppl.read(saved(tmp_path, rows, "parquet"), chat=True, limit=1)
    for source in (data.select([0]), ppl.read(dataset=tmp_path / "data", chat=True, limit=1), parquet):
        assert shown(SCORER, source) == BOIL


@pytest.mark.filterwarnings("error:Chats whose")
def test_a_prompt_or_a_system_field_that_the_messages_repeat_gives_no_warning():
    row = {"system": "S", "prompt": "Tea?\n", "chosen": [{"role": "system", "content": "S"}, *CHAT[:2]]}
    assert shown(SCORER, row) == "<open>system:S<close>" + TEA


def test_a_system_field_is_listed_only_where_it_is_read(tmp_path):
    row = {"system": "S", "prompt": "Tea?", "chosen": "Yes.", "rejected": "No."}
    path = saved(tmp_path, [row])
    with pytest.warns(ppl.PplWarning, match='"system" is left out'):
        plain = [SCORER.score(row), SCORER.score(ppl.read(path, prompt_field="prompt")), SCORER.choose(row)]
    chats = [SCORER.score(ppl.read(path, chat=True)), SCORER.choose(row, chat=True)]
    assert [("system" in it.fields, "is left out" in str(it.warnings)) for it in plain + chats] == [
        *[(False, True)] * 3,
        *[(True, False)] * 2,
    ]


@pytest.mark.parametrize(
    "row", [{"instruction": "a", "output": "b"}, {"conversations": CHAT}, {"prompt": "a", "chosen": "b"}]
)
def test_a_text_beside_an_answer_is_refused_in_python(row):
    with pytest.raises(ppl.PplError, match='either "text" or'):
        SCORER.score([row | {"text": "a b"}])


def test_an_array_of_chats_is_read_under_the_suffix_jsonl(tmp_path):
    path = saved(tmp_path, [[{"id": 1, "messages": CHAT[:2]}]])
    assert shown(SCORER, ppl.read(path, chat=True)) == TEA


def test_chats_are_read_from_the_csv_that_pandas_writes(tmp_path):
    pd.DataFrame({"messages": [CHAT[:2]]}).to_csv(tmp_path / "rows.csv")
    assert shown(SCORER, ppl.read(tmp_path / "rows.csv", chat=True)) == TEA


def test_a_null_in_a_row_of_pandas_is_a_null():
    rows = pd.DataFrame([{"messages": CHAT[:2]}, {"messages": CHAT, "tools": TOOLS}]).to_dict("records")
    assert shown(SCORER, rows[0]) == TEA


@pytest.mark.parametrize("answer", ['[{"name": "Ann", "role": "nurse"}]', '[{"from": "A", "value": "B"}]'])
def test_an_answer_in_json_is_not_taken_for_messages(tmp_path, answer):
    path = saved(tmp_path, [{"prompt": "Tea?", "completion": answer}])
    assert shown(SCORER, ppl.read(path, chat=True)) == TEA.replace("Yes.", answer)


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"chosen": CHAT}, {"field": "chosen"}),
        ({"prompt": CHAT[:1], "completion": CHAT[1:2]}, {"prompt_field": "prompt"}),
        ({"prompt": "Tea?", "completion": json.dumps(CHAT[1:2])[:-4]}, {"chat": True}),
    ],
)
def test_messages_in_a_cell_are_not_scored_as_text(tmp_path, row, flags):
    with pytest.raises(ppl.PplError, match=r"line 2: .*a chat's messages"):
        ppl.read(saved(tmp_path, [row], "csv"), **flags)


def test_a_prompt_that_a_whole_chat_lacks_is_refused_until_it_is_left_out(tmp_path):
    row = {"prompt": "Some context.", "chosen": CHAT[:2], "rejected": [CHAT[0], CHAT[3]]}
    for job in (SCORER.score, SCORER.choose):
        with pytest.raises(ppl.PplError, match=r"do not repeat its prompt.*--prompt-field ''"):
            job([row])
    assert shown(SCORER, ppl.read(saved(tmp_path, [row]), chat=True, prompt_field="")) == TEA


def test_a_choice_has_the_bytes_of_its_text_in_whatever_form_it_is_saved():
    choices = [[assistant(parts("Ye", "s."))], said(("gpt", "Né"))]
    (item,) = SCORER.choose({"prompt": "Tea?", "choices": choices}).items
    assert (item.bytes, item.characters) == ((4, 3), (4, 2))


def test_a_null_argument_in_json_stays():
    row = {"messages": [user("Tea?"), assistant("", tool_calls=[call("boil", {"cups": None})])]}
    assert shown(SCORER, row) == BOIL.replace("2", "null")


ALPACA = {"instruction": "Tea{input}", "input": "?", "output": "Yes.", "text": "all of it"}
PAIR = {"prompt": "Tea?", "chosen": "Yes.", "rejected": "No."}


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        ({"messages": CHAT}, {"chat": True, "last_turn": True}, ONLY_MILK),
        (PAIR, {"chat": True}, TEA),
        (PAIR, {"chat": True, "field": "rejected"}, TEA.replace("Yes", "No")),
        (PAIR, {"prompt_field": "prompt", "field": "rejected"}, "Tea?«No.»"),
        ({"q": "Tea?", "a": "Yes."}, {"chat": True, "prompt_field": "q"}, TEA),
        ({"prompt": CHAT[:1], "completion": CHAT[1:2]}, {"prompt_field": "prompt"}, TEA),
        (ALPACA, {"prompt": "{{{instruction}}} {input}"}, "{Tea{input}} ?«Yes.»"),
        (
            ALPACA | {"instruction": "Tea?", "input": None},
            {"prompt": "{instruction}{input}", "chat": True},
            TEA,
        ),
        (ALPACA, {"prompt_field": "instruction"}, "Tea{input}\n?«Yes.»"),
        (ALPACA, {"chat": True}, TEA.replace("?", "{input}\n?")),
        (PAIR, {"prompt_field": "prompt", "separator": " "}, "Tea?« Yes.»"),
        (
            {"qa": {"q": ["Tea", "?"], "a": "Yes."}},
            {"prompt": "{qa.q[1]}{qa.q[0]}.", "field": "qa.a"},
            "?Tea.«Yes.»",
        ),
        ({"n": 2, "a.b": "+", "sum": "4"}, {"prompt": "{n}{a.b}{n}="}, "2+2=«4»"),
    ],
)
@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_flags_choose_the_prompt_and_the_answer(tmp_path, row, flags, expected, format):
    assert shown(SCORER, ppl.read(saved(tmp_path, [row], format), **flags)) == expected


def test_the_command_reads_a_backslash_n_in_the_prompt_as_a_line_break(tmp_path):
    flags = InputFlags(prompt=r"{input}\n\\n", separator=r"\t")
    source = read_source([str(saved(tmp_path, [ALPACA]))], flags, False)
    assert shown(SCORER, source) == "?\n\\n«\tYes.»"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [user([{"type": "image_url", "image_url": "a.png"}]), CHAT[1]]}, "type 'image_url'"),
        ({"messages": [CHAT[0], assistant("", tool_calls=[call("f", "{oops")])]}, "arguments must be JSON"),
        ({"messages": [CHAT[0], assistant("", tool_calls=[{"id": "1"}])]}, "needs a function"),
        ({"messages": [CHAT[0], assistant("A", weight=0.5)]}, "0 or 1"),
        ({"messages": [CHAT[0], assistant("A", loss="false")]}, "0 or 1"),
        ({"messages": [CHAT[0], assistant("AB", train_detail=[{"end_offset": 0, "train": False}])]}, "whole"),
        ({"messages": [CHAT[0], assistant(4)]}, "content must be text"),
        ({"messages": [CHAT[0], assistant("\ud800")]}, "lone surrogate"),
        ({"messages": [{"speaker": "a", "text": "b"}]}, "list of messages"),
        ({"messages": [user("<image>Tea?"), CHAT[1]], "images": ["a.png"]}, "only text"),
        ({"messages": "Tea?"}, "--prompt-field"),
        ({"messages": CHAT, "tools": "boil"}, "must be JSON"),
    ],
)
def test_what_cannot_be_scored_is_a_bad_row(tmp_path, row, message):
    path = saved(tmp_path, [{"messages": CHAT}, row])
    with pytest.raises(ppl.PplError, match="line 2: .*" + message):
        SCORER.score(ppl.read(path, chat=True))
    assert SCORER.score(ppl.read(path, chat=True, skip_bad_rows=True)).skipped_rows == 1


IDS, MASK = [5, 6, 7, 8, 9, 10, 11], [0, 0, 1, 0, 1, 1, 1]


@pytest.mark.parametrize(
    "row",
    [
        {"completion_mask": MASK, "position_ids": [0, 1, 2, 0, 1, 2, 3]},
        {"input_ids": [*IDS, 0], "attention_mask": [1, 1, 1, 2, 2, 2, 2, 0], "completion_mask": [*MASK, 0]},
        {"completion_mask": MASK, "attention_mask": [1, 1, 1, 2, 2, 2, 2], "position_ids": list(range(7))},
        {"assistant_masks": [bool(bit) for bit in MASK], "seq_lengths": [3, 4]},
        {"assistant_masks": [1, 1, 1, 0, 1, 1, 1], "labels": [5, -100, *IDS[2:]], "seq_lengths": [3, 4]},
        {
            "input_ids": [*IDS, 0],
            "attention_mask": [1] * 7 + [0],
            "completion_mask": [*MASK, 1],
            "seq_lengths": [3, 5],
        },
    ],
)
def test_packed_ids_are_scored_as_their_documents_under_their_masks(tmp_path, row):
    rows = [{"input_ids": IDS} | row] * 2
    first, second = (
        pytest.approx(float(tiny.plain_nll(MODEL, ids)[at:].sum()), rel=1e-5)
        for ids, at in ((IDS[:3], 1), (IDS[3:], 0))
    )
    columns = {name: [value, value] for name, value in rows[0].items()}
    for source in (
        rows,
        columns,
        *(ppl.read(saved(tmp_path, rows, format)) for format in ("jsonl", "parquet", "csv")),
    ):
        found = [(each.index, each.tokens, each.nll) for each in SCORER.documents(source)]
        assert found == [(0, 1, first), (1, 3, second), (2, 1, first), (3, 3, second)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"seq_lengths": [3, 3]}, "add up to 6"),
        ({"completion_mask": [1]}, "must match"),
        ({"assistant_masks": IDS}, "0 and 1"),
        ({"input_ids": [IDS, IDS], "labels": 1}, "flat sequence"),
    ],
)
def test_masks_and_lengths_must_fit_the_ids(fields, message):
    with pytest.raises(ppl.PplError, match=message):
        SCORER.score({"input_ids": IDS} | fields)


def test_a_new_shape_is_one_entry_for_python_and_every_format(tmp_path, monkeypatch, request):
    mode = shapes.Mode
    added = [
        shapes.Shape("item", ("sol1", "sol2"), mode.CHOICES | mode.PYTHON_ITEM, "{goal}", "label"),
        shapes.Shape("completion", ("said",), mode.CHAT | mode.PYTHON, "{asked}?"),
    ]
    monkeypatch.setattr(shapes, "SHAPES", [*shapes.SHAPES, *added])
    request.addfinalizer(matching._find_python_layout.cache_clear)
    item, pair = {"goal": "Tea?", "sol1": "Yes.", "sol2": "No.", "label": 1}, {"asked": "Tea", "said": "Yes."}
    expected = SCORER.choose([{"prompt": "Tea?", "choices": ["Yes.", "No."], "answer": 1}]).items
    assert SCORER.choose([item]).items == expected
    assert shown(SCORER, pair) == "Tea?«Yes.»"
    for format in ("jsonl", "csv", "parquet"):
        assert SCORER.choose(ppl.read(saved(tmp_path, [item], format), choices="choices")).items == expected
        assert shown(SCORER, ppl.read(saved(tmp_path, [pair], format), chat=True)) == TEA
    del item["goal"]
    with pytest.raises(ppl.PplError, match='no field "choices"'):
        ppl.read(saved(tmp_path, [item]), choices="choices")


@pytest.mark.parametrize(
    ("row", "flags", "stored"),
    [
        ({"text": "Tea?", "input_ids": [5]}, {}, "Tea?"),
        ({"Labels": [5], "input_ids": [5]}, {}, "{'input_ids': [5], 'labels': [5]}"),
        ({"system": "S", "conversations": CHAT}, {"chat": True}, f"{{'messages': {CHAT}, 'system': 'S'}}"),
        ({"chosen": CHAT}, {"chat": True}, f"{{'messages': {CHAT}}}"),
        (PAIR | {"system": "S"}, {"prompt_field": "prompt"}, "{'prompt': 'Tea?', 'completion': 'Yes.'}"),
        (
            PAIR | {"system": "S"},
            {"chat": True},
            f"{{'prompt': 'Tea?', 'completion': {CHAT[1:2]}, 'system': 'S'}}",
        ),
    ],
)
def test_a_row_has_the_checksum_that_run_folders_store(tmp_path, row, flags, stored):
    (found,) = ppl.read(saved(tmp_path, [row]), **flags).rows()
    assert found.checksum() == zlib.crc32(stored.encode())


@pytest.mark.parametrize(
    ("row", "flags", "stored"),
    [
        (ALPACA, {"prompt_field": "instruction"}, "{'prompt': 'Tea{input}', 'completion': 'all of it'}"),
        ({"conversations": CHAT[:3], "chosen": CHAT[3]}, {"chat": True}, f"{{'messages': {CHAT[:3]}}}"),
        ({"prompt": "Te", "text": "a"}, {"prompt_field": "prompt"}, "{'prompt': 'Te', 'completion': 'a'}"),
    ],
)
def test_the_rows_of_a_released_run_are_read_again_as_it_read_them(tmp_path, row, flags, stored):
    files = find_input_files([saved(tmp_path, [row])], None, ())
    (found,) = file_source(files, ReadOptions(**flags)).rows()
    assert found.checksum() == zlib.crc32(stored.encode())


def test_a_new_run_of_alpaca_is_filtered_and_keeps_its_fields(tmp_path):
    path = saved(tmp_path, [ALPACA, ALPACA | {"output": "Never."}])
    for _ in range(2):
        result = SCORER.score(
            ppl.read(path, prompt_field="instruction", separator="\n"), out=tmp_path / "run"
        )
        assert result.to_dict()["fields"] == {"prompt": "instruction, input", "completion": "output"}
    assert ppl.filter_rows(tmp_path / "run", path, keep=":50", out=tmp_path / "kept").kept_rows == 1


def test_alpacas_history_is_not_dropped_from_a_plain_prompt(tmp_path):
    path = saved(tmp_path, [ALPACA | {"history": [["Milk?", "No."]]}])
    with pytest.raises(ppl.PplError, match=r'"history" is part of a chat. Add --chat'):
        ppl.read(path, prompt_field="instruction")


@pytest.mark.parametrize(
    ("pairs", "is_refused"),
    [
        ([("a red", "fox")], True),
        ([("Go.", "Now"), ("рыжая", "лиса"), ("a café", "opens")], True),
        ([("un", "tie"), ("a red", " fox")], False),
        ([("红色的", "狐狸"), ("红色的", "fox"), ("1", "2")], False),
    ],
)
def test_a_file_whose_words_would_mostly_be_glued_needs_a_separator(tmp_path, pairs, is_refused):
    path = saved(tmp_path, [{"context": one, "continuation": other} for one, other in pairs])
    read = partial(ppl.read, path, prompt_field="context", field="continuation")
    with pytest.raises(ppl.PplError, match="--separator ' '") if is_refused else nullcontext():
        assert len(list(read().rows())) == len(pairs)
    assert [row.content["completion"] for row in read(separator="").rows()] == [pair[1] for pair in pairs]


def test_a_field_named_chat_does_not_make_an_item_a_chat():
    item = {"prompt": "Tea?", "choices": ["Yes.", "No."]}
    assert SCORER.choose([item | {"chat": "support"}]).items == SCORER.choose([item]).items
