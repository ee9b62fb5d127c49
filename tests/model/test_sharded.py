"""A live model under FSDP2, on two processes over gloo. One pair of processes does the work of all tests."""

import json
import os
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import ppl
from ppl.compat.trainer import PerplexityCallback
from tests import processes, tiny
from tests.compat import training
from tests.model import architectures, reference
from tests.storage.corpus import TEXTS, assert_whole, expected, scorer

# Three windows of unlike length, so that one process has two batches and the other one.
UNEVEN = reference.documents((60, 30, 5))


def sharded(model, *modules, **settings):
    for module in (*modules, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)), **settings)
    return model


def gpt2():
    model = tiny.model()
    return sharded(model, *model.transformer.h)


def llama(**settings):
    """Its head is sharded by itself."""
    model = architectures.build("llama")
    return sharded(model, *model.model.layers, model.lm_head, **settings)


def losses(scores_between):
    model, found = gpt2().train(), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.03)
    live = scorer(model, distributed=True) if scores_between else None
    torch.manual_seed(dist.get_rank())
    for ids in torch.randint(320, (4, 2, 12)):
        found.append(model(ids, labels=ids).loss)
        found[-1].backward()
        # Before the step, so that weights that were left whole would go stale.
        figure = live and live.score(TEXTS[:9]).nll
        optimizer.step()
        optimizer.zero_grad()
    if live:
        whole = tiny.model()
        whole.load_state_dict({name: weight.full_tensor() for name, weight in model.state_dict().items()})
        figure = [live.score(TEXTS[:9]).nll, scorer(whole).score(TEXTS[:9]).nll]
    return [loss.item() for loss in found], figure


def with_callback(folder):
    """accelerate shards only on a GPU, so this Trainer is kept from wrapping a model that is sharded already."""
    run = training.trainer(folder, [PerplexityCallback(training.TEXTS, steps=2)], gpt2(), ddp_backend="gloo")
    run.accelerator.prepare_model = lambda model, **_: model
    run.train()
    whole = tiny.model()
    whole.load_state_dict({name: weight.full_tensor() for name, weight in run.model.state_dict().items()})
    return training.logged(run.state.log_history), training.plain_perplexity(whole)


def refusal(call):
    with pytest.raises(ppl.PplError) as error:
        call()
    return str(error.value)


def member(rank, port, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    live = scorer(gpt2(), distributed=True, batch_tokens=500)
    parallel = parallelize_module(
        architectures.build("llama"), init_device_mesh("cpu", (2,)), {"lm_head": ColwiseParallel()}
    )
    mixed = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    seen = {
        "corpus": live.score(TEXTS, out=folder / "run").to_dict(),
        "documents": [document.nll for document in live.documents(TEXTS[:80])],
        "uneven": ppl.perplexity(llama(), UNEVEN, distributed=True, batch_tokens=1).to_dict(),
        "mixed": ppl.perplexity(llama(mp_policy=mixed), UNEVEN, distributed=True).to_dict(),
        "one fails": refusal(lambda: live.score([*TEXTS[:70], 0.5 if rank else "a", *TEXTS])),
        "refusals": [
            refusal(lambda: scorer(gpt2())),
            refusal(lambda: live.tokens("the river")),
            refusal(lambda: ppl.compare(gpt2(), tiny.model(), UNEVEN, distributed=True)),
            refusal(lambda: ppl.Scorer(parallel, distributed=True)),
        ],
        "training": [losses(False), losses(True)],
        "callback": with_callback(folder),
    }
    (folder / f"{rank}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("sharded"), processes.free_port()
    with ExitStack() as stack:
        members = [stack.enter_context(processes.child(member, rank, port, folder)) for rank in range(2)]
        assert [processes.exit_code(process) for process in members] == [0, 0]
    return folder


@pytest.fixture(params=[0, 1])
def seen(folder, request):
    return json.loads((folder / f"{request.param}.json").read_text())


def test_a_corpus_gets_the_whole_models_figures_on_the_fused_path(folder, seen):
    assert_whole(folder / "run", seen["corpus"])
    assert seen["corpus"]["path"] == "fused"
    assert seen["documents"] == pytest.approx([nll for nll, _ in expected()[:80]], rel=1e-5)
    # The folder is that of the same weights when they are not sharded.
    assert scorer().score(TEXTS, out=folder / "run").to_dict() == seen["corpus"]


def test_uneven_work_and_a_head_that_is_sharded_by_itself(seen):
    nll = reference.own_nll(architectures.build("llama"), UNEVEN).sum()
    assert (seen["uneven"]["path"], seen["uneven"]["nll"]) == ("fused", pytest.approx(nll, rel=1e-5))
    assert (seen["mixed"]["path"], seen["mixed"]["nll"]) == ("fused", pytest.approx(nll, rel=2e-2))
    assert "dtype=bfloat16" in seen["mixed"]["signature"]


def test_training_goes_on_with_the_same_losses_and_the_figure_follows_it(seen):
    (plain, _), (watched, (figure, of_whole_model)) = seen["training"]
    assert watched == plain
    assert figure == pytest.approx(of_whole_model, rel=1e-5)


def test_the_callback_logs_the_whole_models_figure(seen):
    figures, of_whole_model = seen["callback"]
    assert [step for step, _ in figures] == [0, 2, 4, 5]
    assert figures[-1][1] == pytest.approx(of_whole_model, rel=1e-4)


def test_an_error_on_one_process_stops_the_other(seen):
    assert "Document 70" in seen["one fails"] or "Another process" in seen["one fails"]


def test_other_uses_are_refused(seen):
    causes = ["`distributed=True`", "`distributed=True`", "cannot be compared", "tensor parallelism"]
    assert all(cause in message for cause, message in zip(causes, seen["refusals"], strict=True))


@pytest.mark.parametrize(("mark", "kind"), [("ds_id", "ZeRO-3"), ("_fsdp_flattened", "FSDP1")])
def test_other_kinds_of_sharding_are_refused(mark, kind):
    """Both need a GPU, so the mark that each puts on a weight stands in for it."""
    model = tiny.model()
    setattr(model.lm_head.weight, mark, True)
    with pytest.raises(ppl.PplError, match=kind):
        ppl.Scorer(model, distributed=True)
