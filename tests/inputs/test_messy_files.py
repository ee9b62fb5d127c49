"""Files as people save them give the clean file's rows, or a message that names the cause."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppl import PplError, PplWarning, read
from ppl.errors import BadRowError

TEXTS = ["one, two", "café"]


@pytest.fixture
def rows_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def rows(name, data, **flags):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return read(name, **flags).rows()

    return rows


def contents(rows):
    return [row.content for row in rows]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "saved_as", "encoding"),
    [
        ("", "utf-8", None),
        ("\ufeff", "utf-8", None),
        ("\ufeff", "utf-8", "utf8"),
        ("", "utf-16", "utf-16"),
        ("\ufeff", "utf-16-be", "utf-16-be"),
        ("", "cp1252", "cp1252"),
        ("\ufeff", "gb18030", "gb18030"),
    ],
)
@pytest.mark.parametrize(
    ("name", "clean", "lines", "expected"),
    [
        ("a.txt", "one, two\n\ncafé\n", False, ["one, two\n\ncafé\n"]),
        ("a.txt", "one, two\n\ncafé\n", True, ["one, two", "", "café"]),
        ("a.jsonl", '{"text": "one, two"}\n{"text": "café"}\n', False, TEXTS),
        ("a.json", '[\n"one, two",\n"café"\n]\n', False, TEXTS),
        ("a.csv", '"text",id\n"one, two",1\ncafé,2\n', False, TEXTS),
    ],
)
def test_marks_line_ends_and_a_named_encoding_change_nothing(
    rows_of, line_end, mark, saved_as, encoding, name, clean, lines, expected
):
    data = (mark + clean.replace("\n", line_end)).encode(saved_as)
    assert contents(rows_of(name, data, lines=lines, encoding=encoding)) == expected


@pytest.mark.parametrize(
    "data",
    [
        "id;text\n1;one, two\n2;café",
        "id\ttext\n1\tone, two\n2\tcafé\n",
        "id|text\n1|one, two\n2|café\n",
        "sep=;\nid;Text\n1;one, two\n2;café\n",
        'sep=,\nbody\n"one, two"\ncafé\n',
        '\n,\nid,text\n\n1,"one, two"\n,\n  \n"",""\n2,café\n,,,\n',
        '"",""\n' * 60 + 'id,text\n1,"one, two"\n2,café\n',
        'id,text,,\n1,"one, two",,\n2,café\n',
        'id,text\n1,"one, two",\n2,café,\n',
        'id, text\n1, "one, two"\n2, café\n',
        '"id", "text"\n1, "one, two"\n2, "café"\n',
        'id,text\r\r\n1,"one, two"\r\r\n2,café\r\r\n',
        '"id","text"\n1,"one, two"\n\ufeff"id","text"\n2,café\n',
        ',body\n0,"one, two"\n1,café\n',
        'Review text\n"one, two"\ncafé\n',
    ],
)
@pytest.mark.filterwarnings("error")
def test_an_untidy_table_gives_the_clean_rows(rows_of, data):
    assert contents(rows_of("a.csv", data)) == TEXTS


@pytest.mark.parametrize("title", ["Our reviews\n", "Our reviews,\n,\n", "# Exported: May\nShop,Leeds\n\n"])
@pytest.mark.parametrize(
    "table", ['id,text\n1,"one, two"\n2,café\n', "text;id\none, two;1\ncafé;2\n", 'text\n"one, two"\ncafé\n']
)
def test_a_title_above_the_header_is_left_out_with_a_warning(rows_of, title, table):
    header_line = title.count("\n") + 1
    with pytest.warns(PplWarning, match=f"header is on line {header_line}"):
        rows = list(rows_of("a.csv", title + table))
    assert contents(rows) == TEXTS
    assert rows[0].where == f"a.csv, line {header_line + 1}"


def test_a_text_keeps_its_leading_space_unless_the_header_is_padded_too(rows_of):
    assert contents(rows_of("a.csv", '"name, first",text\nAnn, Hello\n')) == [" Hello"]


def test_a_line_of_spaces_in_a_lone_column_is_a_row_only_in_quotes(rows_of):
    with pytest.warns(PplWarning, match="lines of spaces"):
        assert contents(rows_of("a.csv", 'text\na\n  \n" "\n')) == ["a", " "]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("body,kind\nhello,text\nbye,image\n", "line 2: this may be the header, or a row"),
        ("id,body,kind\n1,a,\n2,b,text\n", "line 3: this may be the header, or a row"),
        ("id,body\n1,plain;text\n2,rich;text\n", "line 2: this may be the header, or a row"),
        ('id,body\n1,"a\ntext\nb"\n', "line 3: this may be the header, or a row"),
        ("word\nthe\ntext\nends\n", "line 3: this may be the header, or a row"),
        ("The first review.\nThe second.\n", "line 1: .* may be a title or a document"),
        ("Our reviews\nbody\nGood.\n", "line 1: .* may be a title or a document"),
        ("Reviews\nid;body\n1;Good.\n", 'line 2: no field "text". Its fields are "id" and "body"'),
        ("sentence\nphone;text;mail\nHello\n", "line 2: this may be the header, or a row"),
        ("sentence\nCall, text, or write\nRed, green, or blue\n", "line 2: this may be the header, or a row"),
        ("text,text\na,b\n", 'line 1: the fields "text" and "text"'),
    ],
)
def test_an_ambiguous_header_is_refused(rows_of, data, message):
    with pytest.raises(PplError, match=f"a.csv, {message}"):
        rows_of("a.csv", data)


@pytest.mark.parametrize(
    "data",
    [
        '\n\n{"text": "one, two"}\n  \n\ufeff{"Text": "café", "stars": 1}',
        '[{"text": "one, two"}, {"text": "café"}]',
        '[ {"text": "one, two"}, {"text": "café"} ]',
        '[\n {"text": "one, two"}\n]\n[]\n[{"text": "café"}]\n',
        '"one, two"\n"café"\n',
    ],
)
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_either_layout_of_json_is_read_under_either_suffix(rows_of, name, data):
    assert contents(rows_of(name, data)) == TEXTS


@pytest.mark.parametrize("start", ["{", '{"id": 1,', '{"tags": [\n],'])
def test_indented_objects_are_rows(rows_of, start):
    assert contents(rows_of("a.json", start + '\n "text": "one, two"\n}\n{\n "text": "café"\n}')) == TEXTS


def test_a_line_that_is_a_list_is_one_document(rows_of):
    assert contents(rows_of("a.jsonl", "[1, 2]\n[3]\n")) == [{"input_ids": [1, 2]}, {"input_ids": [3]}]
    chat = contents(rows_of("a.jsonl", '[{"role": "user", "content": "Hi"}]\n', chat=True))
    assert chat == [{"messages": [{"role": "user", "content": "Hi"}]}]


AROUND = {
    "a.txt": (b"before\n%s\nafter\n", "a.txt, line 2"),
    "a.jsonl": (b'{"text": "before"}\n\n%s\n{"text": "after"}\n', "a.jsonl, line 3"),
    "a.json": (b'[{"text": "before"},\n\n%s,\n{"text": "after"}]', "a.json, line 3, item 2"),
    "a.csv": (b'id,text\n"1\n",before\n%s\n3,after\n', "a.csv, line 4"),
}


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("a.txt", b"caf\xe9", "byte 0xE9 is not UTF-8. Name the file's encoding with --encoding"),
        ("a.jsonl", b'{"text": "caf\xe9"}', "--encoding"),
        ("a.json", b'{"text": "caf\xe9"}', "--encoding"),
        ("a.csv", b"2,caf\xe9", "--encoding"),
        ("a.jsonl", b'{"text": "cut', "not JSON"),
        ("a.jsonl", b"[" * 100_000, "nested too deeply"),
        ("a.jsonl", b'{"body": "x", "stars": 1}', 'no field "text"'),
        ("a.jsonl", b'{"body": "x"}', 'in "body", and the rows before it in "text"'),
        ("a.jsonl", b'"bare"', 'the rows before it in "text"'),
        ("a.jsonl", b"{}", 'no field "text"'),
        ("a.json", b'{"text": 12}', "holds 12, not text"),
        ("a.json", b'{"text": ["a", "b"]}', "holds a list, not text"),
        ("a.csv", b"2,one, two", "has 3 cells and the header has 2"),
        ("a.csv", b"2", "has 1 cell and the header has 2"),
        ("a.csv", b'2,"Hi" he said', "a quote opens a cell"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_row_is_placed_and_its_neighbours_are_kept(rows_of, name, bad, cause):
    template, where = AROUND[name]
    before, row, after = rows_of(name, template % bad, lines=name == "a.txt")
    assert (before.content, row.where, after.content) == ("before", where, "after")
    assert isinstance(row.content, BadRowError)
    assert cause in str(row.content)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", 'id,text\n1,kept\n2,"open\n3,next\n4,last\n', "line 3: a quote .* runs on to line 5"),
        ("a.json", '["kept",\n{"text": oops},\n"next"]', "line 2: this is not JSON"),
        ("a.json", '["kept"\n"next"]', "line 2: .*Expecting ','"),
        ("a.json", '["kept",\n]', "line 2: .*a comma follows the last item"),
        ("a.json", '["kept"\n', "line 2: .*never closed"),
        ("a.json", '["kept",\n"cut', "line 2: .*Unterminated string"),
        ("a.jsonl", '{"about": "kept"}\n{"text": "next"}\n', "line 2: .*--field"),
    ],
)
def test_what_cannot_be_skipped_safely_stops_after_the_rows_before_it(rows_of, name, data, message):
    rows = rows_of(name, data, skip_bad_rows=True)
    assert next(rows).content == "kept"
    with pytest.raises(PplError, match=f"{name}, {message}"):
        next(rows)


def test_a_bad_first_row_is_refused_at_once_unless_it_is_to_be_skipped(rows_of):
    data = '{"version": 2}\n{"text": "a"}\n'
    with pytest.raises(PplError, match=r"a\.jsonl, line 1"):
        rows_of("a.jsonl", data)
    assert contents(rows_of("a.jsonl", data, skip_bad_rows=True))[1:] == ["a"]


def test_an_undecodable_byte_deep_in_a_text_file_is_given_its_line(rows_of):
    (row,) = rows_of("a.txt", "é\r\n".encode() * 70_000 + b"caf\xe9\n")
    assert row.where == "a.txt, line 70001"
    assert "--encoding" in str(row.content)


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.json", "a.jsonl"])
def test_utf16_that_is_not_named_points_to_the_flag(rows_of, name):
    with pytest.raises(PplError, match=r"line 1: .*--encoding"):
        rows_of(name, "text\nhello\n".encode("utf-16"), lines=name == "a.txt")


def test_an_id_that_could_not_be_saved_is_a_bad_row(rows_of):
    with pytest.raises(BadRowError, match="id holds a lone surrogate"):
        rows_of("a.jsonl", r'{"id": "\ud83d", "text": "a"}', id_field="id")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
@pytest.mark.parametrize("data", ["", "\ufeff", "\n \n"])
def test_an_empty_table_has_no_rows(rows_of, name, data):
    assert contents(rows_of(name, data)) == []


PARTS = [
    b"text",
    b"id",
    b"sep=",
    b"\xff",
    b"\xef\xbb\xbf",
    *(bytes([byte]) for byte in b'",;\t\r\n\0 []{}:\\1'),
]


@pytest.mark.parametrize("format", ["text", "jsonl", "json", "csv", "tsv"])
@pytest.mark.filterwarnings("ignore::ppl.PplWarning")
@given(parts=st.lists(st.sampled_from(PARTS), max_size=30), encoding=st.sampled_from([None, "utf-16"]))
def test_whatever_a_file_holds_its_rows_or_its_message_name_it(tmp_path_factory, format, parts, encoding):
    path = tmp_path_factory.getbasetemp() / "anything"
    path.write_bytes(b"".join(parts))
    try:
        places = [
            row.where for row in read(path, format=format, encoding=encoding, skip_bad_rows=True).rows()
        ]
    except PplError as error:
        places = [str(error)]
    assert all(place.startswith(str(path)) for place in places)
