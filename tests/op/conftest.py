import importlib.util
from dataclasses import replace

import pytest
import torch

from fused_logprobs.chunked import autotuning, blocks, onednn
from fused_logprobs.gpu import cards
from tests.op.support import Backend

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "gpu-pointers", "gpu-torch")]


@pytest.fixture(params=["torch", "torch-onednn", "interpreted-tma", "interpreted-pointers", *ON_GPU])
def backend(request, monkeypatch):
    """Each way to run the op, with blocks and cards so small that test inputs need several steps."""
    if request.param.startswith("torch"):
        monkeypatch.setattr(onednn, "LEAST_MULTIPLICATIONS", 1)
        monkeypatch.setattr(onednn, "LEAST_ROWS", 1)
        monkeypatch.setattr(autotuning.Autotuner, "rival_wins", lambda _: request.param == "torch-onednn")
        monkeypatch.setattr(blocks, "CPU_BLOCK", (48, 200))
        return Backend("torch", "cpu")
    if request.param == "gpu-torch":
        return Backend("torch", "cuda")
    if importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    if request.param.startswith("gpu"):
        if request.param == "gpu-pointers":
            monkeypatch.setattr("fused_logprobs.gpu.plan.tma_aligned", lambda matrix: False)
        return Backend("triton", "cuda")
    if torch.cuda.is_available():
        pytest.skip("the GPU runs the kernels")
    card = cards.KNOWN_CARDS["H100" if request.param == "interpreted-tma" else "A100"]
    monkeypatch.setattr(cards, "INTERPRETER", replace(card, processors=2, interpreted=True))
    return Backend("triton", "cpu")
