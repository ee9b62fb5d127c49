"""Batching, and what happens when the model fails."""

import gc
import math
import time
from functools import partial

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import ppl
from tests import tiny

DOCUMENTS = np.random.default_rng(0).integers(8, 320, (12, 40)).tolist()
PROBE = (1, 10)


def watching_inputs(scorer, watch):
    """A live model is probed before each run, on one row of ten tokens, which is not what these tests watch."""
    embedding = scorer.engine.module.get_input_embeddings()
    embedding.register_forward_pre_hook(
        lambda _, inputs: None if inputs[0].shape == PROBE else watch(inputs[0])
    )
    return scorer


def with_room_for(tokens, error=None):
    def allocate(inputs):
        if inputs.numel() > tokens:
            raise RuntimeError(error) if error else torch.OutOfMemoryError("CUDA out of memory.")

    return watching_inputs(ppl.Scorer(tiny.model()), allocate)


@pytest.mark.parametrize(
    "error",
    [
        None,
        "Invalid buffer size: 27.02 GB",
        "MPS backend out of memory (MPS allocated: 17.1 GB)",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
def test_out_of_memory_halves_the_batch_and_gives_the_same_figure(error):
    with pytest.warns(ppl.PplWarning, match="Out of memory"):
        result = with_room_for(100, error).score(DOCUMENTS)
    expected = sum(float(tiny.plain_nll(tiny.model(), ids).sum()) for ids in DOCUMENTS)
    assert (result.nll, result.tokens) == (pytest.approx(expected, rel=1e-5), 12 * 39)


@pytest.mark.filterwarnings("ignore::ppl.PplWarning")
def test_a_window_that_does_not_fit_gets_advice():
    with pytest.raises(ppl.PplError, match=r"single window of 40 tokens.*`window`"):
        with_room_for(30).score(DOCUMENTS)


def test_batches_keep_to_the_budget_and_are_under_a_tenth_padding():
    generator, sizes = np.random.default_rng(1), []
    documents = [[5] * length for length in generator.lognormal(2.7, 0.7, 3000).clip(2, 64).astype(int)]
    scorer = watching_inputs(
        ppl.Scorer(tiny.model(), batch_tokens=1000), lambda inputs: sizes.append(inputs.numel())
    )
    result = scorer.score(documents)
    assert max(sizes) <= 1000
    assert result.tokens == sum(map(len, documents)) - len(documents) > 0.9 * sum(sizes)


def test_a_job_gives_the_garbage_collector_its_settings_back():
    before = gc.get_threshold()
    with pytest.raises(ppl.PplError):
        ppl.perplexity(tiny.model(), [[5, 6], [5, 10_000]])
    assert gc.get_threshold() == before


def test_the_head_never_computes_more_than_one_row_of_logits():
    scorer, rows = ppl.Scorer(tiny.model()), []
    scorer.engine.module.register_forward_hook(lambda _, __, output: rows.append(output.logits.shape[:2]))
    assert scorer.score(DOCUMENTS).path == "fused"
    assert set(rows) - {PROBE} == {(1, 1)}


class Calls(TorchFunctionMode):
    """Tells `launch` of each call of the op, and `fetch` of each tensor that is read on the host."""

    def __init__(self, launch, fetch):
        self.hooks = {"fused_logprobs.token_logprobs.default": launch, str(torch.Tensor.cpu): fetch}

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.hooks.get(str(function), lambda: None)()
        return function(*arguments, **(keywords or {}))


def test_figures_are_not_fetched_after_each_window(monkeypatch):
    scorer, events = ppl.Scorer(tiny.model(), batch_tokens=1), []
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    with Calls(lambda: events.append("launch"), lambda: events.append("fetch")):
        scorer.score(DOCUMENTS)
    assert events == ["launch"] * 12 + ["fetch"]


@pytest.mark.gpu
def test_launching_batches_never_waits_for_the_gpu():
    class Bigram(torch.nn.Module):
        """A transformers model may wait for the GPU by itself."""

        def __init__(self):
            super().__init__()
            self.embedding, self.head = torch.nn.Embedding(320, 64), torch.nn.Linear(64, 320)

        def get_input_embeddings(self):
            return self.embedding

        def get_output_embeddings(self):
            return self.head

        def forward(self, input_ids):
            return self.head(self.embedding(input_ids))

    scorer = ppl.Scorer(Bigram().cuda(), batch_tokens=100)
    scorer.score(DOCUMENTS)
    strict, lenient = (partial(torch.cuda.set_sync_debug_mode, mode) for mode in ("error", "default"))
    try:
        with Calls(strict, lenient):
            result = scorer.score(DOCUMENTS)
    finally:
        lenient()
    assert (result.path, result.backend) == ("fused", "triton")


def test_a_nan_names_its_document_and_position_and_a_wider_dtype():
    model = tiny.model().half()
    scorer = ppl.Scorer(model)
    # After the attention, which would spread it to earlier positions.
    poisoned = [torch.tensor([False])]
    watching_inputs(scorer, lambda inputs: poisoned.append(inputs == 7))
    model.transformer.ln_f.register_forward_hook(
        lambda *call: call[2].masked_fill(poisoned[-1][..., None], math.nan)
    )
    with pytest.raises(ppl.PplError, match=r"NaN in document 2 at position 4.*bfloat16 or float32"):
        scorer.score([*DOCUMENTS[:2], [9, 9, 9, 7, 9, 9]])


def test_a_huge_loss_gives_an_infinite_perplexity_beside_a_finite_nll():
    model = tiny.model()
    model.transformer.ln_f.weight.data *= 1e4
    result = ppl.perplexity(model, DOCUMENTS)
    assert result.nll == pytest.approx(
        sum(float(tiny.plain_nll(model, ids).sum()) for ids in DOCUMENTS), rel=1e-5
    )
    assert (result.perplexity, result.to_dict()["perplexity"]) == (math.inf, "Infinity")
