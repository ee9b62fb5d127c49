"""The host does not wait for a GPU between passes, and gives it passes that are large enough."""

import itertools
import threading
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch

import ppl
from ppl.model import live
from ppl.model.batches import pass_tokens
from ppl.storage import tensor_files
from tests import tiny
from tests.device import simulated
from tests.device.jobs import JOBS, texts
from tests.model import architectures, reference

GPU = torch.device("cuda")


@contextmanager
def clock(seconds):
    with mock.patch("ppl.scoring.loop.time", mock.Mock(monotonic=seconds)):
        yield


def is_a_spot_check(cause):
    return "spot_checks.py" in cause or "chunked" in cause


@pytest.mark.parametrize("job", JOBS)
def test_more_passes_make_no_more_waits(saved, job):
    """The clock stands still, so results come back once. Each size of batch has one spot check besides."""
    runs = []
    # Cheap passes, so that these few short items share their prefixes.
    cheap = mock.patch("ppl.model.resident.pass_tokens", return_value=8)
    for count in (12, 24):
        with simulated.running() as machine, clock(lambda: 0.0), cheap:
            JOBS[job](saved, count, batch_tokens=300 if "choose" in job else 64)
        checks = sum(waits for cause, waits in machine.waits.items() if is_a_spot_check(cause))
        others = Counter(
            {cause: waits for cause, waits in machine.waits.items() if not is_a_spot_check(cause)}
        )
        runs.append((machine.kernel_calls, others, checks))
    (few, waits, checks), (many, later_waits, later_checks) = runs
    assert many >= few + 3
    assert not later_waits - waits
    assert later_checks <= 2 * checks


def test_forks_of_a_sliding_cache_make_no_waits(saved):
    """Here every item has a prefix of its own, and so a new cache."""
    items = [{"prompt": tiny.prose(40, seed), "choices": [" cold a", " warm river"]} for seed in range(8)]
    with simulated.running() as machine, mock.patch("ppl.model.resident.pass_tokens", return_value=8):
        scorer = ppl.Scorer(saved / "sliding", batch_tokens=300)
        scorer.choose(items)
        machine.waits.clear()
        with reference.body_inputs(scorer.engine.module) as shapes, clock(lambda: 0.0):
            scorer.choose(items)
    assert min(width for _, width in shapes) < 10
    assert machine.waits.total() == 1


def test_results_come_back_once_a_second(saved):
    with simulated.running() as machine:
        scorer = ppl.Scorer(saved / "base", batch_tokens=1)
        scorer.score(texts(40))
        machine.waits.clear()
        with reference.body_inputs(scorer.engine.module) as shapes, clock(lambda: len(shapes) / 10):
            scorer.score(texts(40))
    assert (len(shapes), machine.waits.total()) == (40, 4)


def test_a_reference_is_saved_off_the_thread_that_launches_the_passes(saved, tmp_path):
    """No file can be written until every pass has been launched."""
    all_launched, launches, save_file = threading.Event(), itertools.count(1), tensor_files.save_file

    def save_late(*arguments):
        assert all_launched.wait(10)
        save_file(*arguments)

    def count(_, inputs):
        if inputs[0].shape[1] > 10 and next(launches) == 12:
            all_launched.set()

    with simulated.running(), mock.patch.object(tensor_files, "save_file", save_late):
        scorer = ppl.Scorer(saved / "base", batch_tokens=1)
        scorer.engine.module.get_input_embeddings().register_forward_pre_hook(count)
        scorer.score(texts(12), out=tmp_path, save_reference=True)
        assert ppl.compare(tmp_path, saved / "base", texts(12)).kl == pytest.approx(0, abs=1e-6)


def shaped(model_type, **sizes):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes))


def gemma_270m():
    sizes = {"hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 18, "vocab_size": 262144}
    return shaped("gemma3_text", num_attention_heads=4, num_key_value_heads=1, **sizes)


def llama_8b():
    return shaped("llama", intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)


def test_a_pass_is_priced_by_the_models_size():
    small, large = (live.mean_matrix_size(model()) for model in (gemma_270m, llama_8b))
    assert 8000 < pass_tokens(GPU, "bfloat16", small) < 12000
    assert 500 < pass_tokens(GPU, "bfloat16", large) < 1000
    assert pass_tokens(GPU, "float32", small) < pass_tokens(GPU, "bfloat16", small) / 4


def passes(priced_as, score, **options):
    """The shapes that a tiny model gets on a GPU, if its passes are priced as those of a real one."""
    size = live.mean_matrix_size(priced_as())
    with simulated.running():
        model = architectures.build("llama", hidden_size=8, num_hidden_layers=1, max_position_embeddings=512)
        with mock.patch.object(live, "mean_matrix_size", return_value=size):
            scorer = ppl.Scorer(model.to(GPU, torch.bfloat16), tiny.tokenizer(), **options)
        with reference.body_inputs(scorer.engine.module) as shapes:
            score(scorer)
    # The others are checks.
    return [(rows, width) for rows, width in shapes if rows > 4]


def test_short_documents_take_passes_of_8000_tokens_on_a_small_model():
    # Like the rows of WikiText-2: headings, and paragraphs of up to 500 tokens.
    generator = np.random.default_rng(0)
    lengths = np.where(
        generator.random(4000) < 0.3, generator.integers(5, 15, 4000), generator.gamma(2, 60, 4000)
    )
    lengths = lengths.clip(2, 500).astype(int)
    shapes = passes(gemma_270m, lambda scorer: scorer.score(reference.documents(lengths.tolist())))
    assert (lengths - 1).sum() / len(shapes) >= 8000


def like_hellaswag(count):
    words = np.random.default_rng(0).integers((8, 4, 4, 4, 4), (25, 14, 14, 14, 14), (count, 5)).tolist()
    return [
        {
            "prompt": tiny.prose(own[0], 5 * number),
            "choices": [f" {tiny.prose(own[at], 5 * number + at)}" for at in range(1, 5)],
        }
        for number, own in enumerate(words)
    ]


@pytest.mark.parametrize("may_pack", [True, False])
def test_items_like_hellaswags_take_passes_of_8000_tokens_and_share_only_where_it_pays(may_pack):
    items = like_hellaswag(600)
    with mock.patch("ppl.model.prefill.longest_packed", return_value=512 * may_pack):
        shared, whole = (
            passes(gemma_270m, lambda scorer: scorer.choose(items), share_prefixes=shares)
            for shares in (True, False)
        )
    positions, whole_positions = (sum(rows * width for rows, width in it) for it in (shared, whole))
    assert positions / len(shared) >= 8000
    assert len(shared) <= len(whole)
    assert (positions < 0.8 * whole_positions) == may_pack
