"""Every format gives back the documents that an independent writer put in."""

import bz2
import csv
import gzip
import io
import json
import lzma
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppl import PplError, read
from ppl.errors import BadRowError
from ppl.inputs.chats import Chat, ChatReading
from ppl.inputs.readers import json_values as json_reader
from ppl.inputs.readers import limits
from ppl.inputs.shapes import make_documents

TABLES = ["jsonl", "json", "csv", "tsv", "parquet"]
TEXTS = ['A "café", closed; late.', "", "two\r\nlines\n", " <|endoftext|>\t🙂\u2028", "null"]
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def serialized(records, format):
    if format == "jsonl":
        return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()
    if format == "json":
        return json.dumps(records, indent=1).encode()
    if format == "parquet":
        sink = io.BytesIO()
        pq.write_table(pa.Table.from_pylist(records), sink)
        return sink.getvalue()
    text = io.StringIO(newline="")
    writer = csv.writer(text, delimiter="," if format == "csv" else "\t")
    writer.writerow(records[0])
    for record in records:
        writer.writerow(json.dumps(value) if isinstance(value, list) else value for value in record.values())
    return text.getvalue().encode()


def saved(folder, records, format):
    path = folder / f"rows.{format}"
    path.write_bytes(serialized(records, format))
    return path


def numbered(texts):
    return [{"id": number, "text": text} for number, text in enumerate(texts)]


def contents(*paths, **flags):
    return [row.content for row in read(*paths, **flags).rows()]


@pytest.mark.parametrize("format", TABLES)
@given(texts=st.lists(st.text(st.characters(codec="utf-8") | st.sampled_from('",;\t\r\n\\ ')), min_size=1))
def test_any_texts_come_back_unchanged_with_their_ids(tmp_path_factory, format, texts):
    path = saved(tmp_path_factory.getbasetemp(), numbered(texts), format)
    rows = list(read(path, id_field="id").rows())
    assert [(row.id, row.content) for row in rows] == [(str(n), text) for n, text in enumerate(texts)]


@pytest.mark.parametrize("format", TABLES)
@pytest.mark.parametrize("name", ["text", "TEXT", "body"])
def test_a_lone_column_keeps_its_empty_texts(tmp_path, format, name):
    assert contents(saved(tmp_path, [{name: text} for text in TEXTS], format)) == TEXTS


@pytest.mark.parametrize("format", TABLES)
def test_fields_are_found_in_any_letter_case(tmp_path, format):
    path = saved(tmp_path, [{"Key": "k", "Text": "default", "Body": "chosen"}], format)
    assert contents(path) == ["default"]
    assert [(row.id, row.content) for row in read(path, field="body", id_field="KEY").rows()] == [
        ("k", "chosen")
    ]


@pytest.mark.parametrize("format", TABLES)
def test_a_missing_field_is_refused_at_once_with_the_choices(tmp_path, format):
    path = saved(tmp_path, [{"body": "Good.", "stars": 5}], format)
    choices = 'Its fields are "body" and "stars"; choose one with'
    with pytest.raises(PplError, match=f'rows.{format}.*no field "text". {choices} --field'):
        read(path)
    with pytest.raises(PplError, match=f'no field "key". {choices} --id-field'):
        read(path, field="body", id_field="key")


@pytest.mark.parametrize("format", TABLES)
def test_two_fields_that_could_be_the_text_are_refused(tmp_path, format):
    path = saved(tmp_path, [{"Text": "one", "TEXT": "other"}], format)
    with pytest.raises(PplError, match='"Text" and "TEXT" could each be "text"'):
        read(path)
    assert contents(path, field="TEXT") == ["other"]


@pytest.mark.parametrize("format", TABLES)
def test_a_lone_id_column_is_not_taken_for_text(tmp_path, format):
    with pytest.raises(PplError, match=r'no field "text". Its only field is "id"'):
        read(saved(tmp_path, [{"id": "a1"}], format))


@pytest.mark.parametrize("format", ["jsonl", "json", "parquet"])
def test_a_null_text_keeps_its_row(tmp_path, format):
    assert contents(saved(tmp_path, numbered(["a", None, "b"]), format)) == ["a", None, "b"]


