"""Which backend runs, and what is said when Triton cannot."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from fused_logprobs import Head, InputError, backends, resolve_backend
from fused_logprobs.gpu import tiles
from fused_logprobs.gpu.cards import KIB, KNOWN_CARDS, Card
from fused_logprobs.gpu.tiles import Problem, Rule, Tile, TorchRule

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


@pytest.fixture
def use_table(monkeypatch, tmp_path):
    def use(*rules):
        tiles.write_rules(tmp_path / "tiles.json", list(rules))
        monkeypatch.setenv(tiles.TABLE_VARIABLE, str(tmp_path / "tiles.json"))

    monkeypatch.setattr(tiles, "table_for", tiles.table_for.__wrapped__)
    return use


def test_a_table_can_name_the_torch_backend_for_one_card_and_width_of_dtype(monkeypatch, use_table):
    pytest.importorskip("triton")
    use_table(TorchRule(["sm_75"], 16))

    def resolved(name, backend, dtype):
        monkeypatch.setattr(backends, "card_of", lambda device: KNOWN_CARDS[name])
        with warnings.catch_warnings(action="error"):
            return resolve_backend(backend, CUDA, dtype)

    assert resolved("T4", "auto", torch.float16) == "torch"
    others = [("T4", "triton", torch.float16), ("T4", "auto", torch.float32), ("L4", "auto", torch.float16)]
    assert [resolved(*each) for each in others] == 3 * ["triton"]
    use_table(Rule(["sm_75"], ["logprobs"], 16, Tile(32, 64, 32, 2, 2)), TorchRule(["sm_75"], 16))
    assert resolved("T4", "auto", torch.float16) == "triton"


@pytest.mark.parametrize(
    "extras",
    [{}, {"scale": 0.5}, {"softcap": 30.0}, {"bias": torch.zeros(99)}],
    ids=["plain", "scale", "softcap", "bias"],
)
def test_a_rule_for_plain_heads_is_not_used_with_a_bias_or_a_softcap(use_table, extras):
    plan = pytest.importorskip("fused_logprobs.gpu.plan")
    use_table(
        Rule(["sm_90"], ["logprobs", "divergence"], 16, Tile(32, 64, 32, warps=2, stages=2), plain=True)
    )
    hidden, weight = torch.empty(8, 64, dtype=torch.half), torch.empty(99, 64, dtype=torch.half)
    rest = Head(weight, **extras), torch.zeros(8, dtype=torch.int64), -100, KNOWN_CARDS["H100"]
    plans = plan.plan_logprobs(hidden, *rest), plan.plan_divergence(hidden, Head(weight), hidden, *rest)
    assert [each.launches[0].warps == 2 for each in plans] == 2 * [extras.keys() <= {"scale"}]


def test_a_flattened_tile_needs_room_for_both_heads(use_table):
    """Four stages of this tile take 128 KiB for each head, of an H100's 227."""
    own = Tile(128, 128, 64, 8, 4, tma=True, flatten=True)
    use_table(Rule(["sm_90"], ["logprobs", "divergence"], 16, own))
    problems = [Problem(kernel, torch.half, 8, 8, True) for kernel in ("logprobs", "divergence")]
    assert [tiles.choose_tile(KNOWN_CARDS["H100"], each) == own for each in problems] == [True, False]


def test_a_users_table_comes_before_the_shipped_one(use_table):
    own = Tile(32, 64, 32, warps=2, stages=2)
    use_table(Rule(["sm_90"], ["stats"], 16, own, max_rows=32))
    chosen = [
        tiles.choose_tile(KNOWN_CARDS["H100"], Problem("stats", torch.half, rows, 8, True))
        for rows in (32, 33)
    ]
    assert [tile == own for tile in chosen] == [True, False]


@pytest.mark.parametrize(
    "text", ["not JSON", '[{"archs": []}]', '{"a": 1}', '[{"archs": [], "bits": 16, "backend": "gluon"}]']
)
def test_a_broken_table_is_named(tmp_path, text):
    (tmp_path / "mine.json").write_text(text)
    with pytest.raises(InputError, match=r"mine\.json is not a tile table"):
        tiles.read_rules(tmp_path / "mine.json")
