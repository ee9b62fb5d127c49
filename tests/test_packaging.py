"""The built wheel works by itself, and the checkout shadows no other package."""

import ast
import json
import subprocess
import sys
import tomllib
from importlib.machinery import PathFinder
from importlib.metadata import packages_distributions
from pathlib import Path
from zipfile import ZipFile

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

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


def test_every_package_that_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (
        each for name, extra in project["optional-dependencies"].items() if name != "dev" for each in extra
    )
    declared = {canonicalize_name(Requirement(each).name) for each in (*project["dependencies"], *extras)}
    nodes = (
        node
        for package in ("ppl", "kernels")
        for path in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    )
    imported = {(getattr(node, "module", None) or node.names[0].name).partition(".")[0] for node in nodes}
    owners = packages_distributions()
    foreign = imported - {"ppl", "fused_logprobs", "compression", *sys.stdlib_module_names}
    assert not {
        name for name in foreign if not declared & set(map(canonicalize_name, owners.get(name, [name])))
    }
