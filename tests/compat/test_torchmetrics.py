import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

torchmetrics = pytest.importorskip("torchmetrics")

from ppl import Head, PplError  # noqa: E402
from ppl.compat.torchmetrics import Perplexity  # noqa: E402

Theirs = torchmetrics.text.Perplexity


def batch(seed, shape=(2, 5), vocabulary=11):
    generator = torch.Generator().manual_seed(seed)
    logits = 4 * torch.randn(*shape, vocabulary, generator=generator)
    return logits, torch.randint(vocabulary, shape, generator=generator)


@given(
    shapes=st.lists(st.tuples(st.integers(1, 3), st.integers(2, 9)), min_size=1, max_size=4),
    ignore_index=st.sampled_from([None, -100, 0, 3]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16]),
)
def test_each_batch_and_the_total_are_those_of_torchmetrics(shapes, ignore_index, dtype):
    ours, theirs = Perplexity(ignore_index), Theirs(ignore_index)
    for seed, shape in enumerate(shapes):
        logits, target = batch(seed, shape)
        target[0, :2] = torch.tensor([ignore_index or 0, 1])
        logits = logits.to(dtype)
        torch.testing.assert_close(ours(logits, target), theirs(logits.float(), target), rtol=1e-5, atol=0)
    torch.testing.assert_close(ours.compute(), theirs.compute(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_float16_stays_finite_at_a_probability_of_e_to_the_minus_20(device):
    logits, target = torch.tensor([[[0, -20]]], device=device).half(), torch.tensor([[1]], device=device)
    assert Theirs().to(device)(logits, target).isinf()
    assert Perplexity().to(device)(logits, target).item() == pytest.approx(math.exp(20), rel=1e-5)


@pytest.mark.filterwarnings("error")
def test_hidden_states_count_as_their_logits_do():
    hidden, target = batch(0)
    weight, bias = batch(1, (11,))[0] / 8, batch(2, ())[0]
    target[1, 3:] = -100
    ours, theirs = Perplexity(-100), Theirs(-100)
    capped = 5 * torch.tanh(0.5 * (hidden @ weight.T + bias) / 5)
    # A result that is cached between the two updates must not outlive the second.
    for head, logits in ((weight, hidden @ weight.T), (Head(weight, bias, 0.5, 5.0), capped)):
        ours.update_hidden(hidden, head, target)
        theirs.update(logits, target)
        assert ours.compute().item() == pytest.approx(theirs.compute().item(), rel=1e-5)
    assert ours.update_count == 2


def test_it_resets_and_works_in_a_collection():
    metrics = torchmetrics.MetricCollection({"ours": Perplexity(), "theirs": Theirs()}, compute_groups=False)
    metrics.update(*batch(0))
    metrics.reset()
    metrics.update(*batch(1))
    assert metrics.clone().compute()["ours"].item() == pytest.approx(Theirs()(*batch(1)).item(), rel=1e-5)


def test_no_graph_is_kept():
    logits, target = batch(0)
    metric = Perplexity()
    assert not metric(logits.requires_grad_(), target).requires_grad
    assert not metric.total_log_probs.requires_grad


def test_sums_stay_exact_after_many_tokens_and_in_a_16_bit_parent():
    metric = Perplexity()
    torch.nn.ModuleList([metric]).to(torch.bfloat16)
    metric.reset()
    metric.count += 2**30
    metric.total_log_probs += 2**30
    metric.update(torch.zeros(1, 3, 2), torch.zeros(1, 3, dtype=torch.long))
    assert metric.count.item() == 2**30 + 3
    assert metric.total_log_probs.item() - 2**30 == pytest.approx(3 * math.log(2))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ([[1, -100]], "pass it as ignore_index"),
        ([[1, 200]], r"outside the vocabulary.*ignore_index\.$"),
        ([[1]], "nothing is shifted"),
        ([[1.0, 2.0]], "token ids are integers"),
    ],
)
def test_bad_targets_are_explained_and_not_counted(target, message):
    metric = Perplexity()
    with pytest.raises(ValueError, match=message) as raised:
        metric.update(torch.zeros(1, 2, 200), torch.tensor(target))
    assert isinstance(raised.value, PplError)
    assert metric.count == 0
