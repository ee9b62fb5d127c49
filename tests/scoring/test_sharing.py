"""Shared prefixes and pieces change no figure, save work where they can, and give way where they cannot."""

import copy
import warnings

import numpy as np
import pytest
import torch

import ppl
from ppl.scoring import loop
from tests import tiny
from tests.model import architectures, reference
from tests.storage.corpus import interrupted, watched

pytestmark = [
    pytest.mark.filterwarnings("error"),
    pytest.mark.filterwarnings("ignore:.*uniform guess"),
]
TASK = reference.branching()


def scored(model, texts, **options):
    """The largest error against the model's own logits, and the shapes that its body read on a second run."""
    scorer = ppl.Scorer(model, bos="never", **options)
    error = reference.largest_error(scorer, model, texts)
    with reference.body_inputs(model) as shapes:
        reference.our_nll(scorer, texts)
    # The first is the probe that a live model gets before each run.
    return error, shapes[1:]


def positions(shapes):
    return sum(rows * width for rows, width in shapes)


def random_tree(generator, start=(), depth=4):
    """Documents that branch at random places. Some end at a fork, and some come twice."""
    start = [*start, *generator.integers(16, 20, generator.choice([1, 2, 5, 25])).tolist()]
    if not depth or generator.random() < 0.1:
        return [[*start, 17]] * generator.integers(1, 3)
    below = [ids for _ in range(generator.integers(1, 5)) for ids in random_tree(generator, start, depth - 1)]
    return below + [[*start, 18]] * generator.integers(2)


@pytest.fixture
def forks_only(monkeypatch):
    """As for a model that cannot read packed rows."""
    monkeypatch.setattr("ppl.model.prefill.longest_packed", lambda model: 0)


@pytest.fixture(scope="module")
def sliding():
    return architectures.build("gemma3_text", layer_types=["sliding_attention", "full_attention"])


@pytest.mark.parametrize(("seed", "batch_tokens"), list(enumerate([60, 200, 2048, 2048, 500, 1])))
@pytest.mark.parametrize("window", [8, 40, 128])
def test_any_tree_of_documents_gets_the_figures_of_each_alone(seed, batch_tokens, window, monkeypatch):
    """Documents within the sliding window are packed, and longer ones go on from forks of the cache."""
    kinds = ["sliding_attention", "full_attention"]
    sliding = architectures.build("gemma3_text", layer_types=kinds, sliding_window=window)
    # With cheap passes, even these short stretches are worth sharing, at every level.
    monkeypatch.setattr("ppl.model.batches.CPU_PASS_TOKENS", 1 + seed * seed)
    generator = np.random.default_rng(seed)
    texts = [ids for _ in range(3) for ids in random_tree(generator, [16] * 20 * (seed % 2))][:64]
    texts = [texts[at] for at in generator.permutation(len(texts))]
    error, shapes = scored(sliding, texts, batch_tokens=batch_tokens, window=128)
    assert error < 1e-4
    assert positions(shapes) < 0.8 * sum(map(len, texts))


@pytest.mark.parametrize("is_packed", [True, False])
def test_a_header_and_its_questions_are_each_read_about_once_across_batches(is_packed, request):
    if not is_packed:
        request.getfixturevalue("forks_only")
    texts = reference.branching(header=150, questions=range(25, 40), choices=(4, 5, 5, 7))
    error, shapes = scored(tiny.model(context=256), texts, batch_tokens=600)
    assert error < 1e-4
    assert len(shapes) > (2 if is_packed else 5)
    assert positions(shapes) <= 1.3 * reference.distinct_positions(texts)
    assert max(rows * width for rows, width in shapes) <= 600


@pytest.mark.parametrize(("header", "questions"), [(380, 6), (380, 20), (3000, 20), (3000, 22)])
def test_a_new_scorer_reads_few_shot_items_about_once_and_one_branch_again(header, questions, monkeypatch):
    """In chunks of the size that `choose` takes. With 22 questions, the second chunk is a part of the last."""
    monkeypatch.setattr("ppl.inputs.corpus._FIRST_CHUNK_BYTES", 1 << 20)
    monkeypatch.setattr("ppl.inputs.corpus._FIRST_CHUNK_DOCUMENTS", 4096)
    lengths = np.random.default_rng(0).integers(30, 70, questions).tolist()
    texts = reference.branching(header, lengths, choices=(3, 5, 6, 8))
    model = architectures.build("llama", max_position_embeddings=4096)
    scorer = ppl.Scorer(model, bos="never", window=4096)
    with reference.body_inputs(model) as shapes:
        scorer.score(texts)
    branches = [width for rows, width in shapes if rows == 1 and width + 1 in map(len, texts)]
    assert len(branches) == 1
    assert positions(shapes) - branches[0] <= 1.3 * reference.distinct_positions(texts)


