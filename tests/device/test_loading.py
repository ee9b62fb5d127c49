"""What is loaded on a GPU, onto which one, and in which dtype."""

import json
import os
import shutil
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from accelerate import infer_auto_device_map
from transformers import AutoModelForCausalLM
from transformers.integrations import hub_kernels

import ppl
from ppl.core.options import Options
from ppl.core.signature import signature_fields
from ppl.errors import naming_flags
from ppl.model.placement import loading_keywords
from tests import tiny
from tests.device import simulated
from tests.device.jobs import texts
from tests.model import reference


def dtypes(*results):
    return [signature_fields(result.signature)["dtype"] for result in results]


def with_config(source, folder, **settings):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


@pytest.mark.parametrize("attention", ["kernels-community/flash-attn2", "flash_attention_2"])
def test_a_config_cannot_ask_for_a_kernel_from_the_hub(saved, tmp_path, attention):
    with simulated.running():
        asking = with_config(saved / "base", tmp_path, attn_implementation=attention)
        assert ppl.perplexity(asking, texts(2)).nll == ppl.perplexity(saved / "base", texts(2)).nll


@pytest.mark.skipif(not hasattr(hub_kernels, "get_kernel_hub"), reason="needs the kernels package")
def test_a_layer_that_fetches_a_kernel_needs_trust(saved):
    from transformers.models.llama.modeling_llama import LlamaMLP

    def fetching(layer, hidden):
        hub_kernels.get_kernel("someone/kernel")

    with simulated.running(), mock.patch.object(LlamaMLP, "forward", fetching):
        with pytest.raises(
            ppl.PplError, match=r'needs the kernel "someone/kernel".*`trust_remote_code=True`'
        ):
            ppl.Scorer(saved / "base")
        # The hub is offline, so that is as far as the download gets.
        with pytest.raises(ppl.PplError, match="fails on them"):
            ppl.Scorer(saved / "base", trust_remote_code=True)


@pytest.mark.skipif(not hasattr(hub_kernels, "get_kernel_hub"), reason="needs the kernels package")
def test_nothing_asks_the_hub_for_a_kernel_as_an_architecture_is_imported_or_configured(saved, tmp_path):
    """GPT-Neo's module looks for flash attention. Nothing else in this process has imported it."""
    from ppl.compat.lm_eval import FusedLM

    neo = with_config(saved / "base", tmp_path / "neo", model_type="gpt_neo", num_hidden_layers=24)
    asking = with_config(saved / "base", tmp_path / "asking", attn_implementation="someone/kernel")
    with simulated.running(), mock.patch("huggingface_hub.HfApi.__init__", side_effect=OSError) as client:
        with pytest.raises(ppl.PplError):
            ppl.Scorer(neo)
        assert "transformers.models.gpt_neo.modeling_gpt_neo" in sys.modules
        with pytest.raises(ValueError, match='needs the kernel "someone/kernel"'):
            FusedLM(str(asking), device="cpu", experts_implementation="eager")
    assert not client.called


def test_lm_evals_model_loads_with_no_hub(saved):
    from lm_eval.api.instance import Instance

    from ppl.compat.lm_eval import FusedLM

    requests = [Instance("loglikelihood", {}, ("the river", " stone"), 0)]
    with simulated.running() as machine, mock.patch("torch.cuda.device_count", return_value=1):
        found, expected = (
            FusedLM(str(saved / "base"), device=device).loglikelihood(requests)[0][0]
            for device in ("cuda", "cpu")
        )
    assert machine.kernel_calls
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("base", "other", "options", "expected"),
    [
        ("bfloat16", "base.gguf", {}, ["float32", "float32"]),
        ("base.gguf", "bfloat16", {}, ["float32", "float32"]),
        ("bfloat16", "float16", {}, ["bfloat16", "bfloat16"]),
        ("bfloat16", "base.gguf", {"dtype": "float16"}, ["float16", "float16"]),
        ("bfloat16", "base.gguf", {"other_dtype": "float32"}, ["bfloat16", "float32"]),
    ],
)
def test_two_models_compute_in_one_dtype_unless_two_are_asked_for(saved, base, other, options, expected):
    with simulated.running():
        found = ppl.compare(saved / base, saved / other, texts(2), **options)
    assert dtypes(found.base, found.other) == expected


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_reference_or_a_live_model_fixes_the_dtype(saved, tmp_path, device):
    with simulated.running():
        ppl.perplexity(saved / "base", texts(2), out=tmp_path, save_reference=True, dtype="float16")
        live = AutoModelForCausalLM.from_pretrained(saved / "float16").to(device)
        for pair in ((tmp_path, saved / "base.gguf"), (saved / "base", tmp_path), (saved / "bfloat16", live)):
            found = ppl.compare(*pair, texts(2), device=device)
            assert dtypes(found.base, found.other) == ["float16", "float16"]


