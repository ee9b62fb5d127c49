"""A file that could be misread gives its rows or a message, and the remedy that the message names works."""

import csv
import gzip
import io
import json
import re
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppl import PplError, PplWarning, filter_rows, read
from ppl.errors import BadRowError
from ppl.inputs.documents import utf8
from ppl.inputs.rows import as_source
from tests.chats import scorer_with
from tests.inputs.test_formats import COMPRESSORS, numbered, serialized

pytestmark = pytest.mark.filterwarnings("error:(?!The loss is above):ppl.PplWarning")
TEXTS = ["The kettle is on.", "Un café, déjà."]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, data):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return name


def contents(*paths, **flags):
    """Stops at a bad row, as a run does."""
    rows = list(read(*paths, **flags).rows())
    for row in rows:
        if isinstance(row.content, BadRowError):
            raise PplError(f"{row.where}: {row.content}")
    return [row.content for row in rows]


def remedy(message):
    """The first flag with a value that a message tells the user to use, as a keyword."""
    name, value = re.search(r"(?:[Uu]se|with) --(\w+) ([\w-]+)", str(message)).groups()
    return {name: value}


def after_the_remedy(path, **flags):
    with pytest.raises(PplError) as raised:
        contents(path, **flags)
    return contents(path, **flags | remedy(raised.value))


@pytest.mark.parametrize("header", ["id\ttext", "text"])
@pytest.mark.parametrize(
    "texts",
    [
        ['"It was.', "It is.", 'It ends."', "End"],
        ['"Hello."', "End"],
        ['"Hi," he said.', "End"],
        ['"Never closed', "End"],
    ],
)
def test_a_tsv_file_without_quoting_gets_a_message_and_then_its_rows(header, texts):
    rows = [f"{number}\t{text}" if "\t" in header else text for number, text in enumerate(texts)]
    assert after_the_remedy(saved("a.tsv", "\n".join([header, *rows, ""]))) == texts


def test_rows_that_quotes_would_merge_are_refused_until_the_flag_decides():
    path = saved("a.tsv", 'id\ttext\n1\t"It was.\n2\tIt ends."\n')
    with pytest.raises(PplError, match=r"a.tsv, line 2: .*--quotes text.*--quotes parse"):
        contents(path, skip_bad_rows=True)
    assert contents(path, quotes="parse") == ["It was.\n2\tIt ends."]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("text", ["two\nlines", 'a "quote"', "a\ttab", "plain"])
def test_a_tsv_file_that_quotes_its_cells_gives_no_message(quoting, text):
    with Path("a.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t", quoting=quoting).writerows([["id", "text"], [1, text], [2, "End"]])
    assert contents("a.tsv") == [text, "End"]


