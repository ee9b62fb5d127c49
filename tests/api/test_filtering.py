"""A filter keeps the rows whose scores lie in the range, and writes them as they were."""

import bz2
import csv
import gzip
import io
import json
import lzma
import signal
import subprocess
import sys
from itertools import compress, product
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import ppl
from ppl.api import filtering
from ppl.cli import app
from ppl.inputs.copying.rows import FileRows, copy_rows
from ppl.inputs.documents import Place
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.reading import find_input_files
from tests import processes, tiny
from tests.chats import assistant, scorer_with, user

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

pytestmark = pytest.mark.filterwarnings("ignore:The loss is above")
TOKENIZER, WORDS = tiny.tokenizer(), tiny.prose(300).encode("cp1252", "ignore").decode("cp1252").split()
SCORER = ppl.Scorer(tiny.model(), TOKENIZER)
TEXTS = [" ".join(WORDS[7 * at :][: 2 + at % 6]) + ("", ' é,\n"x"')[at % 2] for at in range(24)]
ROWS = [{"id": at % 12, "text": text} for at, text in enumerate(TEXTS)]
IDS = TOKENIZER(TEXTS).input_ids
TOKENS = np.array([len(ids) - 1 for ids in IDS])


def losses(model):
    return np.array([float(tiny.plain_nll(model, ids).mean()) for ids in IDS])


def between(scores, low, high):
    return (scores >= np.percentile(scores, low)) & (scores <= np.percentile(scores, high))


LOSSES = losses(tiny.model())
KEPT = between(np.exp(LOSSES), 20, 80)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def json_lines(rows, end="\n"):
    """With spacing and a number that no program would write back in the same way."""
    return "".join(json.dumps(row, ensure_ascii=False)[:-1] + ' ,"x":1.10}' + end for row in rows)


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([["id", "text"], *(row.values() for row in rows)])
    return text.getvalue()


def scored(rows=ROWS, out="run", scorer=SCORER, **flags):
    Path("a.jsonl").write_text(json_lines(rows))
    scorer.score(ppl.read("a.jsonl", **flags), out=out)


def kept_rows(*paths, out="kept", **keywords):
    ppl.filter_rows("run", *paths or ["a.jsonl"], out=out, **keywords)
    return Path(out, "a.jsonl").read_text()