@pytest.mark.parametrize(("first", "expected"), [("base.gguf", "float32"), ("float16", "bfloat16")])
def test_all_rows_of_a_leaderboard_keep_the_dtype_of_its_first_call(saved, tmp_path, first, expected):
    with simulated.running():
        for names in (["bfloat16", first], ["bfloat16", "base.gguf", "float16", "other"]):
            board = ppl.leaderboard([saved / name for name in names], texts(2), out=tmp_path)
            assert set(dtypes(board.base, *(each.other for each in board.comparisons))) == {expected}


def test_an_unfinished_leaderboard_keeps_its_dtype_and_says_what_that_does_to_a_gguf_file(saved, tmp_path):
    with simulated.running():
        stopping = mock.patch("ppl.storage.folder.FolderStore._merge", side_effect=KeyboardInterrupt)
        with stopping, pytest.raises(KeyboardInterrupt):
            ppl.leaderboard([saved / "bfloat16", saved / "other"], texts(2), out=tmp_path)
        with pytest.warns(ppl.PplWarning, match="base.gguf.* runs in bfloat16"):
            board = ppl.leaderboard([saved / "bfloat16", saved / "base.gguf"], texts(2), out=tmp_path)
    assert dtypes(board.base, board.comparisons[0].other) == ["bfloat16"] * 2


@contextmanager
def as_process(rank, processes, gpus):
    """One of torchrun's processes on a machine. They meet only when they score."""
    place = {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(processes)}
    with simulated.running(count=gpus) as machine, mock.patch.dict(os.environ, place):
        yield machine


@pytest.mark.parametrize(
    ("rank", "gpus", "options", "expected"),
    [
        (1, 2, {}, "cuda:1"),
        (1, 2, {"device": "cuda"}, "cuda:1"),
        (1, 2, {"device_map": "cuda"}, "cuda:1"),
        (1, 2, {"device": "cuda:1"}, "cuda:1"),
        (1, 1, {}, "cuda:0"),
        (1, 1, {"device": "cuda:0"}, "cuda:0"),
    ],
)
def test_each_process_takes_its_own_gpu_even_if_it_sees_no_other(saved, rank, gpus, options, expected):
    with as_process(rank, 2, gpus) as machine, naming_flags():
        ppl.Scorer(saved / "adapter", distributed=True, **options)
    assert machine.used == {expected} == {f"cuda:{machine.current}"}


@pytest.mark.parametrize("flag", ["device", "device_map"])
def test_a_command_that_puts_all_processes_on_one_gpu_is_refused_before_loading(saved, flag):
    with as_process(1, 2, 2) as machine, naming_flags(), pytest.raises(ppl.PplError, match="all 2 processes"):
        ppl.Scorer(saved / "base", distributed=True, **{flag: "cuda:0"})
    assert not machine.used


@pytest.mark.parametrize(
    ("rank", "gpus", "expected"), [(0, 4, {0, 1}), (1, 4, {2, 3}), (1, 2, {1}), (1, 1, {0})]
)
def test_processes_that_spread_their_models_divide_the_gpus(rank, gpus, expected):
    with as_process(rank, 2, gpus) as machine:
        keywords = loading_keywords(Options(device_map="auto", distributed=True))
    assert machine.used == {f"cuda:{gpu}" for gpu in expected}
    with torch.device("meta"):
        large = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(40)))
    placed = infer_auto_device_map(large, keywords["max_memory"])
    assert set(placed.values()) - {"cpu", "disk"} == expected


def test_a_prefix_is_shared_on_mps():
    texts = reference.branching(header=400, questions=[30] * 30)
    with simulated.running("mps"):
        scorer = ppl.Scorer(tiny.model(context=512).to("mps"), bos="never")
        with reference.body_inputs(scorer.engine.module) as shapes:
            scorer.score(texts)
    assert scorer.engine.prefiller.fault is None
    assert sum(rows * width for rows, width in shapes) < sum(map(len, texts)) / 5
