"""The machine code of every shipped tile, compiled ahead of time from the launcher's own plans."""

from dataclasses import asdict

import pytest

from fused_logprobs.gpu.cards import KNOWN_CARDS
from fused_logprobs.gpu.tiles import SHIPPED_TABLE, Rule, read_rules
from tests.op.support import printed_by

pytest.importorskip("triton")
CARDS = {card.arch: card for card in KNOWN_CARDS.values()}


@pytest.fixture(scope="module")
def kernels():
    return printed_by("benchmarks.compile_report", "--json")


def select(kernels, **wanted):
    found = [each for each in kernels if all(each[key] in values for key, values in wanted.items())]
    assert found
    return found


def scans(kernels, arch, dtypes=("float16", "bfloat16")):
    return select(kernels, arch=[arch], kernel=["scan_head", "scan_two_heads"], dtype=dtypes)


def test_every_shipped_tile_is_compiled(kernels):
    for rule in (rule for rule in read_rules(SHIPPED_TABLE) if isinstance(rule, Rule)):
        assert {each["op"] for each in select(kernels, tile=[asdict(rule.tile)])} >= set(rule.kernels)


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"])
def test_every_kernel_fits_the_cards_shared_memory(kernels, arch):
    compiled = select(kernels, arch=[arch])
    assert len({each["kernel"] for each in compiled}) == 6
    assert [each for each in compiled if each["shared_memory"] > CARDS[arch].shared_memory] == []


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_nothing_spills(kernels, arch):
    assert select(kernels, arch=[arch], variance=[True])
    assert [each for each in select(kernels, arch=[arch]) if each["spilled_bytes"]] == []


@pytest.mark.parametrize(
    ("arch", "expected"),
    [("sm_80", {("mma", "cp.async")}), ("sm_90", {("wgmma", "tma"), ("wgmma", "cp.async")})],
)
def test_16_bit_loops_are_pipelined_on_tensor_cores(kernels, arch, expected):
    assert {(each["tensor_cores"], each["prefetch"]) for each in scans(kernels, arch)} == expected
    assert all((each["prefetch"] == "tma") == each["tile"]["tma"] for each in scans(kernels, arch))


@pytest.mark.parametrize("arch", ["sm_86", "sm_89", "sm_100", "sm_120", "gfx942"])
def test_other_cards_use_their_tensor_cores(kernels, arch):
    assert all(each["tensor_cores"] for each in scans(kernels, arch))


def test_hopper_overlaps_its_products_and_always_waits_for_them(kernels):
    assert [each for each in select(kernels, arch=["sm_90"]) if each["skippable_wait"]] == []
    assert [each for each in scans(kernels, "sm_90") if each["serialized"]] == []


def test_a_flattened_tile_gives_two_heads_of_one_hidden_size_one_loop(kernels):
    for each in select(scans(kernels, "sm_90"), kernel=["scan_two_heads"]):
        assert each["loops"] == (1 if each["tile"]["flatten"] and each["one_hidden_size"] else 3)


def test_float32_never_uses_plain_tf32(kernels):
    assert [each for each in select(kernels, dtype=["float32"]) if each["plain_tf32"]] == []


def test_no_kernel_needs_an_allocator(kernels):
    assert [each for each in kernels if each["scratch_bytes"]] == []


def test_the_checks_see_the_flaws_of_a_careless_kernel():
    code = printed_by("tests.op.careless_kernel")
    assert code["plain_tf32"]
    assert code["spilled_bytes"] > 0
    assert code["prefetch"] is None
