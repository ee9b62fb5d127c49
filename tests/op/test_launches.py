"""Triton's real launch path, down to a stub of NVIDIA's driver. No kernel runs, so no value is checked."""

import pytest
import torch

from tests.op.support import printed_by

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU's own driver launches the kernels")
KERNELS = {"scan_head", "scan_two_heads", "find_thresholds", "merge_head", "merge_divergence", "score_logits"}


@pytest.fixture(scope="module")
def launches():
    return printed_by("tests.op.stub_driver")


@pytest.mark.parametrize("loads", ["tma", "pointers"])
def test_every_kernel_reaches_the_driver_with_the_grid_and_the_parameters_of_its_plan(launches, loads):
    assert {each["kernel"] for each in launches[loads]["arrived"]} == KERNELS
    assert launches[loads]["arrived"] == launches[loads]["planned"]


@pytest.mark.parametrize("loads", ["tma", "pointers"])
def test_aligned_rows_arrive_as_a_tensor_map_and_others_as_a_pointer(launches, loads):
    """The first scan is of 1,000 bfloat16 rows of 768 features."""
    _, *rest = launches[loads]["arrived"][0]["parameters"]
    bfloat16 = 9
    assert (rest[:4] == [bfloat16, 768, 1000, 2 * 768]) == (loads == "tma")
