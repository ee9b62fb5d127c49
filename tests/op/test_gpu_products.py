"""The PyTorch path on a GPU. Meta tensors show which matmuls it asks for, and a real card checks their values."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.functional import linear
from torch.utils._python_dispatch import TorchDispatchMode

from fused_logprobs import Head, chunked
from ppl.model.float32 import widen_linears
from tests.op.support import Backend, check_divergence, check_head, draw

FLOAT32, FLOAT16, BFLOAT16 = torch.float32, torch.float16, torch.bfloat16


class Products(TorchDispatchMode):
    """Notes the dtypes of each matmul's inputs and result, and the result's size."""

    def __init__(self):
        super().__init__()
        self.dtypes, self.sizes = set(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket is torch.ops.aten.mm:
            self.dtypes.add((args[0].dtype, args[1].dtype, result.dtype))
            self.sizes.append(result.numel())
        return result


@pytest.fixture
def h100(monkeypatch):
    """Meta tensors pass for an H100's."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: not tensor.is_cpu))
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))


@pytest.fixture
def products(h100):
    with Products() as seen:
        yield seen


def operands(hidden_dtype, weight_dtype, rows=8, width=100):
    hidden = torch.empty(rows, 64, dtype=hidden_dtype, device="meta")
    weight = torch.empty(width, 64, dtype=weight_dtype, device="meta")
    return hidden, Head(weight), torch.empty(rows, dtype=torch.int64, device="meta")


def divergence(hidden, head, *rest):
    return chunked.token_divergence(hidden, head, hidden, head, *rest)


@pytest.mark.parametrize("function", [chunked.token_logprobs, chunked.token_stats, divergence])
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_16_bit_inputs_are_multiplied_as_they_are(products, function, dtype):
    function(*operands(dtype, dtype), -100)
    assert products.dtypes == {(dtype, dtype, FLOAT32)}


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_so_are_a_replayed_heads(h100, monkeypatch, dtype):
    # Unlike meta tensors, fake ones can be on a device that autocast knows. But they are a subclass.
    monkeypatch.setattr("ppl.model.float32.is_dense", lambda weight: True)
    with FakeTensorMode(), Products() as products, widen_linears():
        hidden, weight = (torch.empty(shape, dtype=dtype, device="cuda") for shape in [(1, 8, 64), (100, 64)])
        logits = linear(hidden, weight)
    assert products.dtypes == {(dtype, dtype, FLOAT32)}
    assert (logits.shape, logits.dtype) == ((1, 8, 100), FLOAT32)


@pytest.mark.parametrize(
    ("dtypes", "setting"),
    [
        ((FLOAT16, BFLOAT16), None),
        ((FLOAT32, BFLOAT16), None),
        ((BFLOAT16, FLOAT32), None),
        ((BFLOAT16, BFLOAT16), (torch.cuda, "get_device_capability", lambda device: (7, 5))),
        ((BFLOAT16, BFLOAT16), (torch.version, "hip", "7.0")),
    ],
)
def test_what_torch_would_refuse_is_widened(products, monkeypatch, dtypes, setting):
    if setting:
        monkeypatch.setattr(*setting)
    chunked.token_logprobs(*operands(*dtypes), -100)
    assert products.dtypes == {(FLOAT32, FLOAT32, FLOAT32)}


@pytest.fixture(params=[False, True], ids=["float32 sums", "float16 sums"])
def fp16_accumulation(request):
    # monkeypatch cannot undo this setting.
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_fp16_accumulation = matmul.allow_fp16_accumulation, request.param
    yield request.param
    matmul.allow_fp16_accumulation = before


def test_float16_is_widened_if_torch_would_sum_in_float16(products, fp16_accumulation):
    chunked.token_logprobs(*operands(FLOAT16, FLOAT16), -100)
    dtype = FLOAT32 if fp16_accumulation else FLOAT16
    assert products.dtypes == {(dtype, dtype, FLOAT32)}


@pytest.mark.parametrize("rows", [64, 1000, 8192])
def test_a_block_holds_32_to_64_mib_however_many_rows_there_are(products, rows):
    chunked.token_logprobs(*operands(BFLOAT16, BFLOAT16, rows, (1 << 26) // rows), -100)
    assert 1 << 23 <= products.sizes[0] == max(products.sizes) <= 1 << 24


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_16_bit_products_are_within_the_bound(monkeypatch, dtype, fp16_accumulation):
    backend = Backend("torch", "cuda")
    # Few outputs and long sums, which cuBLAS splits; then several blocks each way.
    check_head(backend, *draw(8, 300, 4096, dtype))
    hidden, head, targets = draw(4200, 5000, 64, dtype, bias=True)
    monkeypatch.setattr("fused_logprobs.chunked.blocks.GPU_BLOCK", (2048, 2048))
    check_head(backend, hidden, head, targets)
    check_divergence(backend, hidden, head, *draw(4200, 5000, 64, FLOAT32, seed=1))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_a_replayed_heads_logits_are_not_rounded(dtype):
    hidden, head, _ = draw(64, 1000, 1024, dtype, bias=True)
    with widen_linears():
        logits = linear(hidden.cuda().unsqueeze(0), head.weight.cuda(), head.bias.cuda())
    expected = linear(hidden.double(), head.weight.double(), head.bias.double())
    torch.testing.assert_close(logits[0].cpu().double(), expected, rtol=0, atol=3e-4)
