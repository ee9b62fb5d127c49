"""The built wheel works by itself, and the checkout shadows no other package."""

import json
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from zipfile import ZipFile

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests import processes, tiny

ROOT = Path(__file__).parents[1]
# None in sys.modules makes an import fail as if the package were absent.
WITHOUT_TRITON = """
import sys
from importlib.metadata import entry_points

sys.modules["triton"] = None
import fused_logprobs, ppl

assert ppl.__file__.startswith(sys.path[0]) and fused_logprobs.__file__.startswith(sys.path[0])
entry_points(group="console_scripts")["ppl"].load()()
"""


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_every_file_of_both_packages_and_no_other_package(unpacked):
    def files(package):
        return {path.relative_to(package) for path in package.rglob("*.*") if path.suffix != ".pyc"}

    assert {path.name for path in unpacked.iterdir() if "dist-info" not in path.name} == {
        "ppl",
        "fused_logprobs",
    }
    assert files(unpacked / "ppl") == files(ROOT / "ppl")
    assert files(unpacked / "fused_logprobs") == files(ROOT / "kernels" / "fused_logprobs")


def test_the_wheels_command_scores_and_writes_a_page_without_triton(unpacked, tmp_path):
    text = tiny.prose(100)
    (unpacked / "command.py").write_text(WITHOUT_TRITON)
    command = [unpacked / "command.py", "score", tiny.save(tmp_path / "model"), "--text", text]
    done = subprocess.run(
        [sys.executable, *command, "--json", "--html", "page.html"],
        cwd=tmp_path,
        env=processes.environment() | {"PYTHONPATH": ""},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    nll, _ = tiny.plain_sliding(tiny.model(), tiny.tokenizer()(text).input_ids, 64, 32)
    assert json.loads(done.stdout)["nll"] == pytest.approx(nll, rel=1e-5)
    assert "penguin" in (tmp_path / "page.html").read_text()


def test_the_checkout_has_no_package_named_kernels():
    # transformers imports another package of that name, and then cannot load Llama.
    spec = PathFinder.find_spec("kernels", [str(ROOT), str(ROOT / "tests")])
    assert spec.origin is None
