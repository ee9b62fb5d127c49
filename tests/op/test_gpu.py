"""What only a GPU can show. The other tests of this folder also run on one."""

from functools import partial

import pytest
import torch

from benchmarks.support.measuring import peak_extra_bytes
from fused_logprobs import (
    Head,
    logit_logprobs,
    reference,
    resolve_backend,
    token_divergence,
    token_logprobs,
    token_stats,
)
from fused_logprobs.gpu.cards import card_of
from fused_logprobs.gpu.tiles import prefers_torch
from tests.op.support import DTYPES, assert_within, bound, check_divergence, check_head, check_stats

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")


def draw_on_gpu(rows, width, size, dtype=torch.bfloat16, seed=0, **options):
    generator = torch.Generator(CUDA).manual_seed(seed)
    hidden = torch.randn(rows, size, generator=generator, device=CUDA, dtype=dtype)
    weight = torch.randn(width, size, generator=generator, device=CUDA, dtype=dtype).mul_(4 / size**0.5)
    return hidden, Head(weight, **options), torch.randint(width, (rows,), generator=generator, device=CUDA)


def in_place(function, *arguments):
    return function(*arguments, backend="triton")


def every_result(hidden, head, targets):
    return [
        in_place(token_logprobs, hidden, head, targets),
        *in_place(token_stats, hidden, head, targets),
        *in_place(partial(token_stats, variance=True), hidden, head, targets),
        *in_place(token_divergence, hidden, head, hidden.flip(1), head, targets),
    ]


def need_memory(gib):
    if torch.cuda.mem_get_info()[0] < gib * 2**30:
        pytest.skip(f"needs {gib} GiB of free GPU memory")


def test_triton_is_the_default_unless_the_table_names_the_torch_backend():
    expected = "torch" if prefers_torch(card_of(CUDA), torch.float16) else "triton"
    assert resolve_backend("auto", CUDA, torch.float16) == expected


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("width", "size", "softcap"), [(50257, 768, None), (32000, 4096, 30.0)])
def test_real_sizes_are_within_the_bound(dtype, width, size, softcap):
    hidden, head, targets = draw_on_gpu(1000, width, size, dtype, softcap=softcap)
    # Confident rows, where the tensor cores' rounding adds up in one direction.
    hidden[::2] += head.weight[targets[::2]]
    check_head(in_place, hidden, head, targets)
    check_stats(in_place, hidden, head, targets)
    check_divergence(in_place, hidden, head, *draw_on_gpu(1000, width + 47, 256, dtype, seed=1)[:2], targets)
    # With one hidden size, the two heads share a loop.
    check_divergence(in_place, hidden, head, *draw_on_gpu(1000, width, size, dtype, seed=1)[:2], targets)


@pytest.mark.parametrize("size", [8192, 8191], ids=["aligned", "pointers"])
def test_a_head_of_over_2_to_the_31_elements(size):
    need_memory(8)
    hidden, head, targets = draw_on_gpu(130, 270000, size)
    targets[:65] = torch.arange(270000 - 65, 270000)
    assert targets[0] * size > 2**31
    parts = [head.columns(start, start + 10000) for start in range(0, 270000, 10000)]
    logits = torch.cat([reference.head_logits(hidden, part) for part in parts], 1)
    for found in (
        in_place(token_logprobs, hidden, head, targets),
        in_place(token_stats, hidden, head, targets).logprob,
    ):
        assert_within(found, reference.logit_logprobs(logits, targets), bound(logits, head))


def test_hidden_states_and_logits_of_over_2_to_the_31_elements():
    need_memory(8)
    hidden, head, targets = draw_on_gpu(530000, 300, 4096)
    last = slice(-200, None)
    logits = reference.head_logits(hidden[last], head)
    for found, given, own_head in (
        (in_place(token_logprobs, hidden, head, targets), logits, head),
        (in_place(logit_logprobs, hidden, targets), hidden[last], None),
    ):
        assert_within(found[last], reference.logit_logprobs(given, targets[last]), bound(given, own_head))


def test_repeats_give_the_same_bits():
    arguments = draw_on_gpu(4000, 50257, 768)
    first = every_result(*arguments)
    for _ in range(20):
        assert all(map(torch.equal, first, every_result(*arguments)))


def test_a_cuda_graph_replays_on_new_inputs():
    hidden, head, targets = draw_on_gpu(300, 50257, 768)
    every_result(hidden, head, targets)
    graph = torch.cuda.CUDAGraph()
    # Capture fails on any sync with the host.
    with torch.cuda.graph(graph):
        captured = every_result(hidden, head, targets)
    hidden.neg_()
    targets.copy_(targets.flip(0))
    graph.replay()
    assert all(map(torch.equal, captured, every_result(hidden, head, targets)))


def test_a_new_number_of_rows_compiles_nothing(monkeypatch):
    import triton

    hidden, head, targets = draw_on_gpu(5000, 50257, 768)
    every_result(hidden, head, targets)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event))
    for rows in 1025, 2048, 3333:
        every_result(hidden[:rows], head, targets[:rows])
    assert compiled == []


def test_8192_rows_need_under_32_mib():
    hidden, head, targets = draw_on_gpu(8192, 262144, 640)
    assert peak_extra_bytes(lambda: in_place(token_stats, hidden, head, targets), CUDA) <= 32 * 2**20
    assert (
        peak_extra_bytes(lambda: in_place(token_divergence, hidden, head, hidden, head, targets), CUDA)
        <= 32 * 2**20
    )


def test_the_kernel_runs_on_the_inputs_own_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    hidden, head, targets = draw_on_gpu(300, 50257, 768)
    check_head(in_place, hidden.to("cuda:1"), Head(head.weight.to("cuda:1")), targets.to("cuda:1"))