@given(texts=st.lists(st.text('ab", ', min_size=1), min_size=1))
def test_with_quotes_as_text_every_line_is_a_row(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "plain.tsv"
    path.write_text("id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts)))
    assert contents(path, quotes="text") == texts
    lines = [f"{text}a" for text in texts] + ["End"]
    path.write_text("\n".join(["text", *lines]))
    assert contents(path, quotes="text", format="csv") == lines


@pytest.mark.parametrize("name", ["rows.{}.txt", "rows.jl", "part-00000"])
@pytest.mark.parametrize("format", ["jsonl", "json", "csv", "tsv", "parquet"])
def test_a_table_under_another_name_points_to_its_format(name, format):
    assert after_the_remedy(saved(name.format(format), serialized(numbered(TEXTS), format))) == TEXTS


@pytest.mark.parametrize(
    ("data", "format"),
    [
        ("id,body\r\n1,Good.\r\n2,Bad.\r\n", "csv"),
        ("Our reviews\n\nId;Text\n1;Good.\n2;Bad.\n", "csv"),
        (",body\n0,Good.\n  \n", "csv"),
        ("id, body\n1, Good.\n", "csv"),
        ("id|body\n" + "1|Good.\n" * 1000, "csv"),
        ('id,text\n1,"' + "Long.\n" * 1000 + '"\n', "csv"),
        ("1\tGood.\n2\tBad.\n3\tFair.\n", "tsv"),
        ('\ufeff\n{"body": "' + "Long." * 1000 + '"}\n', "jsonl"),
        ("[5, 6]\n[7]\n", "jsonl"),
        ('["Good.", "Bad."]', "json"),
        ('{\r\n "data": ["Good."]\r\n}', "json"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_rows_under_another_name_are_refused_at_once_unless_they_are_meant_as_text(data, format):
    with pytest.raises(PplError, match=f"a.txt looks like {format}.*--format {format}.*--format text"):
        read(saved("a.txt", data))
    assert contents("a.txt", format="text") == [data.removeprefix("\ufeff").replace("\r\n", "\n")]


def test_rows_in_a_later_file_or_in_a_pipe_are_never_skipped_as_one_bad_row(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b'{"text": "a"}\n')))
    for path in ("-", saved("b.csv.txt", "text\nGood.\n")):
        with pytest.raises(PplError, match="looks like"):
            list(read(saved("a.txt", "Prose."), path, skip_bad_rows=True).rows())


@pytest.mark.parametrize(
    "text",
    [
        *("PAR1 is a receptor.", "[1] A note.", "[1, 2] are cited.", "{a, b}", "text\n", "A line.\n\0 b"),
        *("Images, text, video\n", "Well, yes\nOh, no\nAh, well\n", "apples,\npears,\nplums,\n"),
        *('["Hello," she said.]', '{"a": 1} is a reply.\nIt is short.\n', '"Yes."\n"No."\n'),
        *("\tone\n\ttwo\n\tthree\n", "import a.B;\nimport a.C;\n", "|id|text|\n|-|-|\n|1|a|\n"),
        "2020-01-02\tAnn\n\n\tMend the kettle.\n\n2020-01-01\tAnn\n\n\tBuy a kettle.\n",
    ],
)
def test_ordinary_texts_are_not_taken_for_tables(text):
    assert contents(saved("a.txt", text)) == [text]


@pytest.mark.parametrize(
    ("name", "text"), [("a.ipynb", '{\n "cells": []\n}'), ("a.php", "<html>"), ("jquery.csv.js", "f();")]
)
def test_source_files_are_texts(name, text):
    assert contents(saved(name, text)) == [text]


@pytest.mark.parametrize(
    ("name", "data", "flags"),
    [
        ("a.csv", "texto\nBuena comida.\n", {"field": "texto"}),
        ("a.tsv", 'id\ttext\n1\t"Hello."\n', {"quotes": "parse"}),
        ("a.txt", "1\tGood.\n2\tBad.\n3\tFair.\n", {"lines": True, "format": "text"}),
    ],
)
def test_filter_finds_the_rows_of_a_run_that_does_not_record_what_settled_them(name, data, flags):
    source = read(saved(name, data), **flags)
    options = source.reading["options"] | dict.fromkeys(["field", "quotes", "format"])
    scorer_with().score(replace(source, reading={"options": options, "limit": None}), out="run")
    filter_rows("run", name, out="kept", keep=":")
    assert Path("kept", name).read_text() == data


@pytest.mark.parametrize("named", [None, "cp1252", "latin-1"])
@pytest.mark.parametrize("codec", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
@pytest.mark.parametrize("text", ["The kettle is on.\n", "Чайник уже на плите.\n", "\nTea\n"])
def test_wide_text_is_refused_until_its_encoding_is_named(named, codec, text):
    path = saved("a.txt", text.encode(codec))
    with pytest.raises(PplError, match=r"a\.txt, line 1: .*--encoding"):
        contents(path, encoding=named)
    assert contents(path, encoding=codec) == [text]


def test_utf16_without_a_mark_needs_its_byte_order_named():
    path = saved("a.csv", "text\nhello\n".encode("utf-16-le"))
    with pytest.raises(PplError, match=r"a\.csv: .*--encoding.*utf-16-le"):
        contents(path, encoding="utf-16")
    assert contents(path, encoding="utf-16-le") == ["hello"]


@pytest.mark.parametrize("ids", [[72, 105, 33, 10], [464, 40231, 318, 13, 50256], [0xFEFF, 40, 300]])
def test_a_shard_of_token_ids_is_refused_and_no_encoding_is_suggested(ids):
    with pytest.raises(PplError, match=r"a\.ids, line 1: .*binary file") as raised:
        contents(saved("a.ids", b"".join(each.to_bytes(2, "little") for each in ids)))
    assert "16" not in str(raised.value)


def test_a_zero_byte_in_a_cell_does_not_make_a_file_binary():
    assert contents(saved("a.csv", b"text\ncaf\xe9\0\0\n"), encoding="cp1252") == ["café\0\0"]


def test_the_named_encoding_decides_though_the_bytes_are_valid_utf8_too():
    assert contents(saved("a.txt", "1 元".encode("gbk")), encoding="gbk") == ["1 元"]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "a.parquet", "a.jsonl.gz"])
def test_a_git_lfs_pointer_is_named(name):
    saved(name, f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n")
    with pytest.raises(PplError, match=f"{name}: this is a Git LFS pointer.*git lfs pull"):
        contents(name)


@pytest.mark.parametrize("data", [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"PK\3\4\x14\0", b"%PDF-1.7\n%\xe2\xe3"])
@pytest.mark.parametrize("encoding", [None, "latin-1"])
def test_a_binary_file_is_refused_in_any_encoding_and_can_be_skipped(data, encoding):
    binary, text = read(saved("a", data), saved("b", "kept"), encoding=encoding, skip_bad_rows=True).rows()
    assert isinstance(binary.content, BadRowError)
    assert "binary file" in str(binary.content)
    assert text.content == "kept"


@pytest.mark.parametrize("first", ["Good food", "Great", "great review", "apple", "5"])
def test_a_short_first_document_is_not_taken_for_a_header(first):
    rows = f"{first}\npear\n"
    with pytest.raises(PplError, match=r'line 1: .*--field.*add the line "text"'):
        read(saved("a.csv", rows))
    assert contents(saved("a.csv", "text\n" + rows)) == [first, "pear"]


def test_an_unusual_column_name_is_refused_until_it_is_named():
    path = saved("a.csv", "texto\nBuena comida.\n")
    with pytest.raises(PplError, match=r"line 1: .*--field"):
        read(path)
    assert contents(path, field="texto") == ["Buena comida."]


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("a.tsv", ["Send an email, text, or letter"]),
        ("a.tsv", ["Send an email, text, or letter", "Buy eggs, milk, and bread"]),
        ("a.tsv", ["Hello.", "Call, text, write", "Goodbye."]),
        ("a.csv", ["Send an email, text, or letter", "Goodbye."]),
    ],
)
def test_a_sentence_that_lists_the_word_text_is_not_taken_for_the_header(name, texts):
    assert contents(saved(name, "\n".join(["sentence", *texts]))) == texts


def test_a_repeated_header_in_one_column_is_a_bad_row_and_a_quoted_one_is_a_text():
    path = saved("a.csv", 'text\r\nGood.\r\n\ufefftext\r\n"text"\r\n')
    good, repeated, text = (row.content for row in read(path).rows())
    assert (good, text, type(repeated)) == ("Good.", "text", BadRowError)
    assert "--skip-bad-rows" in str(repeated)


def test_needless_quotes_in_tsv_enclose_a_cell_if_a_later_row_shows_that_the_file_quotes():
    assert contents(saved("a.tsv", 'text\n"two\nlines"\nplain\n"a ""b"""\n')) == [
        "two\nlines",
        "plain",
        'a "b"',
    ]


def test_a_text_that_spells_out_messages_is_scored_among_other_texts_or_by_name():
    chat = json.dumps([{"role": "user", "content": "Hi"}])
    for texts, flags in (["Prose.", chat], {}), (["", chat], {"field": "text"}):
        with pytest.warns(PplWarning, match="scored as plain text"):
            assert contents(saved("a.csv", serialized(numbered(texts), "csv")), **flags) == texts
    with pytest.raises(PplError, match=r"line 3: .*--chat.*--field text"):
        contents("a.csv")


@pytest.mark.parametrize("name", ["text", "review"])
@pytest.mark.parametrize(
    "texts",
    [
        ["Good food, slow service."],
        ["Good, slow.", "Bad, quick."],
        ["Dear Sir,", "3,5 stars", "Fine", 'a; "b", c', "two,\nlines"],
    ],
)
def test_one_column_from_an_excel_that_separates_by_semicolons(name, texts):
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([text] for text in [name, *texts])
    assert contents("a.csv") == texts


def test_a_header_that_lacks_a_column_is_not_taken_for_one_column():
    with pytest.raises(PplError, match="has 2 cells and the header has 1"):
        read(saved("a.csv", "text\n1,Good\n2,Bad\n"))


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_compression_is_known_by_its_first_bytes(suffix, name):
    assert contents(saved(name, COMPRESSORS[suffix](serialized(numbered(TEXTS), "jsonl")))) == TEXTS


def test_zstd_with_the_largest_window_and_several_frames():
    def frame(block):
        # The magic number, a header that asks for a window of 2^31 bytes, and one stored block.
        return b"\x28\xb5\x2f\xfd\0\xa8" + (len(block) << 3 | 1).to_bytes(3, "little") + block

    assert contents(saved("a.txt.zst", frame(b"one ") + frame(b"two"))) == ["one two"]


@pytest.mark.parametrize("suffix", ["gzip", "gz", "zst", "snappy"])
def test_a_parquet_files_suffix_may_name_the_compression_inside_it(suffix):
    assert contents(saved(f"a.parquet.{suffix}", serialized(numbered(TEXTS), "parquet"))) == TEXTS
    assert contents(saved("b.parquet.gzip", gzip.compress(serialized(numbered(TEXTS), "parquet")))) == TEXTS


def damaged_parquet():
    sink = io.BytesIO()
    table = pa.table({"text": ["The kettle is on."]})
    pq.write_table(table, sink, compression="none", write_statistics=False, write_page_checksum=True)
    return sink.getvalue().replace(b"kettle", b"nettle")


def test_a_parquet_page_that_fails_its_checksum_is_refused():
    with pytest.raises(PplError, match=r"a\.parquet cannot be read.*checksum"):
        contents(saved("a.parquet", damaged_parquet()))


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
def test_pandas_json_gives_its_rows(orient, indent):
    texts = [*TEXTS * 6, None]
    frame = pytest.importorskip("pandas").DataFrame(numbered(texts))
    frame.to_json("a.json", orient=orient, indent=indent)
    rows = [(row.id, row.content) for row in read("a.json", id_field="id").rows()]
    assert rows == [(str(number), text) for number, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("value", "flags", "expected"),
    [
        ({"version": 1, "data": numbered(TEXTS)}, {}, TEXTS),
        ({"rows": numbered(TEXTS)}, {}, TEXTS),
        ({"data": TEXTS}, {}, TEXTS),
        ({"data": [{"role": "nurse", "text": "a"}]}, {}, ["a"]),
        ({"talk": [{"from": "human"}]}, {"chat": True}, [{"messages": [{"from": "human"}]}]),
        ({"body": dict(enumerate(TEXTS))}, {}, TEXTS),
        ({"text": "own", "data": numbered(TEXTS)}, {}, ["own"]),
        ({"data": [5, 6]}, {}, [{"input_ids": [5, 6]}]),
        ({"data": [{"role": "user"}]}, {"chat": True}, [{"messages": [{"role": "user"}]}]),
    ],
)
def test_an_object_is_a_table_only_if_it_is_no_row(value, flags, expected):
    assert contents(saved("a.json", json.dumps(value)), **flags) == expected


def test_objects_that_each_hold_a_list_are_not_one_table():
    with pytest.raises(PplError, match='line 1: the field "data" holds a list'):
        read(saved("a.jsonl", '{"data": [{"text": "a"}]}\n' * 2))


def test_the_only_item_of_an_array_is_a_row_and_not_a_table():
    with pytest.raises(PplError, match='item 1: the field "text" holds an object'):
        read(saved("a.json", '[{"text": {"en": "Tea", "fr": "Thé"}}]'))


@pytest.mark.parametrize("format", ["jsonl", "json"])
def test_nan_is_a_missing_text(format):
    path = saved(f"a.{format}", serialized(numbered(["a", float("nan"), "b"]), format))
    assert contents(path) == ["a", None, "b"]


def test_rows_over_several_lines_point_to_a_format_that_reads_them():
    assert after_the_remedy(saved("a.jsonl", '{"id": 1,\n "text": "a"}\n')) == ["a"]


def test_lines_on_a_table_does_not_advise_scoring_its_syntax():
    with pytest.raises(PplError, match=r"each row is a document\. Leave it out\.$"):
        read(saved("a.jsonl", '{"text": "a"}\n'), lines=True)


def test_messages_in_another_field_point_to_both_flags():
    messages = [{"role": "user", "content": "Hi"}]
    path = saved("a.jsonl", json.dumps({"id": 1, "text": messages}))
    with pytest.raises(PplError, match="--chat and --field text"):
        read(path)
    assert contents(path, chat=True, field="text") == [{"messages": messages}]


@pytest.mark.parametrize(
    "texts", ["data/wiki.txt", "data", "data/*.txt", ["data/wiki.txt"], ("mistyped.txt", "data/wiki.txt")]
)
def test_paths_in_place_of_texts_are_refused(texts):
    assert next(as_source(texts).rows()).content in texts
    Path("data").mkdir()
    saved("data/wiki.txt", "The file.")
    with pytest.raises(PplError, match=r"ppl\.read\('data"):
        as_source(texts)


@pytest.mark.parametrize(
    "texts", [["LICENSE", "plate"], ["A text.", "LICENSE"], [{"text": "LICENSE"}], ["."]]
)
def test_a_text_may_be_the_name_of_a_file_by_chance(texts):
    saved("LICENSE", "The file.")
    assert [row.content for row in as_source(texts).rows()] == texts


def test_a_long_text_takes_little_more_memory_than_its_file():
    data = "🙂".encode() + b"A line of text.\n" * 500_000
    source = read(saved("a.txt", data))
    tracemalloc.start()
    (text,) = (utf8(row.content) for row in source.rows())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert text == data
    assert peak < 1.5 * len(data)


@pytest.mark.parametrize("format", ["text", "jsonl", "json", "csv", "parquet"])
def test_running_out_of_memory_is_a_message(monkeypatch, format):
    class Exhausting(io.BytesIO):
        def readinto(self, buffer):
            if self.tell():
                raise MemoryError
            return super().readinto(buffer)

    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(Exhausting(b"text" * 10_000)))
    with pytest.raises(PplError, match="standard input: there is not enough memory"):
        contents("-", format=format)


