"""What a release's commands stored still opens, and they still print what they did. See make_command_fixtures.py."""

import io
import json
import re
import shutil
from pathlib import Path

import pandas as pd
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


def without_intervals(text):
    """Each file now begins a block, which moves an interval a little. test_merging.py holds the new ones."""
    if text.startswith("rank,"):
        table = pd.read_csv(io.StringIO(text), dtype=str)
        return table.drop(columns=table.filter(regex="_(low|high)$").columns).to_csv(index=False)
    return re.sub(r'(?<=interval": )\[[^]]*]', "0", re.sub(r"[\d.]+ to [\d.]+", "", text))


def assert_prints(command, released, is_stored=False):
    now = printed(command)
    if "shards" in command.split() and not is_stored:
        now, released = without_intervals(now), without_intervals(released)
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
    elif command.startswith("leaderboard"):
        # Its tables have gained rows and columns. Each number of each model is still among those of its rows.
        for line in (line for line in expected if {"other", "bytes"} & set(line[:4])):
            numbers = [pytest.approx(word, rel=0.011, abs=0.011) for word in line if isinstance(word, float)]
            assert any(all(number in row for number in numbers) for row in found), line
        return
    assert_holds([line for line in found if line[:2] != ["KL", "by"]], expected, tolerance=0.011)


def test_a_released_leaderboard_prints_from_its_folder_and_keeps_its_rows_beside_a_new_one():
    released = json.loads(PRINTED[f"{STORING['leaderboard']} --out leaderboard --json"])
    assert_holds(json.loads(printed("leaderboard leaderboard --json"))["rows"], released["rows"])
    shutil.copytree("other", "twin")
    board = json.loads(printed("leaderboard leaderboard twin -i shards --rank-by kl --json"))
    assert {row["model"] for row in board["rows"]} == {"model", "other", "bytes", "twin"}
    # The released row has no KL by block.
    assert [set(pair) for pair in board["ties"]] == [{"other", "twin"}]


@pytest.mark.parametrize("name", STORING)
def test_a_complete_folder_prints_what_it_did(name):
    command = f"{STORING[name]} --out {name}"
    for form in (command, f"{command} --json"):
        # A leaderboard scores its rows again, since the copied models have other dates.
        assert_prints(form, PRINTED[form], is_stored=name != "leaderboard")


@pytest.mark.parametrize("name", STORING)
def test_an_unfinished_folder_resumes_with_its_work_and_ends_as_the_release_did(name):
    scored = {}
    for state in ("unfinished", "fresh"):
        command = f"{STORING[name]} --out {name}-{state} --json"
        _, scored[state] = watched(assert_prints, command, PRINTED[f"{STORING[name]} --out {name} --json"])
        for path in (path for path in Path(name).rglob("*.parquet") if "models" not in path.parts):
            tables = pq.read_table(Path(f"{name}-{state}", path.relative_to(name))), pq.read_table(path)
            found, released = (table.to_pydict() for table in tables)
            if path.name == "blocks.parquet" and name != "one-file":
                found, released = (
                    {it: sum(table[it]) for it in ("nll", "tokens", "bytes")} for table in (found, released)
                )
            assert_holds(found, released)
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
    assert_holds(found["ratio"], released["ratio"])
    assert_holds(found["ratio_interval"], released["ratio_interval"], tolerance=0.1)
