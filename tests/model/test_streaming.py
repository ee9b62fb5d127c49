"""A model whose layers are streamed gives the scores of its own logits, and reads each weight once."""

import gc
import json
import re
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
from greenlet import greenlet

import ppl
from ppl.checkpoints.tensors import FileTensor, read_safetensors
from ppl.core.options import parse_size
from ppl.model import memory
from ppl.model.layers import StreamedLayers
from tests import tiny
from tests.device import jobs
from tests.model import architectures, reference
from tests.scoring.test_processes import in_processes

STREAMED = {"stream_layers": True, "device": "cpu"}
TEXTS = jobs.texts(12)
MIB = 1 << 20


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return jobs.save_models(tmp_path_factory.mktemp("streamed"))


@pytest.fixture
def loads(monkeypatch):
    """The number of each layer that is loaded, in order."""
    numbers, load = [], StreamedLayers.load

    def note(self, number):
        if number != self._loaded:
            numbers.append(number)
        load(self, number)

    monkeypatch.setattr(StreamedLayers, "load", note)
    return numbers


def streamed(model, folder, **options):
    model.save_pretrained(folder)
    return ppl.Scorer(folder, bos="never", **STREAMED | {"batch_tokens": 32} | options)


# Fused experts, a shared KV cache with tables for each layer, a block that layers share, and a state-space model.
@pytest.mark.parametrize("model_type", ["gpt2", "qwen3_moe", "gemma3n_text", "zamba2", "mamba"])
def test_it_scores_as_the_models_own_logits(model_type, tmp_path):
    model = architectures.build(model_type)
    assert reference.largest_error(streamed(model, tmp_path), model) < 1e-4


def test_one_windows_dynamic_rope_does_not_reach_the_next(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 1e4}
    model = architectures.build("llama", max_position_embeddings=16, rope_parameters=rope)
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= 10
    texts = reference.documents((20, 40, 60))
    # In this order, the model's own RoPE grows to each length in turn.
    assert reference.largest_error(streamed(model, tmp_path, window=64), model, texts) < 1e-4


@pytest.mark.parametrize("job", jobs.JOBS)
def test_every_job_gives_the_result_of_the_whole_model(saved, job, loads):
    whole = jobs.JOBS[job](saved, 4, device="cpu")
    assert not loads
    assert jobs.JOBS[job](saved, 4, batch_tokens=64, **STREAMED) == pytest.approx(whole, rel=1e-5, abs=2e-4)
    assert loads


@pytest.mark.parametrize(("with_folder", "times"), [(False, 1), (True, 2)])
def test_each_matrix_is_read_once_and_once_more_for_a_folder(
    saved, tmp_path, monkeypatch, with_folder, times
):
    reads, read = Counter(), FileTensor._read
    monkeypatch.setattr(FileTensor, "_read", lambda self, *it: reads.update([self]) or read(self, *it))
    ppl.perplexity(saved / "base", TEXTS, batch_tokens=64, out=tmp_path if with_folder else None, **STREAMED)
    tensors = read_safetensors([saved / "base" / "model.safetensors"])
    assert {reads[it] for name, it in tensors.items() if name.endswith("proj.weight")} == {times}
    assert reads[tensors["lm_head.weight"]] == 1


def test_only_the_running_layer_is_in_memory(saved):
    scorer, held = ppl.Scorer(saved / "base", batch_tokens=64, **STREAMED), set()
    model = scorer.engine.module

    def note(*_):
        dense = (name for name, it in model.named_parameters() if it.ndim == 2 and it.is_contiguous())
        held.add(frozenset(re.sub(r"(\d)\..*", r"\1", name) for name in dense))

    for layer in model.model.layers:
        layer.mlp.register_forward_hook(note)
    scorer.score(TEXTS)
    note()
    layers = [{"model.layers.0"}, {"model.layers.1"}, set()]
    assert held == {frozenset(each | {"lm_head.weight"}) for each in layers}


@pytest.mark.parametrize("name", ["base", "base.gguf", "adapter"])
def test_it_has_the_fingerprint_and_the_signature_of_the_whole_model(saved, name):
    whole, by_layer = (ppl.Scorer(saved / name, device="cpu", stream_layers=it) for it in (False, True))
    assert by_layer.engine.fingerprint() == whole.engine.fingerprint()
    assert by_layer.score(TEXTS).signature == whole.score(TEXTS).signature


def test_another_model_of_the_same_config_does_not_resume_its_folder(saved, tmp_path):
    ppl.perplexity(saved / "base", TEXTS, out=tmp_path, **STREAMED)
    with pytest.raises(ppl.PplError, match="weights"):
        ppl.perplexity(saved / "other", TEXTS, out=tmp_path, **STREAMED)


