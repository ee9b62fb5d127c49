"""The README's examples run, and print what it shows."""

import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from ppl.cli.commands import app

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
# Not the digits in a name or a digest, which must be equal.
DECIMAL = re.compile(r"(?<![\w.])\d+\.\d+")

pytestmark = pytest.mark.hub


def code_blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", README, re.DOTALL | re.MULTILINE)


def split_commands(block):
    """Each command's arguments, and the output that is shown below it."""
    for session in re.split(r"^\$ ppl ", block.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
        command, _, shown = session.partition("\n")
        yield shlex.split(command), shown


def assert_shows(printed, shown):
    """`shown` may stop early, at "...". Its numbers may differ by the rounding of another CPU."""
    printed_lines, shown_lines = printed.splitlines(), shown.splitlines()
    if shown_lines[-1] == "...":
        shown_lines.pop()
        del printed_lines[len(shown_lines) :]
    # The README aligns with spaces what `ppl words` separates with tabs.
    printed, shown = (
        "\n".join(" ".join(line.split()) for line in lines) for lines in (printed_lines, shown_lines)
    )
    assert DECIMAL.sub("#", printed) == DECIMAL.sub("#", shown)
    numbers, expected = (list(map(float, DECIMAL.findall(text))) for text in (printed, shown))
    assert numbers == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("block", code_blocks("console"), ids=lambda block: " ".join(block.split()[2:5]))
def test_a_command_prints_what_the_readme_shows(block, tmp_path, monkeypatch):
    if block.startswith("$ ppl leaderboard"):
        pytest.skip("needs the GGUF files that llama.cpp's converter and llama-quantize make")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    # The command sets these, and the runner puts them back.
    environment = dict.fromkeys(["TRANSFORMERS_VERBOSITY", "HF_HUB_DISABLE_PROGRESS_BARS"])
    commands = list(split_commands(block))
    assert commands
    for arguments, shown in commands:
        # The README shows a CPU's dtype and backend.
        device = [] if arguments[0] == "filter" else ["--device", "cpu"]
        result = CliRunner().invoke(app, arguments + device, env=environment, catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        assert_shows(result.stdout, shown)


def test_the_python_example_prints_what_its_comment_shows(capsys):
    (block,) = code_blocks("python")
    exec(block, {})
    assert_shows(capsys.readouterr().out, block.rpartition("# ")[2].replace("…", ""))
