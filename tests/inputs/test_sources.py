"""Paths, folders, patterns, data sets, and the flags that go with them."""

import json
import os
import sys
from pathlib import Path

import fsspec
import pytest

from ppl import PplError, PplWarning, read
from ppl.core.protocols import PROTOCOLS
from ppl.inputs.corpus import Corpus


@pytest.fixture(autouse=True)
def in_a_folder_with_pattern_signs(tmp_path, monkeypatch):
    (tmp_path / "work [1]").mkdir()
    monkeypatch.chdir(tmp_path / "work [1]")


def write(*names):
    """Each file's one document is its name."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(json.dumps({"text": name}) if name.endswith(".jsonl") else name)


def contents(*paths, **flags):
    return [row.content for row in read(*paths, **flags).rows()]


def test_files_keep_the_order_given_and_their_names_as_ids():
    names = ["b.txt", "a[1].raw", ".hidden", "x::y.txt"]
    write(*names)
    assert [(row.id, row.content) for row in read(*map(Path, names)).rows()] == [(n, n) for n in names]


@pytest.mark.parametrize("path", ["data", "data/", "data/*", "data/**", "dat?", "data/**/*.txt"])
def test_folders_and_patterns_give_each_visible_file_once_in_order(path):
    visible = ["data/a.txt", "data/b/a.txt", "data/b/c/a.txt", "data/c.txt"]
    write(*reversed(visible), "data/.git/a.txt", "data/_temp/a.txt", "data/b/._a.txt", "data/Thumbs.db")
    assert [(row.id, row.content) for row in read(path).rows()] == [(name, name) for name in visible]


def test_hidden_names_that_are_asked_for_are_read():
    write(".cache/_data/a.txt", "_b.txt")
    assert contents(".cache/_data", ".cache/_data/*.txt", "_*.txt") == [".cache/_data/a.txt"] * 2 + ["_b.txt"]


def test_a_readme_is_a_document_among_texts_but_not_beside_tables():
    write("texts/README.md", "texts/a.txt", "tables/README.md", "tables/train/a.jsonl")
    assert contents("texts") + contents("tables") == [
        "texts/README.md",
        "texts/a.txt",
        "tables/train/a.jsonl",
    ]


@pytest.mark.parametrize("paths", [["shards"], ["shards/*"], ["shards/SHA256SUMS", "shards/a.jsonl"]])
def test_a_note_among_tables_is_refused(paths):
    write("shards/SHA256SUMS", "shards/a.jsonl")
    with pytest.raises(PplError, match=r"shards/SHA256SUMS is plain text beside tables.*pattern"):
        read(*paths)


def test_a_text_file_is_scored_with_tables_if_it_is_given_by_itself():
    write("shards/a.jsonl", "shards/b.txt")
    with pytest.raises(PplError, match="as a path of its own"):
        read("shards")
    with pytest.warns(PplWarning, match="b.txt is scored as plain text"):
        assert contents("shards/*.jsonl", "shards/b.txt") == ["shards/a.jsonl", "shards/b.txt"]


def test_links_are_followed_and_a_broken_one_is_refused():
    write("store/a.txt", "store/more/b.txt")
    Path("data").mkdir()
    Path("data/a.txt").symlink_to("../store/a.txt")
    Path("data/more").symlink_to("../store/more")
    Path("data/more/loop").symlink_to("..")
    Path("store/a.txt").rename("a.txt")
    with pytest.raises(PplError, match=r"data/a\.txt"):
        read("data")
    Path("data/more/loop").unlink()
    Path("a.txt").rename("store/a.txt")
    source = read("data")
    assert [row.content for row in source.rows()] == ["store/a.txt", "store/more/b.txt"]
    assert source.fraction() == 1
    assert contents("data/more") == contents("data/*/*.txt") == contents("data/m*") == ["store/more/b.txt"]


def test_a_link_back_to_its_own_folder_repeats_nothing():
    write("data/a.txt")
    Path("data/again").symlink_to(".")
    assert contents("data") == ["data/a.txt"]


@pytest.mark.parametrize("path", [".", "*", "**/*"])
def test_outputs_are_never_inputs(path):
    write("a.txt", "run/result.json", "run2/b.txt", "report.html")
    assert contents(path, exclude=["run", Path("report.html").resolve()]) == ["a.txt", "run2/b.txt"]


@pytest.mark.parametrize("kind", [str, Path])
def test_one_path_to_exclude_needs_no_list(kind):
    write("data/a.txt", "data/run/b.txt")
    assert contents("data", exclude=kind("data/run")) == ["data/a.txt"]


def test_an_output_folder_may_hold_the_input_folder():
    write("data/a.txt")
    assert contents("data", exclude=["."]) == ["data/a.txt"]


def test_a_url_is_read_through_its_file_system():
    memory = fsspec.filesystem("memory")
    memory.pipe({"/readers/b.jsonl": b'{"text": "b"}', "/readers/a.csv": b"text\na\n"})
    assert contents("memory://readers", "memory://readers/*.csv", "memory://readers/b.jsonl") == list("abab")
    memory.rm("/readers", recursive=True)


def test_a_pipe_loses_nothing_to_the_early_checks():
    reading, writing = os.pipe()
    os.write(writing, b'{"text": "a"}\n{"text": "b"}\n')
    os.close(writing)
    assert contents(f"/dev/fd/{reading}", format="jsonl") == ["a", "b"]
    os.close(reading)


def test_a_file_that_vanishes_is_named():
    write("a.txt")
    source = read("a.txt")
    Path("a.txt").unlink()
    with pytest.raises(PplError, match=r"a\.txt cannot be read: No such file"):
        list(source.rows())


def test_the_limit_counts_rows_across_files_and_reads_no_further():
    Path("a.txt").write_text("1\n2\n")
    Path("b.txt").write_text("3\n" + "4\n" * 100_000)
    Path("c.txt.gz").write_text("broken")
    source = read("a.txt", "b.txt", "c.txt.gz", lines=True, limit=3)
    assert [row.content for row in source.rows()] == ["1", "2", "3"]
    assert source.fraction() == 1


@pytest.mark.parametrize(
    ("paths", "flags", "message"),
    [
        ([], {}, "There is no input"),
        (["a.txt", "missing.txt"], {}, "missing.txt: no such file"),
        ([""], {}, "path is empty"),
        (["*.csv"], {}, "no file matches"),
        (["nowhere/*.csv"], {}, "no file matches"),
        (["empty"], {}, "holds no file"),
        (["a.xlsx"], {}, ".xlsx files cannot be read"),
        (["a.tar.gz"], {}, ".tar files cannot be read"),
        (["unknown://a.txt"], {}, "unknown://a.txt cannot be read"),
        ([["a.txt"]], {}, "read(*paths)"),
        (["-", "-"], {}, "only once"),
        (["a.txt"], {"format": "xml"}, "--format must be one of"),
        (["a.txt"], {"encoding": "klingon"}, "--encoding klingon"),
        (["a.txt"], {"encoding": "base64"}, "--encoding base64"),
        (["a.txt"], {"limit": 0}, "--limit"),
        (["a.txt"], {"quotes": "none"}, "--quotes must be parse or text"),
        (["a.jsonl"], {"quotes": "text"}, "--quotes is for CSV and TSV files"),
        (["a.txt"], {"split": "test"}, "--split chooses part of a data set"),
        (["a.txt"], {"dataset": "d"}, "Files and --dataset"),
        ([], {"dataset": "d", "lines": True}, "--lines is for files"),
        (["-"], {"field": "body"}, "--field needs rows with fields, and standard input"),
        (["a.jsonl", "a.txt"], {"chat": True}, "--chat needs rows with fields, and a.txt"),
        (["a.jsonl"], {"lines": True}, "--lines is for text files"),
        (["a.jsonl"], {"prompt": "{q}", "prompt_field": "q"}, "--prompt-field and --prompt"),
        (["a.jsonl"], {"prompt": "{q"}, "--prompt must name fields"),
        (["a.jsonl"], {"prompt": "{q!r}"}, "--prompt must name fields"),
        (["a.jsonl"], {"prompt": "Q: {q}", "field": "q"}, "name the same field"),
        (["a.jsonl"], {"last_turn": True}, "Add --chat"),
        (["a.jsonl"], {"join": True, "prompt_field": "q"}, "Leave out --join"),
        (["a.jsonl"], {"field": "q", "prompt_field": "q"}, "name the same field"),
    ],
)
def test_what_cannot_work_is_refused_before_any_row_is_asked_for(paths, flags, message):
    write("a.txt", "a.jsonl", "a.xlsx", "a.tar.gz", "empty/.keep")
    with pytest.raises(PplError) as raised:
        read(*paths, **flags)
    assert message in str(raised.value)


def documents(source):
    corpus = Corpus(source, PROTOCOLS["sliding"], chat=None, vocabulary=100)
    return [document.text for chunk in corpus.chunks() for document in chunk.documents], corpus.ledger.count(
        "skipped_rows"
    )


def test_a_lone_surrogate_stops_the_corpus_or_is_skipped_and_counted():
    Path("a.jsonl").write_text('{"text": "a"}\n{"text": "\\ud83d"}\n{"text": null}\n{oops\n{"text": "b"}\n')
    with pytest.raises(PplError, match=r"a\.jsonl, line 2: .*lone surrogate"):
        documents(read("a.jsonl"))
    assert documents(read("a.jsonl", skip_bad_rows=True)) == ([b"a", b"", b"b"], 2)
    assert documents(read("a.jsonl", skip_bad_rows=True, join=True)) == ([b"a\n\n\n\nb"], 2)


def test_a_data_set_is_read_by_subset_and_split(datasets):
    write("set/en/train.jsonl", "set/en/test.jsonl", "set/fr/train.jsonl")
    configs = "".join(f"- config_name: {name}\n  data_dir: {name}\n" for name in ("en", "fr"))
    Path("set/README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    (row,) = read(dataset="set", subset="en", split="test").rows()
    assert (row.content, row.where) == ("set/en/test.jsonl", f"{Path.cwd()}/set/en/test.jsonl, line 1")
    assert contents(dataset="set", subset="fr") == ["set/fr/train.jsonl"]
    for flags, message in [
        ({}, "'en', 'fr'.*--subset"),
        ({"subset": "de"}, "'en', 'fr'.*--subset"),
        ({"subset": "en"}, 'several splits. Choose from "train" and "test" with --split'),
        ({"subset": "en", "split": "dev"}, 'no split "dev"'),
        ({"subset": "fr", "field": "body"}, 'no field "body"'),
    ]:
        with pytest.raises(PplError, match=message):
            read(dataset="set", **flags)


def test_a_saved_data_set_is_read_whatever_format_it_was_left_in(datasets):
    data = datasets.Dataset.from_dict({"key": [7, 8], "input_ids": [[1, 2], [3]]})
    data.with_format("numpy").save_to_disk("set")
    source = read(dataset="set", id_field="key")
    rows = [(row.id, row.content, source.fraction()) for row in source.rows()]
    assert rows == [("7", {"input_ids": [1, 2]}, 0.5), ("8", {"input_ids": [3]}, 1.0)]


def test_a_data_sets_own_code_is_not_run(datasets):
    Path("set").mkdir()
    Path("set/set.py").write_text("open('ran', 'w').close()")
    with pytest.raises(PplError, match="data set set cannot be read"):
        read(dataset="set")
    assert not Path("ran").exists()


def test_without_the_datasets_package_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(PplError, match="pip install 'datasets>=4'"):
        read(dataset="set")


@pytest.mark.usefixtures("python_messages")
@pytest.mark.parametrize(
    ("path", "keywords", "named"),
    [
        ("a.jsonl", {"id_field": "key"}, "`id_field`"),
        ("a.jsonl", {"chat": True, "join": True}, "`join`"),
        ("a.jsonl", {"limit": 0}, "`limit`"),
        ("a.jsonl", {"lines": True}, "`lines`"),
        ("a.txt", {"field": "body"}, "`format`"),
        ("latin.txt", {"lines": True}, "`encoding`"),
        ("missing.txt", {}, "no such file"),
    ],
)
def test_in_python_a_message_names_keywords_and_no_flag(path, keywords, named):
    write("a.txt", "a.jsonl")
    Path("latin.txt").write_bytes(b"caf\xe9")
    with pytest.raises(PplError, match=named) as raised:
        read(path, **keywords)
    assert "--" not in str(raised.value)