FILES = {
    "a.jsonl": lambda rows: json_lines(rows).encode(),
    "windows.jsonl": lambda rows: json_lines(rows, "\r\n").encode("utf-8-sig"),
    "utf-16.jsonl": lambda rows: ("\ufeff" + json_lines(rows)).encode("utf-16-be"),
    "a.csv": lambda rows: table(rows).encode("utf-8-sig"),
    "cp1252.tsv": lambda rows: table(rows, delimiter="\t", quoting=csv.QUOTE_ALL).encode("cp1252"),
    "array.json": lambda rows: ("[\n" + json_lines(rows, ",\n")[:-2] + "\n]\n").encode(),
    "series.json": lambda rows: "".join(json.dumps(row, indent=1) + "\n" for row in rows).encode(),
    "data.json": lambda rows: json.dumps({"version": 1, "data": rows}).encode() + b"\n",
    "columns.json": lambda rows: (
        json.dumps({name: {ROWS.index(row): row[name] for row in rows} for name in ROWS[0]}).encode() + b"\n"
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_kept_rows_are_written_byte_for_byte(name):
    Path(name).write_bytes(FILES[name](ROWS))
    SCORER.score(
        ppl.read(name, encoding=Path(name).stem if name.startswith(("cp", "utf")) else None), out="run"
    )
    filtered = ppl.filter_rows("run", name, out="kept", keep="20:80")
    assert [path.name for path in Path("kept").iterdir()] == [name]
    assert Path("kept", name).read_bytes() == FILES[name](list(compress(ROWS, KEPT)))
    counts = filtered.rows, filtered.kept_rows, filtered.tokens, filtered.kept_tokens
    assert counts == (24, KEPT.sum(), TOKENS.sum(), TOKENS[KEPT].sum())


def test_shards_keep_their_paths_their_compression_and_their_own_fields_though_ids_restart():
    shards = {"0/a.jsonl.gz": gzip, "1/a.jsonl.zst": zstd, "1/b.jsonl.bz2": bz2, "c.jsonl.xz": lzma}
    rows = [row | {"id": at % 6, f"only in {at // 6}": 1} for at, row in enumerate(ROWS)]
    for at, (name, library) in enumerate(shards.items()):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_bytes(library.compress(json_lines(rows[6 * at :][:6], "\n\n").encode()))
    SCORER.score(ppl.read("in", id_field="id"), out="run")
    Path("in").rename("moved")
    ppl.filter_rows("run", "moved", out="kept", keep="20:80")
    for at, (name, library) in enumerate(shards.items()):
        expected = json_lines(compress(rows[6 * at :][:6], KEPT[6 * at :]))
        assert library.decompress(Path("kept", name).read_bytes()).decode() == expected


EMPTY_FILES = FILES | {
    "a.txt": lambda rows: "".join(row["text"].replace("\n", "") + "\n" for row in rows).encode(),
    "a.parquet": lambda rows: pd.DataFrame(rows).to_parquet(),
    "rows.json": lambda rows: json.dumps({"rows": rows}).encode(),
    **{
        f"{orient}.json": lambda rows, orient=orient: pd.DataFrame(rows).to_json(orient=orient).encode()
        for orient in ("split", "index", "table")
    },
}
COMPRESSIONS = {".gz": gzip, ".zst": zstd, ".bz2": bz2, ".xz": lzma}


@pytest.mark.parametrize("name", EMPTY_FILES)
def test_a_shard_with_no_kept_row_is_read_as_empty_in_every_compression(name):
    content = EMPTY_FILES[name](ROWS[:3])
    Path("in").mkdir()
    Path("in", name).write_bytes(content)
    for suffix, library in COMPRESSIONS.items():
        Path("in", name + suffix).write_bytes(library.compress(content))
    flags = {
        "encoding": Path(name).stem if name.startswith(("cp", "utf")) else None,
        "lines": name == "a.txt",
    }
    SCORER.score(ppl.read("in", **flags), out="run")
    ppl.filter_rows("run", "in", out="kept", keep_values=":0")
    assert list(ppl.read("kept", **flags).rows()) == []
    for suffix, library in COMPRESSIONS.items():
        assert library.decompress(Path("kept", name + suffix).read_bytes()) == Path("kept", name).read_bytes()


ODD = '[0.1234567890123456789012, 1.10, 1e400, -0, "\\u00e9 é ]}", {"a": 1, "a": 2}]'


@pytest.mark.parametrize(
    ("whole", "row"),
    [
        ('{"made": ODD, "index": [1, 2], "data": [ROWS]}', '{"text": TEXT,"x":ODD}'),
        ('{"columns": ["text", "x"], "data": [ROWS]}', "[TEXT,ODD]"),
        ("{ROWS}", '"NUMBER": {"text": TEXT, "x": ODD}'),
    ],
)
def test_a_json_table_keeps_the_spelling_of_its_values(whole, row):
    rows = [row.replace("NUMBER", str(at)).replace("TEXT", json.dumps(text)) for at, text in enumerate(TEXTS)]

    def written(rows):
        return (whole.replace("ROWS", ", ".join(rows)).replace("ODD", ODD) + "\n").encode()

    Path("a.json").write_bytes(written(rows))
    SCORER.score(ppl.read("a.json"), out="run")
    ppl.filter_rows("run", "a.json", out="kept", keep="20:80")
    assert Path("kept/a.json").read_bytes() == written(compress(rows, KEPT))


def test_a_list_that_may_run_beside_the_rows_is_refused():
    Path("a.json").write_text(json.dumps({"data": TEXTS, "target": list(range(24))}))
    SCORER.score(ppl.read("a.json"), out="run")
    with pytest.raises(ppl.PplError, match='"target" has as many entries as "data"'):
        ppl.filter_rows("run", "a.json", out="kept", keep="20:80")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_any_choice_of_lines_with_mixed_ends_comes_back(encoding):
    lines = ["a\r", "b\n", "\n", "\r", "c\r\n", "\n", "\r\n", "d"]
    Path("a.txt").write_bytes("".join(lines).encode(encoding))
    (file,) = find_input_files(["a.txt"], None, [])
    rows = FileRows(file, Place("a.txt", 1), np.arange(len(lines)) + 1, np.ones(len(lines), int))
    options = ReadOptions(None, None, None, False, True, encoding, None, None)
    for kept in product([False, True], repeat=len(lines)):
        copy_rows(rows, np.array(kept), options, copy := io.BytesIO(), store_labels=False)
        assert copy.getvalue().decode(encoding).splitlines() == [it.strip() for it in compress(lines, kept)]


def test_rows_that_would_be_misread_in_their_new_places_are_refused():
    # At the start of a file, this character is a byte-order mark and no text.
    Path("a.txt").write_text("\n\ufeffthe river\n", "utf-8")
    SCORER.score(ppl.read("a.txt", lines=True), out="run")
    with pytest.raises(ppl.PplError, match="would not read back as they were scored"):
        ppl.filter_rows("run", "a.txt", out="kept", keep=":")
    assert not Path("kept").exists()


def test_a_partition_keeps_its_folder_even_if_it_is_the_only_one():
    Path("in/lang=en").mkdir(parents=True)
    pd.DataFrame(ROWS).to_parquet("in/lang=en/a.parquet")
    SCORER.score(ppl.read("in"), out="run")
    ppl.filter_rows("run", "in", out="kept", keep="20:80")
    assert pq.read_table("kept").to_pylist() == [row | {"lang": "en"} for row in compress(ROWS, KEPT)]


def test_field_names_the_column_that_holds_the_scored_text():
    scored()
    renamed = [{"text": "another", "body": text} for text in TEXTS]
    Path("a.jsonl").write_text(json_lines(renamed))
    assert kept_rows(keep="20:80", field="body") == json_lines(compress(renamed, KEPT))
    scored([row | {"title": "a title"} for row in ROWS])
    for field, message in (("title", 'line 1 differs in "title"'), ("body", 'no field "body"')):
        with pytest.raises(ppl.PplError, match=message):
            kept_rows(keep="20:80", field=field, out="refused")


def test_a_tilde_is_the_home_folder(monkeypatch):
    scored(out="home/run")
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    ppl.filter_rows("~/run", "a.jsonl", out="~/kept", keep="20:80")
    assert Path("home/kept/a.jsonl").read_text() == json_lines(compress(ROWS, KEPT))


@pytest.fixture
def while_writing(monkeypatch):
    """Scores two shards, and takes what is to happen once, just before a filter copies the second."""
    Path("in/sub").mkdir(parents=True)
    Path("in/a.jsonl").write_text(json_lines(ROWS[:12]))
    Path("in/sub/b.jsonl").write_text(json_lines(ROWS[12:]))
    SCORER.score(ppl.read("in"), out="run")
    events = []

    def copy(rows, *rest):
        if events and rows.file.name.endswith("b.jsonl"):
            events.pop()()
        copy_rows(rows, *rest)

    monkeypatch.setattr(filtering, "copy_rows", copy)
    return events.append


def everything_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*"))


def test_a_second_filter_of_the_same_files_is_refused_while_the_first_is_at_work(while_writing):
    def second():
        with pytest.raises(ppl.PplError, match="Another command is writing the same files"):
            ppl.filter_rows("run", "in", out="kept", keep=":")

    while_writing(second)
    assert kept_rows("in", keep="20:80") == json_lines(compress(ROWS[:12], KEPT))
    assert everything_in("kept") == ["a.jsonl", "sub", "sub/b.jsonl"]


def test_a_file_that_appears_meanwhile_is_not_replaced(while_writing):
    while_writing(lambda: (Path("kept/sub").mkdir(), Path("kept/sub/b.jsonl").write_text("mine")))
    with pytest.raises(ppl.PplError, match=r"b\.jsonl. exists already"):
        kept_rows("in", keep="20:80")
    assert (everything_in("kept"), Path("kept/sub/b.jsonl").read_text()) == (["sub", "sub/b.jsonl"], "mine")


def test_an_interrupted_filter_leaves_nothing(while_writing):
    while_writing(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        kept_rows("in", keep="20:80", out="new/kept")
    assert not Path("new").exists()


def test_lines_of_text_and_whole_text_files_are_filtered():
    Path("in").mkdir()
    for at, text in enumerate(TEXTS):
        Path(f"in/{at:02}.txt").write_text(text)
    SCORER.score(ppl.read("in"), out="run")
    ppl.filter_rows("run", "in", out="kept", keep="20:80")
    assert [path.read_text() for path in sorted(Path("kept").iterdir())] == list(compress(TEXTS, KEPT))
    Path("a.txt").write_bytes("\r\n\r\n".join(TEXTS[::2]).encode())
    SCORER.score(ppl.read("a.txt", lines=True), out="lines")
    assert ppl.filter_rows("lines", "a.txt", out="kept", keep="50:").unscored_rows == 11
    assert Path("kept/a.txt").read_text().splitlines() == list(
        compress(TEXTS[::2], between(LOSSES[::2], 50, 100))
    )


def test_the_range_may_be_of_values_within_groups_of_long_rows_or_of_a_difference():
    rows = [row | {"meta": {"half": at // 12}} for at, row in enumerate(ROWS)]
    scored(rows)
    scored(rows, "other", ppl.Scorer(tiny.model(seed=1), TOKENIZER))
    long, gaps, middle = np.median(TOKENS) <= TOKENS, LOSSES - losses(tiny.model(seed=1)), np.median(LOSSES)
    sizes = [len(text.encode()) - len(TOKENIZER.tokenize(text)[0]) for text in TEXTS]
    cases = [
        ({"keep_values": f":{np.exp(middle)}"}, middle > LOSSES),
        ({"keep_values": f"{middle}:", "measure": "loss"}, middle < LOSSES),
        ({"keep": ":50", "measure": "bits-per-byte"}, between(LOSSES * TOKENS / sizes, 0, 50)),
        (
            {"keep": "10:30", "group_by": "meta.half"},
            np.ravel([between(x, 10, 30) for x in LOSSES.reshape(2, 12)]),
        ),
        ({"keep": ":50", "min_tokens": int(TOKENS[long].min())}, long & (np.median(LOSSES[long]) >= LOSSES)),
        ({"keep": ":25", "minus": "other"}, between(gaps, 0, 25)),
        ({"keep_values": ":0", "minus": "other"}, gaps < 0),
    ]
    for number, (keywords, flags) in enumerate(cases):
        assert 0 < flags.sum() < 24
        assert kept_rows(out=str(number), **keywords) == json_lines(compress(rows, flags))


def test_two_runs_may_read_the_same_rows_in_different_ways():
    rows = [{"prompt": "the river ", "answer": text} for text in TEXTS]
    scored(rows, prompt_field="prompt", field="answer")
    scored(rows, "alone", field="answer")
    given = np.array(
        [-each.logprob / each.tokens for each in SCORER.completions(map(list, map(dict.values, rows)))]
    )
    assert kept_rows(minus="alone", keep="50:") == json_lines(
        compress(rows, between(given - LOSSES, 50, 100))
    )
    scored(rows[::-1], "reversed", field="answer")
    scored(rows, prompt_field="prompt", field="answer")
    with pytest.raises(ppl.PplError, match='not the input of the run in "reversed"'):
        kept_rows(minus="reversed", keep="50:", out="more")


def test_bad_rows_are_dropped_and_a_packed_row_or_a_chat_is_kept_whole():
    packed = [
        {"input_ids": IDS[at] + IDS[at + 1], "seq_lengths": [len(IDS[at]), len(IDS[at + 1])]}
        for at in (0, 2, 4)
    ]
    scored([packed[0], {"input_ids": [999]}, *packed[1:], {"other": 1}], skip_bad_rows=True)
    means = (LOSSES * TOKENS)[:6].reshape(3, 2).sum(1) / TOKENS[:6].reshape(3, 2).sum(1)
    assert kept_rows(keep="50:") == json_lines(compress(packed, between(means, 50, 100)))
    chats = [{"messages": [user("Q"), assistant(text)]} for text in TEXTS[:3]]
    scored(chats, "chats", scorer_with(), chat=True, limit=2)
    with pytest.warns(ppl.PplWarning, match="only the first 2 rows"):
        ppl.filter_rows("chats", "a.jsonl", out="first", keep=":")
    assert Path("first/a.jsonl").read_text() == json_lines(chats[:2])


def test_another_input_is_refused_and_nothing_is_written():
    scored()
    for rows, message in (
        ([*ROWS[:20], {"text": TEXTS[20].upper()}, *ROWS[21:]], "line 21 differs"),
        (ROWS[::-1], "line 1 differs"),
        (ROWS[:-1], "has 23 rows, and 24"),
        (ROWS + ROWS[:1], "line 25 is past"),
    ):
        Path("a.jsonl").write_text(json_lines(rows))
        with pytest.raises(ppl.PplError, match=f"not the input of the run.*{message}"):
            kept_rows(keep="20:80")
    assert not Path("kept").exists()


def test_what_would_lose_data_or_mislead_is_refused():
    scored()
    scored(out="joined", join=True)
    scored(out="small", scorer=ppl.Scorer(tiny.model(), tiny.tokenizer(280)))
    SCORER.score(TEXTS[::-1], out="objects")
    Path("link").symlink_to(".")
    kept_rows(keep="20:80", out="taken")
    for keywords, message in (
        ({"out": "."}, "is an input"),
        ({"out": "link"}, "is an input"),
        ({"out": "a.jsonl"}, "is an input"),
        ({"out": "taken"}, "exists already"),
        ({"out": "kept.jsonl"}, "names a folder"),
        *(({"keep": keep}, "two percentiles") for keep in ("80:20", "20", "0:101", "nan:5")),
        ({"out": "memory://bucket/kept"}, "is a URL"),
        ({"keep_values": "1:2"}, "one of"),
        ({"keep": None, "keep_values": "1:2", "group_by": "id"}, "the same for all rows"),
        ({"group_by": "sauce"}, 'No row has a value in "sauce"'),
        ({"minus": "small"}, "tokenizers differ"),
        ({"minus": "joined"}, "joined its rows"),
        ({"minus": "objects"}, "not the texts of the run"),
    ):
        with pytest.raises(ppl.PplError, match=message):
            kept_rows(**{"keep": "20:80"} | keywords)
    assert Path("a.jsonl").read_text() == json_lines(ROWS)


def test_the_command_says_what_it_kept():
    scored()
    done = CliRunner().invoke(app, ["filter", "run", "a.jsonl", "--keep", "20:80", "-o", "kept"])
    assert f"Rows kept         {KEPT.sum()} of 24" in done.stdout
    assert f"Tokens kept       {TOKENS[KEPT].sum()} of {TOKENS.sum()}" in done.stdout


def test_filtering_imports_no_torch():
    code = "import sys, ppl; ppl.filter_rows; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=processes.environment()).returncode == 0
