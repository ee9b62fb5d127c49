"""What each verb's --help shows, and that the flags follow from the options."""

import inspect
import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
from typer.main import get_command

import ppl
from ppl.cli.commands import app
from ppl.cli.flags import InputFlags
from ppl.core.options import Options

VERBS = {name: verb for name, verb in get_command(app).commands.items() if name != "lm-eval"}
MODEL_VERBS = sorted(VERBS.keys() - {"filter", "merge"})
# For each input flag, arguments that use it rightly.
USES = {
    "--text": "--text penguin",
    "--field": "rows.csv --field a",
    "--id-field": "rows.csv --id-field b",
    "--group-by": "rows.csv --group-by b",
    "--prompt-field": "rows.csv --prompt-field c",
    "--prompt": "rows.csv --prompt {c}",
    "--chat": "rows.csv --chat --prompt-field c",
    "--last-turn": "rows.csv --chat --prompt-field c --last-turn",
    "--lines": "rows.txt --lines",
    "--join": "rows.csv --join",
    "--limit": "rows.csv --limit 1",
    "--shard": "rows.csv --shard 0/2",
    "--format": "rows.csv --format csv",
    "--encoding": "rows.csv --encoding utf-8",
    "--quotes": "rows.csv --quotes text",
    "--skip-bad-rows": "rows.csv --skip-bad-rows",
}


@pytest.fixture
def help_of(ppl_command):
    return lambda verb: ppl_command(verb, "--help", COLUMNS="200").stdout


def named_flags(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text))


def listed_flags(verb):
    return {name for it in VERBS[verb].params if not it.hidden for name in (*it.opts, *it.secondary_opts)}


@pytest.mark.parametrize("verb", VERBS)
def test_the_help_has_an_example_that_parses(help_of, verb):
    (example,) = re.findall(f"Example: ppl {verb} (.*)", help_of(verb))
    VERBS[verb].make_context(verb, shlex.split(example))


@pytest.mark.parametrize("verb", VERBS)
def test_the_help_mentions_no_flag_that_it_does_not_list(help_of, verb):
    assert named_flags(help_of(verb)) - {"--help"} <= listed_flags(verb)


@pytest.mark.parametrize("verb", VERBS)
def test_every_verb_gives_its_output_the_same_names(help_of, verb):
    (out,) = (parameter for parameter in VERBS[verb].params if parameter.name == "out")
    assert out.opts == ["--out", "--output", "-o"]
    assert set(out.opts) <= named_flags(help_of(verb))


@pytest.mark.parametrize("verb", MODEL_VERBS)
def test_an_input_flag_is_listed_exactly_if_the_verb_takes_it(ppl_command, help_of, monkeypatch, verb):
    def stop():
        raise ppl.PplError("taken")

    monkeypatch.setattr(f"ppl.cli.{verb}.import_engine", stop)
    Path("rows.csv").write_text("text,a,b,c\none more.,two more.,three more.,four more.\n")
    Path("rows.txt").write_text("one\ntwo\n")
    start = {"compare": "base other", "leaderboard": "base other", "choose": "model --choices text,a"}
    taken = set()
    for flag, use in USES.items():
        arguments = use.replace("rows.", "-i rows.") if verb == "leaderboard" else use
        if (
            ppl_command(verb, *start.get(verb, "model").split(), *arguments.split()).stderr
            == "Error: taken\n"
        ):
            taken.add(flag)
    assert taken == named_flags(help_of(verb)) & USES.keys()


@pytest.mark.parametrize("verb", MODEL_VERBS)
def test_every_option_has_a_flag(help_of, verb):
    assert {"--" + option.name.replace("_", "-") for option in fields(Options)} <= named_flags(help_of(verb))


def test_the_input_flags_are_the_keywords_of_read():
    keywords = {name: it.default for name, it in inspect.signature(ppl.read).parameters.items()}
    for name in ("paths", "exclude", "choices", "answer_field", "answers_from", "join_by"):
        del keywords[name]
    assert {flag.name: flag.default for flag in fields(InputFlags)} == keywords | {"text": None}


def test_every_flag_that_the_manual_of_the_command_names_is_listed():
    manual = (Path(__file__).parents[2] / "docs" / "command.md").read_text("utf-8")
    assert named_flags(manual) - {"-m", "--help"} <= set().union(*map(listed_flags, VERBS))
