"""Why a peer says that it cannot run."""

import pytest
import torch

from benchmarks.suites import peers
from benchmarks.support.harness import MissingError
from benchmarks.support.heads import HeadCase, Shape, draw_inputs


@pytest.mark.parametrize(
    ("hopper", "vocab_size", "softcap", "reason"),
    [
        (False, 256, None, "needs a Hopper GPU"),
        (True, 256, 30.0, "has no softcap"),
        (True, 300, None, "needs V to be a multiple of 128"),
        (True, 256, None, "needs quack-kernels"),
    ],
)
def test_quack_says_why_it_is_missing(monkeypatch, hopper, vocab_size, softcap, reason):
    monkeypatch.setattr(peers, "find_spec", lambda name: None)
    if hopper:
        monkeypatch.setattr(peers, "_need_hopper", lambda inputs: None)
    inputs = draw_inputs(HeadCase(Shape("", 32, vocab_size, softcap), 4), torch.device("cpu"), torch.float32)
    with pytest.raises(MissingError, match=reason):
        peers.LOSS_PEERS["quack"](inputs)