@pytest.mark.parametrize("format", TABLES)
def test_prompts_pair_with_completions(tmp_path, format):
    expected = [{"prompt": "2+2?", "completion": " 4"}]
    path = saved(tmp_path, [{"q": "2+2?", "a": " 4", "note": "easy"}], format)
    assert contents(path, prompt_field="q", field="a") == expected
    assert contents(saved(tmp_path, [{"q": "2+2?", "a": " 4"}], format), prompt_field="q") == expected


@pytest.mark.parametrize("format", TABLES)
def test_chats_come_back_with_only_their_own_keys(tmp_path, format):
    messages = [{"role": "user", "content": "Hi", "name": "Ann"}, {"role": "assistant", "content": "Hello"}]
    (row,) = read(saved(tmp_path, [{"id": 1, "messages": messages}], format), chat=True).rows()
    assert make_documents(row.kind, row.content, 0, None, ChatReading()) == Chat(messages, [1])


@pytest.mark.parametrize("format", TABLES)
@pytest.mark.parametrize("others", [{}, {"id": 1}])
def test_chats_without_the_flag_point_to_it(tmp_path, format, others):
    with pytest.raises(PplError, match="--chat"):
        read(saved(tmp_path, [{"messages": [{"role": "user", "content": "Hi"}]} | others], format))


@pytest.mark.parametrize("format", TABLES)
def test_token_ids_keep_their_labels_and_mask_but_not_a_class(tmp_path, format):
    tokens = {"input_ids": [5, 6, 0], "labels": [-100, 6, -100], "attention_mask": [1, 1, 0]}
    assert contents(saved(tmp_path, [tokens | {"source": "web"}], format)) == [tokens]
    assert contents(saved(tmp_path, [{"input_ids": [5, 6], "labels": 1}], format)) == [{"input_ids": [5, 6]}]


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_token_ids_that_were_saved_as_a_string_are_not_scored_as_text(tmp_path, format):
    with pytest.raises(PplError, match='"input_ids" holds text'):
        read(saved(tmp_path, [{"input_ids": "[5, 6, 7]"}], format))


@pytest.mark.parametrize("format", TABLES)
def test_a_prompt_goes_with_its_completion_and_not_with_the_two_joined(tmp_path, format):
    pair = {"prompt": "2+2?", "completion": "4"}
    assert contents(saved(tmp_path, [{"text": "2+2?4"} | pair], format), prompt_field="prompt") == [pair]


@pytest.mark.parametrize("format", TABLES)
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_give_the_same_rows_and_a_cut_one_is_refused(tmp_path, format, suffix):
    data = COMPRESSORS[suffix](serialized(numbered(TEXTS), format))
    path = tmp_path / f"rows.{format}.{suffix}".upper()
    path.write_bytes(data)
    assert contents(path) == TEXTS
    for broken in data[: len(data) // 2], b"not compressed at all":
        path.write_bytes(broken)
        with pytest.raises(PplError, match=f"{path.name} cannot be read.*whole"):
            contents(path)


@pytest.mark.parametrize("format", TABLES)
def test_standard_input_takes_every_format_once(monkeypatch, format):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(serialized(numbered(TEXTS), format))))
    source = read("-", format=format)
    assert [row.content for row in source.rows()] == TEXTS
    assert source.fraction() is None
    assert not sys.stdin.closed
    with pytest.raises(PplError, match="standard input can be read only once"):
        list(source.rows())


@pytest.mark.parametrize("format", TABLES)
def test_the_fraction_follows_the_rows_on_every_pass(tmp_path, format):
    path = saved(tmp_path, [{"text": f"{number:0500}"} for number in range(2000)], format)
    source = read(path, path)
    assert source.fraction() == 0
    for _ in range(2):
        fractions = [source.fraction() for _ in source.rows()]
        assert fractions == pytest.approx([(number + 1) / 4000 for number in range(4000)], abs=0.05)
        assert source.fraction() == 1


@pytest.mark.parametrize("format", TABLES)
def test_memory_does_not_grow_with_the_rows(tmp_path, format):
    path = saved(tmp_path, [{"text": f"{number:01000}"} for number in range(8000)], format)
    source = read(path)
    tracemalloc.start()
    count = sum(1 for _ in source.rows())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 8000
    assert peak < 8000 * 1000 / 3


