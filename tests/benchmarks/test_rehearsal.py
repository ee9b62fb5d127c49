"""The one GPU command, run once on the CPU at tiny sizes."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

from benchmarks.report.page import update_page
from benchmarks.support.rows import read_rows
from benchmarks.tuning import adopt
from fused_logprobs.gpu.tiles import read_rules
from tests.benchmarks.support import write_rows, write_wheel

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]
PLUGIN = """
import gc, os

# Collecting garbage among torch's objects would slow each step's imports.
gc.disable()

def pytest_report_header():
    return "carried plugin sees " + os.environ.get("FUSED_LOGPROBS_TILES", "no table")

def pytest_collection_modifyitems(items):
    # On a CPU, torch.compile would spend half a minute in a C++ compiler.
    items[:] = [item for item in items if "torch.compile" not in item.name]
"""


@dataclass(frozen=True)
class Rehearsal:
    folder: Path
    process: subprocess.CompletedProcess

    def text(self, name):
        return (self.folder / name).read_text()


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory):
    folder, wheels = tmp_path_factory.mktemp("rehearsal") / "results", tmp_path_factory.mktemp("wheels")
    write_wheel(wheels, "carried_plugin", PLUGIN)
    command = [
        sys.executable,
        "-m",
        "benchmarks",
        folder,
        "--rehearse",
        "--wheels",
        wheels,
        "--minutes",
        "60",
    ]
    ours = ("TRITON_INTERPRET", "PYTEST_XDIST")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    environment["PYTEST_PLUGINS"] = "carried_plugin"
    return Rehearsal(
        folder, subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    )


def test_every_step_passes(rehearsal):
    assert rehearsal.process.returncode == 0, rehearsal.process.stdout + rehearsal.process.stderr
    steps = {each["step"]: each for each in json.loads(rehearsal.text("run.json"))["steps"]}
    assert list(steps) == [
        "tiles",
        "tests",
        "warm-up",
        "op",
        "divergence",
        "end-to-end",
        "lm-eval",
        "choices",
    ]
    assert {each["status"] for each in steps.values()} == {"passed"}
    assert "passed" in steps["warm-up"]["summary"]
    assert "PytestBenchmarkWarning" not in rehearsal.text("log.txt")


def test_gpu_tests_are_found_by_their_own_marks_and_by_their_fixtures(rehearsal):
    skipped = set(re.findall(r"^(tests/\S+\.py)::.* SKIPPED", rehearsal.text("log.txt"), re.MULTILINE))
    assert skipped >= {"tests/op/test_gpu.py", "tests/op/test_values.py", "tests/model/test_on_gpu.py"}


def test_the_folder_is_a_few_plain_files_that_say_where_and_when(rehearsal):
    names = {path.name for path in rehearsal.folder.iterdir()}
    assert names == {
        "run.json",
        "log.txt",
        "tiles.json",
        "tile_times.jsonl",
        "benchmarks.json",
        "report.md",
        "report.png",
    }
    machine = json.loads(rehearsal.text("run.json"))["machine"]
    assert (machine["kind"], machine["versions"]["torch"]) == ("cpu", torch.__version__)
    assert machine["device"] in rehearsal.text("report.md")
    assert machine["date"][:7] in rehearsal.text("report.md")


def test_later_steps_get_the_wheels_and_the_winning_tiles(rehearsal):
    assert rehearsal.text("log.txt").count(f"carried plugin sees {rehearsal.folder / 'tiles.json'}") == 7


def test_each_kernel_gets_a_measured_rule_whose_tile_was_timed(rehearsal):
    times = [json.loads(line) for line in rehearsal.text("tile_times.jsonl").splitlines()]
    assert [each["fault"] for each in times] == [""] * 9
    # The interpreter is far slower than PyTorch.
    torch_rule, *rules = read_rules(rehearsal.folder / "tiles.json")
    assert (torch_rule.backend, torch_rule.archs) == ("torch", ["sm_90"])
    assert [rule.kernels for rule in rules] == [["logprobs"], ["stats"], ["divergence"]]
    assert [vars(rule.tile) for rule in rules] == [each["tile"] for each in times if each["won"]]
    assert all(times[0]["machine"]["device"] in rule.measured for rule in rules)


def test_a_rehearsals_tiles_are_never_adopted(rehearsal, tmp_path):
    with pytest.raises(SystemExit, match="rehearsal"):
        adopt.main([str(rehearsal.folder), "--untested", "--table", str(tmp_path / "tiles.json")])


def test_gpu_rows_fill_every_target_and_table_of_the_page(rehearsal, tmp_path):
    """The suites' own rows, under the names and sizes that they would have on an H100."""
    renamed = []
    for row in read_rows(rehearsal.folder):
        machine = replace(row.machine, device="NVIDIA H100 PCIe", kind="cuda")
        for rows, size in (64, 640), (8192, 640), (8192, 2304), (8192, 4096):
            sizes = {"model": f"Gemma 3, D={size}", "rows": rows, "hidden_size": size, "vocab_size": 262144}
            sizes["softcap"] = 30.0 if size == 2304 else None
            entry = replace(row.entry, case=f"{row.entry.case} {rows} {size}", facts=row.entry.facts | sizes)
            renamed.append(replace(row, entry=entry, machine=machine))
    write_rows(tmp_path / "results" / "h100", *renamed)
    page = tmp_path / "performance.md"
    page.write_text((ROOT / "docs" / "performance.md").read_text())
    update_page(tmp_path / "results", page)

    targets, figures = re.findall(r"<!-- generated.*?<!-- end -->", page.read_text(), re.DOTALL)
    assert len(re.findall(r"(met|missed\*\*) on \d", targets)) == 16
    on_cpu, on_gpu = targets.split("| GPU, 16 bits |")
    assert "not measured" in on_cpu
    assert "not measured" not in on_gpu
    for title in "One head, N=64", "One head, N=8192", "Two heads, N=8192", "End to end", "lm-eval":
        assert f"| {title} |" in figures
    assert page.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
