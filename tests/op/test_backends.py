"""Which backend runs, and what is said when Triton cannot."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from fused_logprobs import InputError, backends, resolve_backend
from fused_logprobs.gpu import tiles
from fused_logprobs.gpu.cards import KIB, KNOWN_CARDS, Card
from fused_logprobs.gpu.tiles import Job, Rule, Tile

ROOT = Path(__file__).parents[2]
CUDA = torch.device("cuda", 0)

WITHOUT_INTERPRETER = """
import json, sys, torch

def attempt(backend):
    try:
        return token_logprobs(torch.ones(1, 8), torch.ones(4, 8), torch.tensor([0]), backend=backend).item()
    except InputError as error:
        return str(error)

sys.modules["triton"] = None
from fused_logprobs import InputError, token_logprobs
absent = [attempt("auto"), attempt("triton")]
del sys.modules["triton"]
print(json.dumps([*absent, attempt("triton")]))
"""


def test_the_cpu_path_needs_no_triton_and_the_triton_path_says_what_it_needs():
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT / "kernels")}
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_INTERPRETER], env=environment)
    logprob, absent, on_cpu = json.loads(output)
    assert logprob == pytest.approx(-1.386294)
    assert "Triton is not installed" in absent
    assert "TRITON_INTERPRET=1" in on_cpu


def test_a_cpu_takes_the_pytorch_path_by_default():
    assert resolve_backend("auto", torch.device("cpu"), torch.float32) == "torch"


@pytest.mark.parametrize("name", KNOWN_CARDS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_every_known_card_takes_triton_by_default(monkeypatch, name, dtype):
    pytest.importorskip("triton")
    monkeypatch.setattr(backends, "card_of", lambda device: KNOWN_CARDS[name])
    assert resolve_backend("auto", CUDA, dtype) == "triton"


@pytest.mark.parametrize("card", [Card("sm_61", 28, 48 * KIB), Card("sm_86", 28, 16 * KIB)], ids=str)
def test_a_card_without_a_tile_takes_the_pytorch_path_and_says_so_once(monkeypatch, card):
    pytest.importorskip("triton")
    monkeypatch.setattr(backends, "card_of", lambda device: card)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [resolve_backend("auto", CUDA, torch.float16) for _ in range(3)] == 3 * ["torch"]
    assert [card.arch in str(warning.message) for warning in caught] == [True]
    with pytest.raises(InputError, match="no tile"):
        resolve_backend("triton", CUDA, torch.float16)


def test_a_gpu_without_a_c_compiler_takes_the_pytorch_path(monkeypatch):
    runtime = pytest.importorskip("triton.runtime")

    def build(_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(type(runtime.driver), "active", property(build))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(backends, "card_of", lambda device: KNOWN_CARDS["H100"])
    monkeypatch.setattr(backends, "_driver_obstacle", backends._driver_obstacle.__wrapped__)
    with pytest.warns(RuntimeWarning, match="Failed to find C compiler"):
        assert resolve_backend("auto", CUDA, torch.float16) == "torch"


def test_a_users_table_comes_before_the_shipped_one(monkeypatch, tmp_path):
    own = Tile(32, 64, 32, warps=2, stages=2)
    tiles.write_rules(tmp_path / "tiles.json", [Rule(["sm_90"], ["stats"], 16, own, max_rows=32)])
    monkeypatch.setenv(tiles.TABLE_VARIABLE, str(tmp_path / "tiles.json"))
    monkeypatch.setattr(tiles, "rules_for", tiles.rules_for.__wrapped__)
    chosen = [
        tiles.choose_tile(KNOWN_CARDS["H100"], Job("stats", torch.half, rows, 8, True)) for rows in (32, 33)
    ]
    assert [tile == own for tile in chosen] == [True, False]


@pytest.mark.parametrize("text", ["not JSON", '[{"archs": []}]', '{"a": 1}'])
def test_a_broken_table_is_named(tmp_path, text):
    (tmp_path / "mine.json").write_text(text)
    with pytest.raises(InputError, match=r"mine\.json is not a tile table"):
        tiles.read_rules(tmp_path / "mine.json")
