"""Models as their users hold them, left as they were."""

import copy

import pytest
import torch
from torch import distributed, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ppl
from ppl.model import live
from tests import tiny
from tests.model import architectures, reference
from tests.model.state import snapshot
from tests.model.tails import with_tail


@pytest.fixture
def training():
    """Mid-training: dropout on, one part frozen, and gradients in place."""
    model = tiny.model().train()
    model.transformer.ln_f.eval().requires_grad_(False)
    model.gradient_checkpointing_enable()
    ids = torch.tensor(reference.documents((8,)))
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    return model


def test_a_model_in_training_is_scored_without_dropout(training):
    assert reference.largest_error(ppl.Scorer(training), tiny.model()) < 1e-4


def test_the_model_and_tokenizer_are_left_as_they_were(training):
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = tiny.BOS, "left"
    tokenizer("a penguin", truncation=True, max_length=4, padding="max_length")

    def state():
        settings = {name: repr(value) for name, value in vars(tokenizer).items()}
        return snapshot(training), settings, tokenizer.backend_tokenizer.to_str()

    before = state()
    scorer = ppl.Scorer(training, tokenizer)
    scorer.score([tiny.prose(100), "a penguin"])
    scorer.tokens("a penguin")
    assert state() == before
    unfinished = scorer.documents(["a penguin", "the fridge"])
    next(unfinished)
    assert state() == before


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("good_calls", range(6))
def test_the_model_is_left_as_it_was_after_an_exception(training, failure, good_calls):
    calls = []

    def fail(*_):
        calls.append(None)
        if len(calls) > good_calls:
            raise failure("broken")

    training.transformer.h[0].register_forward_hook(fail)
    before = snapshot(training)
    with pytest.raises((failure, ppl.PplError), match="broken"):
        ppl.perplexity(training, reference.documents())
    assert snapshot(training) == before


def test_a_model_can_train_on_after_scoring_in_inference_mode():
    model, ids = architectures.build("llama").train(), torch.tensor(reference.documents((8,)))
    with torch.inference_mode():
        ppl.perplexity(model, reference.documents())
    model(input_ids=ids, labels=ids).loss.backward()
    assert model.lm_head.weight.grad.any()


def test_the_callers_autocast_is_ignored():
    model = tiny.model()
    with torch.autocast("cpu", torch.bfloat16):
        scorer = ppl.Scorer(model)
        ours = reference.our_nll(scorer, reference.documents())
    assert scorer.engine.head.name == "fused"
    assert ours == pytest.approx(reference.own_nll(model, reference.documents()), abs=1e-4)


def test_the_callers_default_device_is_ignored():
    """As after torch.set_default_device("cuda"). The meta device stands in for a GPU."""
    model = architectures.build("gemma2")
    with torch.device("meta"):
        result = ppl.perplexity(model, [[20, 21, 22, 23]])
    expected = reference.own_nll(model, [[20, 21, 22, 23]]).sum()
    assert (result.path, result.nll) == ("fused", pytest.approx(expected, abs=1e-4))


@pytest.mark.parametrize("others", [[], [SDPBackend.FLASH_ATTENTION]])
def test_cudnn_attention_is_off_on_a_gpu_unless_the_caller_has_ruled_flash_attention_out(others):
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *others]):
        with live.eval_mode(nn.Identity(), torch.device("cuda"), without_adapter=False):
            assert torch.backends.cuda.cudnn_sdp_enabled() == (not others)
        assert torch.backends.cuda.cudnn_sdp_enabled()


def test_autocast_inside_the_model_shows_in_the_signature():
    """accelerate's mixed precision wraps forward so."""
    from accelerate.utils import convert_outputs_to_fp32

    model = tiny.model()
    scorer = ppl.Scorer(model)
    model.forward = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward))
    result = scorer.score(reference.documents())
    assert (result.path, "dtype=bfloat16" in result.signature) == ("fused", True)


@pytest.mark.parametrize("how", ["wrapped", "in place", "forward"])
def test_a_compiled_model_is_fused_and_not_compiled_again(how):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    model = tiny.model()
    if how == "wrapped":
        model = torch.compile(model, backend=backend)
    elif how == "in place":
        model.compile(backend=backend)
    else:
        model.forward = torch.compile(model.forward, backend=backend)
    with torch.no_grad():
        model(input_ids=torch.tensor(reference.documents((10,) * 4)), use_cache=False)
    traced = len(graphs)
    scorer = ppl.Scorer(model)
    assert reference.largest_error(scorer, tiny.model()) < 1e-4
    assert (scorer.engine.head.name, len(graphs)) == ("fused", traced)
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert len(graphs) == traced + 1 > 1


def test_a_model_in_ddp_is_scored_without_its_peers(tmp_path):
    distributed.init_process_group("gloo", init_method=(tmp_path / "group").as_uri(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(tiny.model().train())
        wrapped.register_forward_pre_hook(lambda *_: pytest.fail("DDP's forward would wait for other ranks"))
        scorer = ppl.Scorer(torch.compile(wrapped, backend="eager"))
        assert reference.largest_error(scorer, tiny.model()) < 1e-4
        assert (scorer.engine.head.name, wrapped.module.training) == ("fused", True)
    finally:
        distributed.destroy_process_group()


def test_a_model_that_returns_tuples_is_scored():
    model = tiny.model()
    model.register_forward_hook(lambda _, __, output: output.to_tuple())
    assert reference.largest_error(ppl.Scorer(model), tiny.model()) < 1e-4


def replace_head(model):
    model.lm_head = copy.deepcopy(model.lm_head)
    model.lm_head.weight.data.neg_()


CHANGES = {
    "weights": lambda model: model.lm_head.weight.data.mul_(0.5),
    "head": replace_head,
    "hook": lambda model: model.lm_head.register_forward_hook(lambda _, __, outputs: outputs / 2),
    "vocabulary": lambda model: model.resize_token_embeddings(400, mean_resizing=False),
    "dtype": lambda model: model.double(),
    "learned scale": lambda model: model.scale.data.fill_(0.99),
    "learned bias": lambda model: model.bias.data[::2].fill_(0.01),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_scorer_follows_a_model_that_changes(change):
    model = with_tail(lambda outputs, *_: outputs * model.scale + model.bias[: outputs.shape[-1]])
    model.scale, model.bias = nn.Parameter(torch.ones(())), nn.Parameter(torch.zeros(400))
    scorer = ppl.Scorer(model)
    assert scorer.score(reference.documents()).path == "fused"
    CHANGES[change](model)
    assert reference.largest_error(scorer, model) < 1e-4


@pytest.mark.parametrize("option", [{"dtype": "bfloat16"}, {"device_map": "auto"}])
def test_an_option_that_cannot_apply_to_a_live_model_is_refused(option):
    with pytest.raises(ppl.PplError, match="keeps its own device and dtype"):
        ppl.Scorer(tiny.model(), **option)
