import json
import math
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM, hash_args
from lm_eval.models import huggingface
from lm_eval.models.huggingface import HFLM

from ppl import PplError, PplWarning
from ppl.compat.lm_eval import FusedLM, main
from tests import tiny
from tests.compat import local_tasks


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """lm-eval asks the hub about every model, and datasets reports every load to it."""
    hub = SimpleNamespace(model_info=lambda **_: SimpleNamespace(sha=""))
    monkeypatch.setattr(huggingface, "HfApi", lambda: hub)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return local_tasks.write(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="module")
def both(folder):
    # With its logits cache, hf reads the wrong rows where one input is cut at two different places.
    options = {"device": "cpu", "max_length": 12, "batch_size": 3}
    return FusedLM(folder, **options), HFLM(folder, logits_cache=False, **options)


def pair(pretrained, **options):
    return tuple(kind(pretrained, device="cpu", **options) for kind in (FusedLM, HFLM))


def llama(context):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=320, max_position_embeddings=context, initializer_range=0.4, **sizes
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


def assert_same(ours, theirs, tolerance=1e-4):
    assert [logprob for logprob, _ in ours] == pytest.approx([each for each, _ in theirs], abs=tolerance)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]


def assert_both_kinds_agree(fused, hf):
    pairs = requests(
        ("", "the river"),
        ("", f"{tiny.BOS}the river"),
        (f"{tiny.BOS}a cold", " stone"),
        ("a cold ", "stone"),
        (tiny.prose(80), " in the north"),
    )
    assert_same(fused.loglikelihood(pairs), hf.loglikelihood(pairs))
    texts = requests(("",), ("a",), (f"{tiny.BOS}the river",), (tiny.prose(70),))
    assert fused.loglikelihood_rolling(texts) == pytest.approx(hf.loglikelihood_rolling(texts), rel=1e-6)


def passes(lm, length):
    """For each forward pass on inputs of this length: its rows, and the positions that got logits."""
    seen = []

    def record(_, __, inputs, output):
        if inputs["input_ids"].shape[1] == length:
            seen.append((len(inputs["input_ids"]), output.logits.shape[:2].numel()))

    lm.model.register_forward_hook(record, with_kwargs=True)
    return seen


def test_local_tasks_get_the_answers_of_hf(folder, tasks):
    settings = {"model_args": {"pretrained": folder}, "device": "cpu", "batch_size": 4}
    ours, theirs = (local_tasks.run(model, tasks, **settings) for model in ("fused", "hf"))
    rolling, choice, generation = (
        [local_tasks.responses(results, name) for results in (ours, theirs)] for name in local_tasks.NAMES
    )
    assert (len(rolling[0]), len(choice[0]), len(generation[0])) == (5, 24, 2)
    # hf adds in float32, whose steps are above 1e-4 from 1,024 nats on.
    assert rolling[0] == pytest.approx(rolling[1], abs=1e-4, rel=2e-7)
    assert_same(*choice)
    assert generation[0] == generation[1]
    for name, metric in (("rolling", "bits_per_byte,none"), ("choice", "acc,none")):
        assert ours["results"][name][metric] == pytest.approx(theirs["results"][name][metric], rel=1e-5)
    assert ours["config"]["fused_path"] == "fused"


def test_few_shot_chat_prompts_get_the_answers_of_hf(tasks):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:\n{% endif %}"
    )
    ours, theirs = (
        local_tasks.run(lm, tasks, ["choice"], apply_chat_template=True, num_fewshot=1)
        for lm in pair(tiny.model(), tokenizer=tokenizer)
    )
    assert "assistant:" in ours["samples"]["choice"][0]["arguments"][0][0]
    assert_same(*(local_tasks.responses(results, "choice") for results in (ours, theirs)))


def test_the_command_line_knows_fused(folder, tasks, tmp_path, monkeypatch):
    # Indexing the thousands of tasks that lm-eval ships would take most of this test's time.
    from lm_eval.tasks import TaskManager

    original = TaskManager.__init__
    monkeypatch.setattr(
        TaskManager,
        "__init__",
        lambda self, **options: original(self, **options | {"include_defaults": False}),
    )
    argv = list(sys.argv)
    model = ["--model", "fused", "--model_args", f"pretrained={folder}", "--device", "cpu"]
    main([*model, "--tasks", "rolling", "--include_path", tasks, "--output_path", str(tmp_path)])
    (saved,) = tmp_path.rglob("results*.json")
    expected = local_tasks.run(HFLM(folder, device="cpu"), tasks, ["rolling"])["results"]["rolling"]
    figure = json.loads(saved.read_text())["results"]["rolling"]["bits_per_byte,none"]
    assert figure == pytest.approx(expected["bits_per_byte,none"], rel=1e-5)
    assert sys.argv == argv


