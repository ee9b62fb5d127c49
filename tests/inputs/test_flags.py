"""What the command line adds to `ppl.read`."""

from pathlib import Path

import pytest

from ppl import PplError, PplWarning
from ppl.cli.flags import InputFlags, OutputFlags
from ppl.cli.inputs import source_of


@pytest.fixture(autouse=True)
def beside_a_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text("a,b\none,two\n")


def contents(*files, **flags):
    return [row.content for row in source_of(list(files), InputFlags(**flags), OutputFlags(), False).rows()]


def test_of_two_fields_the_last_is_scored_with_a_warning():
    with pytest.warns(PplWarning, match='--field takes one value.*Only "b"'):
        assert contents("a.csv", field=["a", "b"]) == ["two"]


def test_a_text_that_names_a_file_gets_a_warning():
    with pytest.warns(PplWarning, match="leave out --text"):
        assert contents(text=["a.csv"]) == ["a.csv"]


def test_words_in_place_of_a_file_point_to_the_flag_but_a_mistyped_path_does_not():
    with pytest.raises(PplError, match="--text"):
        contents("The kettle is on.")
    with pytest.raises(PplError, match=r"Check the path\.$"):
        contents("b.csv")


def test_an_input_may_have_a_name_that_starts_with_a_tilde():
    Path("~notes.txt").write_text("one")
    assert contents("~notes.txt") == ["one"]