@pytest.mark.parametrize("goes_on_streamed", [False, True])
def test_an_interrupt_loses_one_sweep_and_leaves_no_pass_waiting(
    saved, tmp_path, monkeypatch, goes_on_streamed
):
    monkeypatch.setattr("ppl.model.streaming._SWEEP_SECONDS", 0)
    monkeypatch.setattr("ppl.model.streaming.LEAST_SWEEP_TOKENS", 128)
    monkeypatch.setattr("ppl.scoring.loop._FETCH_SECONDS", 0)
    scorer, statuses = ppl.Scorer(saved / "base", batch_tokens=64, **STREAMED), []

    def show(_, status):
        statuses.append(status)
        if sum(each.startswith("layer 2 of 2") for each in statuses) == 2:
            raise KeyboardInterrupt

    with mock.patch("ppl.report.text.progress.Progress.show", show), pytest.raises(KeyboardInterrupt):
        scorer.score(TEXTS, out=tmp_path)
    assert re.fullmatch(r"layer 1 of 2, 0:00:\d\d left in this sweep", statuses[0])
    assert not [it for it in gc.get_objects() if type(it) is greenlet and it.parent and it.gr_frame]
    assert torch.is_grad_enabled()
    again = ppl.Scorer(saved / "base", device="cpu", stream_layers=goes_on_streamed, batch_tokens=1)
    with reference.body_inputs(again.engine.module) as shapes:
        result = again.score(TEXTS, out=tmp_path)
    ids = tiny.tokenizer()(TEXTS).input_ids
    assert 0 < sum(width > 10 for _, width in shapes) < len(TEXTS)
    model = architectures.build("llama", **jobs._SHAPE)
    assert result.nll == pytest.approx(reference.own_nll(model, ids).sum(), rel=1e-5)


def in_each_process(rank, out, batches):
    return ppl.perplexity(out.parent / "model", TEXTS, out=out, distributed=True, **STREAMED).to_dict()


def test_two_processes_each_stream_the_layers(saved, tmp_path):
    (tmp_path / "model").symlink_to(saved / "base")
    model, ids = architectures.build("llama", **jobs._SHAPE), tiny.tokenizer()(TEXTS).input_ids
    expected = pytest.approx(reference.own_nll(model, ids).sum(), rel=1e-5)
    assert [each["nll"] for each in in_processes(2, in_each_process, tmp_path)] == [expected, expected]


def test_a_later_layer_that_sees_later_tokens_is_refused(saved):
    scorer = ppl.Scorer(saved / "base", **STREAMED)
    scorer.engine.module.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output.flip(1))
    with pytest.raises(ppl.PplError, match="each token sees later ones"):
        scorer.score(TEXTS)


def test_a_later_layer_that_cannot_be_batched_gets_one_window_at_a_time(tmp_path):
    model = architectures.build("llama")
    scorer = streamed(model, tmp_path, batch_tokens=128)
    for each in (model, scorer.engine.module):
        each.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output * 10 * len(output))
    assert scorer.engine.can_batch
    assert reference.largest_error(scorer, model) < 1e-4
    assert not scorer.engine.can_batch


def test_running_out_of_memory_halves_the_sweep(saved, loads):
    scorer = ppl.Scorer(saved / "base", batch_tokens=1, **STREAMED)
    expected, faults = scorer.score(TEXTS).nll, [torch.OutOfMemoryError("out of memory")]

    def fail_once(*_):
        if faults:
            raise faults.pop()

    scorer.engine.module.model.layers[1].mlp.register_forward_hook(fail_once)
    loads.clear()
    with pytest.warns(ppl.PplWarning, match="going on with sweeps"):
        assert scorer.score(TEXTS).nll == pytest.approx(expected, rel=1e-6)
    assert loads.count(0) >= 3


def test_a_pickled_checkpoint_streams_too(tmp_path):
    model = architectures.build("llama")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert reference.largest_error(ppl.Scorer(tmp_path, bos="never", **STREAMED), model) < 1e-4


@pytest.mark.parametrize("fault", ["cut short", "lacks 1", "shape"])
def test_a_fault_in_the_last_layer_is_found_before_the_first_is_loaded(tmp_path, loads, fault):
    model, name = architectures.build("llama"), "model.layers.1.mlp.up_proj.weight"
    weights = model.state_dict()
    if fault == "lacks 1":
        del weights[name]
    elif fault == "shape":
        weights[name] = weights[name][1:]
    model.save_pretrained(tmp_path, state_dict=weights, max_shard_size=20_000)
    if fault == "cut short":
        shard = tmp_path / json.loads(next(tmp_path.glob("*.index.json")).read_text())["weight_map"][name]
        shard.write_bytes(shard.read_bytes()[:-8])
    with pytest.raises(ppl.PplError, match=fault):
        ppl.Scorer(tmp_path, **STREAMED)
    assert not loads


def test_a_model_that_rescales_its_own_weights_is_not_streamed(tmp_path):
    with pytest.raises(ppl.PplError, match="changes its own weights"):
        streamed(architectures.build("rwkv"), tmp_path)


