"""What a release's commands stored still opens, and they still print what they did. See make_command_fixtures.py."""

import json
import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.storage.corpus import watched
from tests.storage.make_command_fixtures import PRINTING, STORING, run
from tests.storage.test_released_formats import assert_holds

RELEASED = Path(__file__).with_name("commands-2")
PRINTED = json.loads((RELEASED / "commands.json").read_bytes())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))


def printed(command):
    outcome = run(command)
    assert outcome.exit_code == 0, outcome.stderr
    return outcome.stdout


def words_and_numbers(text):
    """Without the lines that the release did not print here."""

    def parsed(word):
        try:
            return float(word.rstrip("%"))
        except ValueError:
            return word

    lines = [
        line
        for line in text.splitlines()
        if line.strip()
        and not line.startswith(("Warning", "Fields read", "  Fields read", "  per character"))
    ]
    return [[parsed(word) for word in line.replace(",", " ").split()] for line in lines]


def assert_prints(command, released):
    now = printed(command)
    if "shards" in command.split():
        # The digest of several files has changed since, which test_shards.py holds.
        now, released = (re.sub(r"text=\w+", "text=", each) for each in (now, released))
    # The release counted a file's header among the bits of these float32 weights. Its saved results keep that number.
    now, released = (
        re.sub(r"\b(34\.89|34\.892929\d*|33\.38|33\.378787\d*|32\.0+)\b", "32.0", each)
        for each in (now, released)
    )
    if "--json" in command:
        assert_holds(json.loads(now), json.loads(released), tolerance=1e-3)
        return
    found, expected = map(words_and_numbers, (now, released))
    if "--csv" in command:
        # Later releases may add columns.
        found = [line[: len(then)] for line, then in zip(found, expected, strict=True)]
    assert_holds(found, expected, tolerance=0.011)


@pytest.mark.parametrize("name", STORING)
def test_a_complete_folder_prints_what_it_did(name):
    command = f"{STORING[name]} --out {name}"
    for form in (command, f"{command} --json"):
        assert_prints(form, PRINTED[form])


@pytest.mark.parametrize("name", STORING)
def test_an_unfinished_folder_resumes_with_its_work_and_ends_as_the_release_did(name):
    scored = {}
    for state in ("unfinished", "fresh"):
        command = f"{STORING[name]} --out {name}-{state} --json"
        _, scored[state] = watched(assert_prints, command, PRINTED[f"{STORING[name]} --out {name} --json"])
        for path in (path for path in Path(name).rglob("*.parquet") if "models" not in path.parts):
            tables = pq.read_table(Path(f"{name}-{state}", path.relative_to(name))), pq.read_table(path)
            assert_holds(*(table.to_pydict() for table in tables))
    assert scored["unfinished"] < scored["fresh"]


@pytest.mark.parametrize("command", PRINTING)
def test_a_command_prints_what_it_did(command):
    shutil.rmtree("kept")
    for form in (form for form in (command, f"{command} --json") if form in PRINTED):
        assert_prints(form, PRINTED[form])
    if command.startswith("filter"):
        for path in (RELEASED / "kept").iterdir():
            assert Path("kept", path.name).read_bytes() == path.read_bytes()


def test_a_released_run_of_several_files_compares_with_a_new_one():
    printed("score other shards --out new")
    released = json.loads(PRINTED["compare files other-files --json"])
    found = json.loads(printed("compare files new --json"))
    for name in ("ratio", "ratio_interval"):
        assert_holds(found[name], released[name])
