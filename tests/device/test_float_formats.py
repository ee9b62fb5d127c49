"""Quantized checkpoints give a GPU the CPU's result, and never make the host wait for it."""

from unittest import mock

import pytest
import torch
from transformers import AutoConfig

import ppl
from ppl.checkpoints.locating import Checkpoint
from ppl.model.formats import read_quantized
from tests.device import simulated
from tests.formats.float_files import FOLDER, expected


@pytest.mark.parametrize(
    "name", ["ct-fp8-blocks", "ct-mixed", "ct-nvfp4-experts", "ct-random-hadamard", "modelopt-nvfp4-awq"]
)
def test_a_gpu_decodes_and_rounds_as_the_tool_does_without_waiting(name):
    ids = expected(name)["ids"]
    # transformers counts each expert's tokens in integers, which only a real GPU can.
    counting = mock.patch("torch.histc", lambda values, **bins: values.float().histc(**bins))
    with simulated.running() as machine, counting:
        scorer = ppl.Scorer(FOLDER / name, dtype="float32")
        assert scorer.score([ids]).nll == pytest.approx(sum(expected(name)["whole"]), abs=1e-4)
        machine.waits.clear()
        scorer.score([ids])
    assert not [
        cause for cause in machine.waits if any(it in cause for it in ("hooks", "activations", "numbers"))
    ]


@pytest.mark.parametrize("name", ["ct-g_idx", "ct-mxfp4", "fp8-ue8m0-experts", "mxfp4-gpt-oss"])
def test_a_gpu_decodes_the_same_bits(name):
    saved = read_quantized(Checkpoint(str(FOLDER / name)), AutoConfig.from_pretrained(FOLDER / name), True)
    for weight in saved.by_name.values():
        on_host = weight.read(torch.device("cpu"))
        with simulated.running():
            assert torch.equal(weight.read(torch.device("cuda", 1)).cpu(), on_host)