@given(st.lists(st.tuples(st.integers(1, 16), st.integers(1, 12), st.integers(0, 2)), min_size=1, max_size=9))
def test_any_token_requests_get_the_answers_of_hf(both, shapes):
    """Many share an input, whole or after truncation, and are cut at different places."""
    stream = list(range(40, 70))
    pairs = [
        (None, stream[:context], [*stream[context : context + length - 1], last])
        for context, length, last in shapes
    ]
    assert_same(*(lm._loglikelihood_tokens(pairs, disable_tqdm=True) for lm in both))


def test_a_continuation_is_greedy_only_if_every_token_is(both):
    ids = [50, 60, 70]
    for _ in range(3):
        ids.append(int(tiny.plain_logprobs(both[0].model, [*ids, 0])[-1].argmax()))
    context, (first, second, third) = ids[:3], ids[3:]
    choices = [[first], [first + 1], [first, second, third], [first, second, third + 1]]
    pairs = [(None, context, choice) for choice in choices] + [(None, ids[:2], ids[2:])]
    ours, theirs = (lm._loglikelihood_tokens(pairs) for lm in both)
    assert [greedy for _, greedy in ours] == [True, False, True, False, False]
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_bos_token": True},
        {"add_bos_token": False},
        {"prefix_token_id": 7},
        {"max_length": 9},
        {"logits_cache": False, "batch_size": 4},
        {"softmax_dtype": "float32"},
        {"dtype": "float64"},
    ],
    ids=str,
)
@pytest.mark.parametrize("adds_bos", [False, True])
def test_the_arguments_of_hf_mean_the_same(folder, tmp_path, options, adds_bos):
    tiny.tokenizer(adds_bos=adds_bos).save_pretrained(tmp_path)
    assert_both_kinds_agree(*pair(folder, tokenizer=str(tmp_path), **options))


@pytest.mark.parametrize("batch_size", ["auto", "auto:2"])
def test_an_automatic_batch_size_changes_no_figure(folder, batch_size):
    assert_both_kinds_agree(FusedLM(folder, device="cpu", batch_size=batch_size), HFLM(folder, device="cpu"))


