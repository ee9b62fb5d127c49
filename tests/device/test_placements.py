"""Every job gives the CPU's result wherever its model is, and touches no other device."""

from functools import cache

import pytest

from tests.device import simulated
from tests.device.jobs import JOBS

_OVER_TWO = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], "cuda:0")
_OVER_TWO |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "cuda:1")
# The kind of machine, the options, and the devices that they name.
PLACEMENTS = {
    "one GPU": ("cuda", {}, {"cuda:0"}),
    "a second GPU": ("cuda", {"device": "cuda:1"}, {"cuda:1"}),
    "two GPUs": ("cuda", {"device_map": _OVER_TWO}, {"cuda:0", "cuda:1"}),
    "an offloaded head": ("cuda", {"device_map": {"model": "cuda:0", "lm_head": "cpu"}}, {"cuda:0"}),
    "mps": ("mps", {}, {"mps:0"}),
    "streamed through a second GPU": ("cuda", {"device": "cuda:1", "stream_layers": True}, {"cuda:1"}),
}


@cache
def on_the_cpu(job, saved):
    with simulated.running() as machine:
        numbers = JOBS[job](saved, 4, device="cpu")
    assert not machine.used
    return numbers


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("job", JOBS)
def test_a_job_gives_the_cpus_result(saved, job, placement):
    kind, options, devices = PLACEMENTS[placement]
    with simulated.running(kind) as machine:
        numbers = JOBS[job](saved, 4, **options)
    assert numbers == pytest.approx(on_the_cpu(job, saved), rel=1e-5, abs=2e-4)
    assert machine.used == devices
    assert (machine.kernel_calls > 0) == (kind == "cuda")