def test_a_header_serves_later_units_only_if_they_all_begin_with_it():
    texts = [
        *reference.branching(400, [30] * 6),
        *reference.branching(400, [30] * 6, seed=5),
        *reference.branching(400, [1], [2]),
    ]
    assert scored(tiny.model(context=512), texts, batch_tokens=450)[0] < 1e-4


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_few_questions_and_their_header_take_one_pass(attention):
    model = architectures.build("llama")
    model.set_attn_implementation(attention)
    error, shapes = scored(model, TASK)
    assert error < 1e-4
    assert shapes == [(1, reference.distinct_positions(TASK))]


@pytest.mark.parametrize("ignored", ["position_ids", "attention_mask"])
@pytest.mark.parametrize("least_width", [0, 100])
def test_a_model_that_misreads_packed_rows_shares_by_its_cache_and_says_nothing(ignored, least_width):
    def ignore(_, arguments, keywords):
        return arguments, keywords | {ignored: None} if keywords["input_ids"].shape[
            1
        ] > least_width else keywords

    model = architectures.build("llama")
    model.register_forward_pre_hook(ignore, with_kwargs=True)
    error, shapes = scored(model, TASK)
    assert error < 1e-4
    assert positions(shapes) < sum(map(len, TASK)) / 4


def test_the_option_switches_it_off_and_leaves_the_signature():
    model = tiny.model(context=128)
    assert positions(scored(model, TASK, share_prefixes=False)[1]) >= sum(len(ids) - 1 for ids in TASK)
    on, off = (ppl.perplexity(model, TASK, share_prefixes=shares) for shares in (True, False))
    assert (on.signature, on.tokens, on.nll) == (off.signature, off.tokens, pytest.approx(off.nll, rel=1e-6))


def test_documents_that_share_only_a_few_tokens_take_the_same_passes_as_without_sharing():
    texts = [[20, 21, 22, *ids] for ids in reference.documents(range(20, 60))]
    model = tiny.model()
    assert scored(model, texts)[1] == scored(model, texts, share_prefixes=False)[1]


def test_a_comparison_shares_in_both_models():
    base, other = tiny.model(0, context=128), tiny.model(1, context=128, width=24)
    with reference.body_inputs(other) as shapes:
        found = ppl.compare(base, other, TASK, bos="never")
    p, q = (torch.cat([tiny.plain_logprobs(model, ids) for ids in TASK]) for model in (base, other))
    assert found.kl == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=1e-5)
    assert positions(shapes) < sum(map(len, TASK)) * 0.6


def test_a_recurrent_state_is_forked_too():
    model = architectures.build("lfm2")
    error, shapes = scored(model, TASK)
    assert error < 1e-4
    assert positions(shapes) < sum(map(len, TASK)) / 4


@pytest.mark.usefixtures("forks_only")
@pytest.mark.parametrize("fault", ["raises", "is wrong", "is wrong on long inputs"])
def test_a_model_that_fails_with_a_cache_is_scored_without_one(fault):
    model = tiny.model(context=128)

    def spoil(_, arguments, positions):
        first = int(arguments[0].min())
        if first and fault == "raises":
            raise IndexError("no such position")
        return positions * 1.02 if first > (100 if "long" in fault else 0) else positions

    model.transformer.wpe.register_forward_hook(spoil)
    with pytest.warns(
        ppl.PplWarning, match="cannot prefill from its KV cache.*`share_prefixes=False`"
    ) as said:
        assert scored(model, TASK)[0] < 1e-4
    assert sum("cache" in str(warning.message) for warning in said) == 1


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_nothing_is_shared_across_a_change_of_rope(kind):
    rope = {"rope_type": kind, "rope_theta": 1e2, "factor": 2.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "original_max_position_embeddings": 112}
    context = 112 if kind == "dynamic" else 128
    model = architectures.build("llama", rope_parameters=rope, max_position_embeddings=context)
    scorer = ppl.Scorer(model, bos="never", window=128)
    ours = reference.our_nll(scorer, TASK)
    # A fresh copy for each document, since dynamic RoPE remembers its longest input.
    own = np.concatenate([reference.own_nll(copy.deepcopy(model), [ids]) for ids in TASK])
    assert np.abs(ours - own).max() < 1e-4


@pytest.mark.parametrize("method", ["LoraConfig", "PromptTuningConfig", "PrefixTuningConfig"])
def test_adapters_give_their_own_figures_and_lora_shares(method):
    peft = pytest.importorskip("peft")
    is_lora = method == "LoraConfig"
    settings = {"init_lora_weights": False} if is_lora else {"num_virtual_tokens": 4}
    model = peft.get_peft_model(
        architectures.build("llama"), getattr(peft, method)(task_type="CAUSAL_LM", **settings)
    ).eval()
    error, shapes = scored(model, TASK)
    assert error < 1e-4
    assert (positions(shapes) < sum(map(len, TASK)) / 2) == is_lora


def with_room_for(model, tokens):
    def allocate(_, inputs):
        if inputs[0].numel() > tokens:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    scorer = ppl.Scorer(model, bos="never", window=128)
    return scorer, model.get_input_embeddings().register_forward_pre_hook(allocate)