def test_an_adapter_that_rewrites_its_base_is_not_streamed(saved, tmp_path):
    base = architectures.build("llama", **jobs._SHAPE)
    base.name_or_path = str(saved / "base")
    peft.get_peft_model(base, peft.LoraConfig(init_lora_weights="olora")).save_pretrained(tmp_path)
    with pytest.raises(ppl.PplError, match="its adapter rewrites their weights"):
        ppl.Scorer(tmp_path, **STREAMED)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_memory": "8"}, "a size with a unit"),
        ({"max_memory": "1MiB"}, r"needs .* MiB on cpu to be scored one layer at a time"),
        ({"max_memory": "1MiB", "stream_layers": False}, "whole, since `stream_layers=False` is given"),
        ({"stream_layers": "no"}, "True or False"),
        ({"stream_layers": True, "device": None, "device_map": "auto"}, "both place the model"),
    ],
)
def test_what_cannot_be_done_is_refused_at_once(saved, options, message):
    with pytest.raises(ppl.PplError, match=message):
        ppl.Scorer(saved / "base", **{"device": "cpu"} | options)


def test_a_live_model_is_compared_with_one_that_is_streamed(saved, loads):
    live = architectures.build("llama", **jobs._SHAPE)
    options = {"tokenizer": tiny.tokenizer(), "stream_layers": True, "quantize_activations": False}
    assert ppl.compare(live, saved / "base", TEXTS, device="cpu", **options).kl == pytest.approx(0, abs=1e-6)
    assert loads == [0, 1]


def test_a_live_quantized_model_cannot_be_scored_by_its_weights_alone():
    model = tiny.model()
    model.config.quantization_config = {"quant_method": "fp8"}
    with pytest.raises(ppl.PplError, match="runs through its quantizer's library"):
        ppl.Scorer(model, quantize_activations=False)


@pytest.mark.parametrize(
    ("size", "expected"),
    [("8GiB", 8 << 30), ("1.5 gb", 1.5e9), ("512M", 512 << 20), ("2Gi", 2 << 30), (99, 99)],
)
def test_sizes(size, expected):
    assert parse_size(size) == expected


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Sixteen layers of 0.8 MiB."""
    folder = tmp_path_factory.mktemp("deep")
    architectures.build(
        "llama", num_hidden_layers=16, intermediate_size=1024, hidden_size=64
    ).save_pretrained(folder)
    return folder


def limit_cgroup(folder, monkeypatch, version, room):
    """The limit is on the parent of the process's own group, and most of what is used is page cache."""
    root, limit, usage, line, prefix = {
        1: (
            folder / "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "4:memory:/job/step",
            "total_",
        ),
        2: (folder, "memory.max", "memory.current", "0::/job/step", ""),
    }[version]
    for group, most in (("job", 100 * MIB + room), ("job/step", "max")):
        (root / group).mkdir(parents=True)
        (root / group / limit).write_text(f"{most}\n")
        (root / group / usage).write_text(f"{300 * MIB}\n")
        stat = f"{prefix}active_file {50 * MIB}\n{prefix}inactive_file {150 * MIB}\n"
        (root / group / "memory.stat").write_text(stat)
    (folder / "own").write_text(f"3:cpu,cpuacct:/\n{line}\n")
    monkeypatch.setattr(memory, "_CGROUPS", folder)
    monkeypatch.setattr(memory, "_MEMBERSHIP", folder / "own")


@pytest.mark.parametrize("limit", ["machine", "option", 1, 2])
@pytest.mark.parametrize(("room", "streams"), [(8 * MIB, True), (20 * MIB, False)])
def test_only_a_model_that_does_not_fit_is_streamed(
    deep, tmp_path, monkeypatch, loads, caplog, limit, room, streams
):
    monkeypatch.setattr("ppl.model.loading._WORKING_BYTES", 0)
    monkeypatch.setattr("ppl.model.loading.LEAST_SWEEP_TOKENS", 128)
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=500 * MIB))
    if limit == "machine":
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=room))
    elif limit != "option":
        limit_cgroup(tmp_path, monkeypatch, limit, room)
    most = 500 * MIB + room if limit == "option" else None
    ppl.perplexity(deep, reference.documents(), device="cpu", batch_tokens=64, max_memory=most)
    assert loads == list(range(16 * streams))
    said = [record.getMessage() for record in caplog.records if record.name == "ppl"]
    assert [
        bool(re.match(r"Streaming the 16 layers .* sweeps of up to [\d,]+ tokens", it)) for it in said
    ] == ([True] * streams)


def test_the_first_model_of_a_pair_leaves_room_for_the_second(deep, monkeypatch, loads):
    monkeypatch.setattr("ppl.model.loading._WORKING_BYTES", 0)
    monkeypatch.setattr("ppl.model.loading.LEAST_SWEEP_TOKENS", 128)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=15 * MIB))
    ppl.Scorer(deep, device="cpu", batch_tokens=64)
    assert not loads
    assert ppl.compare(deep, deep, reference.documents(), device="cpu", batch_tokens=64).kl == pytest.approx(
        0, abs=1e-6
    )
    assert loads


def test_bits_per_weight_leave_out_saved_masks(tmp_path):
    model = tiny.model()
    mask = {"transformer.h.0.attn.bias": torch.ones(1, 1, 64, 64)}
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | mask)
    assert ppl.perplexity(tmp_path, reference.documents()).bits_per_weight == 32
