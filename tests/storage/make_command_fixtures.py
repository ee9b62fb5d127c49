"""Run the command of a release in a folder of fixtures, and keep what it stores and prints.

    PYTHONPATH=../release:../release/kernels python tests/storage/make_command_fixtures.py FOLDER

FOLDER gets three tiny models, a text in three files, a folder for each command in `STORING`, and commands.json.
"""

import contextlib
import json
import os
import shlex
import sys
from pathlib import Path

from typer.testing import CliRunner

from ppl.cli.commands import app

SHARDS = "shards --id-field id --group-by source"
# Each of these is run to its end, and also until a bad row stops it.
STORING = {
    "one-file": "score model shards/a.jsonl --id-field id",
    "files": f"score model {SHARDS} --by-position",
    "comparison": f"compare model other {SHARDS}",
    "by-byte": f"compare model bytes {SHARDS}",
    "reference": "score model shards --save-reference --bos document",
    "leaderboard": f"leaderboard model other bytes -i {SHARDS} --bos document",
}
PRINTING = [
    "score other shards --out other-files",
    "compare files other-files",
    "compare reference other shards",
    "leaderboard reference other -i shards --markdown",
    "leaderboard reference other -i shards --csv",
    "filter files shards --keep 20:80 -o kept",
    "words model shards/c.jsonl --limit 3",
    "choose model questions.jsonl",
    *(f"score model shards/a.jsonl --protocol {name} --join" for name in ("gptq", "llama.cpp", "lm-eval")),
]


def run(command):
    return CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)


def write_inputs():
    sys.path.append(str(Path(__file__).parents[2]))
    from tests import tiny
    from tests.storage import make_fixtures

    pairs = {"model": make_fixtures.model_and_tokenizer(), "other": make_fixtures.other_model("same")}
    pairs["bytes"] = tiny.model(seed=1, vocab_size=257), tiny.tokenizer(257)
    for name, pair in pairs.items():
        for part in pair:
            part.save_pretrained(name)
    Path("shards").mkdir()
    for name, numbers in (("a", range(80)), ("b", range(80, 120)), ("c", range(120, 150))):
        rows = ({"id": f"r{n}", "source": "xyz"[n % 3], "text": tiny.prose(n % 14, n)} for n in numbers)
        Path("shards", f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    choices = [" river", " stone", " light"]
    questions = ({"prompt": tiny.prose(5, n).strip(), "choices": choices, "answer": n % 3} for n in range(12))
    Path("questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in questions))


@contextlib.contextmanager
def with_bad_row(path):
    """After the first chunk of 64 documents, which is saved by the time that the row stops the run."""
    whole = path.read_bytes()
    lines = whole.splitlines(keepends=True)
    path.write_bytes(b"".join([*lines[:70], b"{broken\n", *lines[70:]]))
    yield
    path.write_bytes(whole)


def write_interrupted(command, folder):
    """A reference reads its whole text first, so Ctrl-C has to stop it, here once it has saved a part."""
    from tests.storage.corpus import Batches

    def interrupt(_):
        if any(Path(folder).glob("**/parts/*/0-*")) and ("leaderboard" not in command or is_past_base()):
            raise KeyboardInterrupt

    def is_past_base():
        return any(Path(folder).glob("models/*/parts/*/0-*"))

    with Batches(interrupt):
        assert run(f"{command} --out {folder}").exit_code == 130


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    write_inputs()
    printed = {}
    for name, command in STORING.items():
        if name in ("reference", "leaderboard"):
            write_interrupted(command, f"{name}-unfinished")
        else:
            with with_bad_row(Path("shards/a.jsonl")):
                assert run(f"{command} --out {name}-unfinished").exit_code == 2
    for command in [*(f"{command} --out {name}" for name, command in STORING.items()), *PRINTING]:
        has_json = not any(word in command for word in ("words", "--markdown", "--csv", "filter"))
        for form in [command, f"{command} --json"][: 1 + has_json]:
            outcome = run(form)
            assert outcome.exit_code == 0, outcome.stderr
            printed[form] = outcome.stdout
    Path("commands.json").write_text(json.dumps(printed, indent=1, ensure_ascii=False) + "\n")
    for lock in Path().rglob(".lock"):
        lock.unlink()