@pytest.mark.parametrize(("room", "last_resort"), [(95, "batches of"), (40, "in pieces of")])
def test_lack_of_memory_halves_batches_and_at_last_reads_a_window_in_pieces(sliding, room, last_resort):
    texts = reference.branching(header=60, questions=(20,) * 8, choices=(8, 9, 9, 9))
    scorer, limit = with_room_for(sliding, room)
    with limit, pytest.warns(ppl.PplWarning, match="Out of memory") as said:
        ours = reference.our_nll(scorer, texts)
    assert last_resort in [str(it.message) for it in said if "memory" in str(it.message)][-1]
    assert np.abs(ours - reference.own_nll(sliding, texts)).max() < 1e-4


def test_a_cache_that_goes_wrong_only_past_the_first_piece_gives_no_figure():
    model = tiny.model(context=128)
    model.transformer.wpe.register_forward_hook(lambda _, at, out: out * 1.02 if at[0].min() > 50 else out)
    scorer, limit = with_room_for(model, 40)
    with (
        limit,
        warnings.catch_warnings(action="ignore"),
        pytest.raises(ppl.PplError, match=r"single window.*its KV cache"),
    ):
        scorer.score(reference.documents([120]))


def test_a_cache_that_goes_wrong_past_a_sliding_window_is_not_trusted_just_below_it():
    model = architectures.build("moshi", sliding_window=88)
    scorer = ppl.Scorer(model, bos="never", window=128)
    with pytest.warns(ppl.PplWarning, match="cannot prefill from its KV cache"):
        errors = [
            reference.largest_error(scorer, model, reference.branching(header, [1], [6] * 5))
            for header in (80, 94)
        ]
    assert max(errors) < 1e-4


@pytest.mark.usefixtures("forks_only")
def test_caches_count_against_the_budget():
    """The same branches go fewer to a batch after a longer header."""
    model = tiny.model(context=512)
    short, long = (
        max(rows for rows, _ in scored(model, reference.branching(header, [1], [5] * 9), batch_tokens=200)[1])
        for header in (60, 400)
    )
    assert long < short


@pytest.mark.parametrize(("model_type", "shares"), [("llama", True), ("mamba", False)])
def test_16_bits_neither_stop_sharing_nor_hide_a_small_fault_of_the_cache(model_type, shares):
    model = architectures.build(model_type).bfloat16()
    with warnings.catch_warnings(action="ignore"):
        assert (positions(scored(model, TASK)[1]) < sum(map(len, TASK)) / 2) == shares


def test_a_run_that_is_broken_off_between_branches_resumes(tmp_path):
    model = tiny.model(context=128)
    texts = reference.branching(questions=range(20, 32))
    scorer = ppl.Scorer(model, bos="never", batch_tokens=300)
    before = interrupted(lambda: scorer.score(texts, out=tmp_path), 2)
    with reference.body_inputs(model) as shapes:
        result, after = watched(scorer.score, texts, out=tmp_path)
    assert 0 < before == result.tokens - after
    assert positions(shapes) < after / 2
    assert result.nll == pytest.approx(reference.own_nll(model, texts).sum(), rel=1e-6)


def test_lm_evals_model_shares_too():
    pytest.importorskip("lm_eval")
    from ppl.compat.lm_eval import FusedLM

    model, requests = tiny.model(context=128), [(None, ids[:100], ids[100:]) for ids in TASK]
    expected = [-float(tiny.plain_nll(model, ids)[99:].sum()) for ids in TASK]
    for shares in (True, False):
        fused = FusedLM(model, tokenizer=tiny.tokenizer(), batch_size=8, share_prefixes=shares)
        with reference.body_inputs(model) as shapes:
            answers = fused._loglikelihood_tokens(requests, disable_tqdm=True)
        assert [logprob for logprob, _ in answers] == pytest.approx(expected, abs=1e-4)
        assert (positions(shapes) < sum(map(len, TASK)) / 2) == shares


@pytest.mark.parametrize("endings", [1, 200])
def test_many_copies_of_a_document_do_not_reach_the_head_at_once(endings, monkeypatch):
    """They may differ in their last tokens, which one packed row can hold."""
    texts = [[*TASK[0][:100], 20 + number % endings, 17] for number in range(200)]
    model, scores_by_model = tiny.model(context=128), loop.scores_by_model

    def with_little_room(paths, rows, *others, **options):
        if len(rows[0]) > 16 * 128:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return scores_by_model(paths, rows, *others, **options)

    monkeypatch.setattr(loop, "scores_by_model", with_little_room)
    with reference.body_inputs(model) as shapes:
        result = ppl.perplexity(model, texts, bos="never", batch_tokens=128)
    assert result.nll == pytest.approx(reference.own_nll(model, texts).sum(), rel=1e-6)
    assert positions(shapes) < 20 * len(TASK[0])