@pytest.mark.parametrize("format", TABLES)
def test_a_very_long_text_is_read_whole(tmp_path, format):
    texts = ["before", 'long "line",\n' * 100_000, "after"]
    assert contents(saved(tmp_path, numbered(texts), format)) == texts


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_a_row_over_the_limit_can_be_skipped(tmp_path, monkeypatch, format):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 100)
    before, large, after = read(saved(tmp_path, numbered(["a", "x" * 200_000, "b"]), format)).rows()
    assert (before.content, after.content) == ("a", "b")
    assert isinstance(large.content, BadRowError)
    assert "over the limit of 100 characters" in str(large.content)
    assert (large.where[-2:], after.where[-2:]) == (" 2", " 3")


@pytest.mark.parametrize(
    ("flags", "start", "filler"),
    [
        ({"format": "jsonl"}, b'{"text": "', b"x"),
        ({"format": "json"}, b'[{"text": "', b"x"),
        ({"format": "json"}, b'[{"input_ids": [', b"1,"),
        ({"format": "csv"}, b"text\n", b"x"),
        ({"format": "csv"}, b'text\n"', b"x\n"),
        ({"lines": True}, b"", b"x"),
        ({}, b"", b"x\n"),
    ],
)
def test_a_row_over_the_limit_is_refused_without_reading_on(monkeypatch, flags, start, filler):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 1000)
    monkeypatch.setattr(limits, "TEXT_FILE_BYTES", 1000)
    stream = io.BytesIO(start + filler * 2_000_000)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stream))
    try:
        error = next(read("-", **flags).rows()).content
    except PplError as raised:
        error = raised
    assert "over the limit of 1,000" in str(error)
    assert stream.tell() < 200_000


def test_a_line_may_be_exactly_as_long_as_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 10)
    path = tmp_path / "lines.txt"
    path.write_bytes(("\ufeff" + "x" * 10 + "\r\n" + "y" * 11).encode())
    fits, too_long = contents(path, lines=True)
    assert fits == "x" * 10
    assert isinstance(too_long, BadRowError)


def test_a_text_file_over_the_limit_is_refused_by_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "TEXT_FILE_BYTES", 10)
    path = tmp_path / "book.txt"
    path.write_text("12345\n12345\n")
    with pytest.raises(PplError, match=r"book.txt.*over the limit of 10 bytes.*--lines"):
        read(path)
    assert contents(path, lines=True) == ["12345", "12345"]


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@given(
    records=st.lists(st.fixed_dictionaries({"text": st.text(), "other": json_values})),
    piece=st.integers(2, 40),
    indent=st.sampled_from([None, 0, 2]),
)
def test_an_array_is_read_the_same_wherever_its_pieces_are_cut(tmp_path_factory, records, piece, indent):
    path = tmp_path_factory.getbasetemp() / "cut.json"
    path.write_text(json.dumps(records, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_reader, "PIECE_CHARACTERS", piece)
        assert contents(path) == [record["text"] for record in records]


def test_parquet_leaves_out_the_index_of_pandas_and_names_a_row_that_is_not_utf8(tmp_path):
    body = pa.array([b"one", b"caf\xe9", b"three"]).view(pa.string())
    pq.write_table(pa.table({"body": body, "__index_level_0__": [7, 8, 9]}), tmp_path / "rows.parquet")
    one, bad, three = read(tmp_path / "rows.parquet").rows()
    assert (one.content, three.content) == ("one", "three")
    assert bad.where.endswith("rows.parquet, row 2")
    assert "not UTF-8" in str(bad.content)


@pytest.mark.parametrize("data", [b"", b"text\nnot Parquet\n", serialized(numbered(TEXTS), "parquet")[:-20]])
def test_a_broken_parquet_file_is_named(tmp_path, data):
    (tmp_path / "rows.parquet").write_bytes(data)
    with pytest.raises(PplError, match=r"rows\.parquet cannot be read as Parquet"):
        read(tmp_path / "rows.parquet")


def test_reading_json_imports_nothing_heavy(tmp_path):
    script = (
        "import sys, ppl; print(len(list(ppl.read(sys.argv[1]).rows())),"
        "*{'torch', 'transformers', 'pyarrow', 'datasets'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, saved(tmp_path, numbered(TEXTS), "jsonl")]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True
    )
    assert result.stdout.split() == [str(len(TEXTS))]