@pytest.mark.parametrize("kind", ["lora", "lora on the head", "prompt tuning"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters_get_the_answers_of_hf(tmp_path, kind):
    peft = pytest.importorskip("peft")
    if kind == "prompt tuning":
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    else:
        target = "q_proj" if kind == "lora" else "lm_head"
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=[target], init_lora_weights=False)
    base, adapter, model = str(tmp_path / "base"), str(tmp_path / "adapter"), llama(context=64)
    model.save_pretrained(base)
    peft.get_peft_model(model, config).save_pretrained(adapter, save_embedding_layers=False)
    assert_both_kinds_agree(*pair(base, tokenizer=tiny.tokenizer(), peft=adapter, max_length=32))


def test_a_model_that_is_swapped_in_is_the_one_scored(folder):
    fused, hf = pair(folder)
    fused._model = hf._model = tiny.model(seed=1)
    assert_both_kinds_agree(fused, hf)


@pytest.mark.parametrize(("logits_cache", "rows"), [(True, 2), (False, 6)])
def test_one_token_choices_share_a_forward_pass(folder, logits_cache, rows):
    fused = FusedLM(folder, device="cpu", batch_size=8, logits_cache=logits_cache)
    seen = passes(fused, length=3)
    fused._loglikelihood_tokens([(None, [5, 6, last], [choice]) for choice in (1, 2, 3) for last in (8, 9)])
    assert seen == [(rows, 1)]


@pytest.mark.parametrize("options", [{"batch_size": 3}, {"batch_size": "auto", "max_batch_size": 3}])
def test_the_batch_size_counts_full_windows_and_the_head_gets_one_row(folder, options):
    fused = FusedLM(folder, device="cpu", max_length=16, **options)
    text, seen = tiny.prose(90), passes(fused, length=16)
    fused.loglikelihood_rolling(requests((text,)))
    windows = math.ceil(len(fused.tok_encode(text)) / 16)
    assert windows > 6
    assert seen == [(min(3, windows - done), 1) for done in range(0, windows, 3)]


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize(("context", "continuation"), [("a th", "e"), (" th", "e")])
def test_a_token_across_the_join_is_scored_where_hf_fails(context, continuation, adds_bos):
    tokenizer = tiny.tokenizer(adds_bos=adds_bos)
    fused, hf = pair(tiny.model(), tokenizer=tokenizer)
    with pytest.raises(AssertionError):
        hf.loglikelihood(requests((context, continuation)))
    expected = hf.loglikelihood(requests((context.removesuffix(" th"), " the")))
    assert_same(fused.loglikelihood(requests((context, continuation))), expected)


def test_a_context_of_white_space_gets_the_prefix(both):
    fused, hf = both
    assert_same(fused.loglikelihood(requests((" ", "river"))), hf.loglikelihood(requests(("", " river"))))


def test_a_continuation_longer_than_the_window_slides(both):
    fused, _ = both
    ids = list(range(30, 61))
    ((logprob, _),) = fused._loglikelihood_tokens([(None, ids[:1], ids[1:])])
    nll, tokens = tiny.plain_sliding(fused.model, ids, window=13, stride=6)
    assert (tokens, logprob) == (30, pytest.approx(-nll, abs=1e-4))


def test_empty_requests(both):
    fused, _ = both
    assert fused.loglikelihood([]) == fused.loglikelihood_rolling([]) == []
    assert fused.loglikelihood_rolling(requests(("",))) == [0]
    with pytest.warns(PplWarning, match="empty continuation"):
        assert fused.loglikelihood(requests(("the river", ""))) == [(0, True)]
    with pytest.raises(PplError, match="neither context nor continuation"):
        fused.loglikelihood(requests(("", "")))


def test_answers_reach_the_cache_without_its_wrapper(folder, tmp_path):
    """That is what saves the work of an interrupted run."""
    fused, hf = pair(folder)
    cache = CachingLM(fused, str(tmp_path / "cache.db")).dbdict
    for kind, arguments in (("loglikelihood", ("a cold ", "stone")), ("loglikelihood_rolling", ("a river",))):
        getattr(fused, kind)(requests(arguments))
        (expected,) = getattr(hf, kind)(requests(arguments))
        assert cache[hash_args(kind, arguments)] == pytest.approx(expected, abs=1e-4)
    assert len(cache) == 2
    cache.close()


def test_a_length_past_a_table_of_positions_is_refused(folder):
    with pytest.raises(PplError, match="max_length to at most 64"):
        FusedLM(folder, device="cpu", max_length=65).loglikelihood_rolling(requests((tiny.prose(99),)))


def test_rope_runs_past_its_context_as_in_hf():
    models = pair(llama(context=16), tokenizer=tiny.tokenizer(), max_length=40)
    with pytest.warns(PplWarning, match="above the model's context"):
        assert_both_kinds_agree(*models)


@pytest.mark.parametrize(
    ("name", "value"),
    [("mixed_precision_dtype", "bfloat16"), ("softmax_dtype", "float16"), ("tp_plan", "auto")],
)
def test_an_argument_that_cannot_be_honoured_is_refused(folder, name, value):
    with pytest.raises(PplError, match=f"{name}={value} cannot apply.*--model hf"):
        FusedLM(folder, device="cpu", **{name: value})


def test_a_seq2seq_model_is_refused_before_its_weights_load(tmp_path):
    transformers.T5Config().save_pretrained(tmp_path)
    with pytest.raises(PplError, match=r"seq2seq.*--model hf"):
        FusedLM(str(tmp_path), device="cpu")


@pytest.mark.hub
def test_distilgpt2_gets_the_figures_of_lm_eval():
    fused = FusedLM("distilgpt2", device="cpu", dtype="float32")
    pairs = requests(
        ("The capital of France is", " Paris"),
        ("The capital of France is ", "Paris"),
        ("", "Hello world."),
        ("He was unbeliev", "able"),
    )
    straddling = -tiny.plain_nll(fused.model, fused.tok_encode("He was unbelievable"))[-1].item()
    expected = [(logprob, False) for logprob in (-5.89129, -5.89129, -15.85734, straddling)]
    assert_same(fused.loglikelihood(pairs), expected)


def test_a_subclass_that_makes_its_own_logits_is_scored_on_them():
    class Tempered:
        def _model_call(self, *arguments, **keywords):
            return super()._model_call(*arguments, **keywords) / 2

    model, text = tiny.model(), tiny.prose(10)
    ours, theirs, plain = (
        type("Sub", bases, {})(model, tokenizer=tiny.tokenizer(), device="cpu")
        for bases in ((Tempered, FusedLM), (Tempered, HFLM), (FusedLM,))
    )
    rolling, pair = [Instance("loglikelihood_rolling", {}, (text,), 0)], [(None, [5, 6], [7])]
    assert ours.loglikelihood_rolling(rolling) == theirs.loglikelihood_rolling(rolling)
    assert ours._loglikelihood_tokens(pair) == theirs._loglikelihood_tokens(pair)
    assert ours._loglikelihood_tokens(pair)[0][0] != pytest.approx(
        plain._loglikelihood_tokens(pair)[0][0], rel=0.01
    )


def test_a_context_that_is_cut_gets_a_warning_where_hf_gives_one(monkeypatch):
    logged = []
    monkeypatch.setattr(huggingface.eval_logger, "warning", logged.append)
    for kind in (HFLM, FusedLM):
        lm = kind(tiny.model(), tokenizer=tiny.tokenizer(), device="cpu", max_length=8)
        for context, warnings in ((8, 0), (9, 1)):
            logged.clear()
            lm._loglikelihood_tokens([(None, [5] * context, [7])])
            assert sum("Truncating" in message for message in logged) == warnings