@pytest.mark.parametrize(
    "card",
    ["", "dataset_info:\n  features:\n  - {name: id, dtype: int64}\n  - {name: text, dtype: string}\n"],
)
def test_a_data_set_of_csv_files_gives_the_cells_as_written(datasets, card):
    Path("set").mkdir()
    saved("set/train.csv", "id,text\n007,NA\n008,None\n009,1.50\n")
    saved("set/README.md", f"---\nlicense: mit\n{card}---\n")
    rows = [(row.id, row.content) for row in read(dataset="set", id_field="id").rows()]
    assert rows == [("007", "NA"), ("008", "None"), ("009", "1.50")]


def test_a_local_data_set_of_tables_gets_the_checks_that_its_files_get(datasets):
    Path("set").mkdir()
    saved("set/train.tsv", 'id\ttext\n1\t"It was.\n2\tIt ends."\n')
    with pytest.raises(PplError, match=r"train\.tsv, line 2: .*--quotes text"):
        contents(dataset="set")
    assert contents(dataset="set", quotes="text") == ['"It was.', 'It ends."']


@pytest.mark.parametrize("name", ["train.jsonl", "train.jsonl.gz", "train.json", "train.csv.gz"])
def test_a_local_data_set_has_no_type_guessed(datasets, name):
    Path("set").mkdir()
    data = serialized(
        [{"id": 1, "text": "2020-01-02"}, {"id": 2.5, "text": "2021-03-04"}], name.split(".")[1]
    )
    saved(f"set/{name}", gzip.compress(data) if name.endswith(".gz") else data)
    rows = [(row.id, row.content) for row in read(dataset="set", id_field="id", encoding="utf-8").rows()]
    assert rows == [("1", "2020-01-02"), ("2.5", "2021-03-04")]


def test_a_data_sets_card_may_say_how_to_parse_its_csv_files(datasets):
    Path("set").mkdir()
    saved("set/train.csv", "007,NA\n008,None\n")
    config = "- {config_name: default, data_files: train.csv, column_names: [id, text]}"
    saved("set/README.md", f"---\nconfigs:\n{config}\n---\n")
    rows = [(row.id, row.content) for row in read(dataset="set", id_field="id").rows()]
    assert rows == [("007", "NA"), ("008", "None")]
    with pytest.raises(PplError, match="--quotes is for files"):
        read(dataset="set", quotes="text")


def test_a_data_sets_parquet_page_that_fails_its_checksum_is_refused(datasets):
    Path("set").mkdir()
    saved("set/train.parquet", damaged_parquet())
    with pytest.raises(PplError, match="checksum"):
        contents(dataset="set")
