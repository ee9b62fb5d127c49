"""What the command line adds to `ppl.read`."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from ppl import PplError
from ppl.cli.commands import app
from ppl.cli.flags import InputFlags
from ppl.cli.inputs import read_source


@pytest.fixture(autouse=True)
def beside_a_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text("a,b\none,two\n")


def contents(*files, **flags):
    return [row.content for row in read_source(list(files), InputFlags(**flags), False).rows()]


@pytest.mark.parametrize(
    "command",
    [
        "score model a.csv --field a --field=b",
        "score model a.csv --window 8 --field a --window 16",
        "words model a.csv -o a.tsv --output b.tsv",
        "choose model a.csv --choices a --choices b",
        "compare model other a.csv --dtype float16 --dtype float32",
        "leaderboard model other -i a.csv --limit 1 --limit 2",
        "filter run a.csv --out kept --keep :50 --keep 50:",
    ],
)
def test_two_values_for_a_flag_that_takes_one_are_refused(command):
    done = CliRunner().invoke(app, command.split())
    assert (done.exit_code, "takes one value" in done.stderr) == (2, True)


def test_a_flag_may_repeat_its_value_and_a_repeatable_one_takes_several():
    command = "score model a.csv --field c --field c --group-by a --group-by b"
    assert 'no field "c"' in CliRunner().invoke(app, command.split()).stderr


def test_a_text_that_names_a_file_is_refused_unless_it_is_among_other_texts():
    with pytest.raises(PplError, match="leave out --text"):
        contents(text=["a.csv"])
    assert contents(text=["a.csv", "A table."]) == ["a.csv", "A table."]


def test_words_in_place_of_a_file_point_to_the_flag_but_a_mistyped_path_does_not():
    with pytest.raises(PplError, match="--text"):
        contents("The kettle is on.")
    with pytest.raises(PplError, match=r"Check the path\.$"):
        contents("b.csv")


def test_an_input_may_have_a_name_that_starts_with_a_tilde():
    Path("~notes.txt").write_text("one")
    assert contents("~notes.txt") == ["one"]
