"""A saved reference stands for its model, and gives what plain logits give."""

import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors import SafetensorError
from safetensors.torch import load_file
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import ByT5Tokenizer, Gemma2Config, Gemma2ForCausalLM

import ppl
from tests import chats, tiny
from tests.analysis.reference import TEXTS, blunt, plain
from tests.storage.corpus import interrupted, watched

TOKENIZER = tiny.tokenizer()
FEW = TEXTS[:12]


def save(model, texts, out, tokenizer=TOKENIZER, **options):
    return ppl.perplexity(model, texts, tokenizer=tokenizer, out=out, save_reference=True, **options)


def assert_plain(found, base, other, texts=TEXTS):
    expected = plain(base, other, TOKENIZER(texts).input_ids)
    figures = expected.base_nll.sum(), expected.nll.sum(), expected.kl.mean(), expected.agrees.double().mean()
    assert (found.base.nll, found.other.nll, found.kl, found.top1_agreement) == pytest.approx(
        list(map(float, figures)), rel=2e-5
    )


def states(folder):
    return sorted(folder.glob("reference/*/*.safetensors"))


def stored_rows(folder):
    return sum(len(load_file(file)["hidden"]) for file in states(folder))


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Its model has been deleted."""
    folder = tmp_path_factory.mktemp("reference")
    ppl.perplexity(
        tiny.save(folder / "model"), TEXTS, out=folder / "run", save_reference=True, batch_tokens=500
    )
    shutil.rmtree(folder / "model")
    return folder / "run"


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    blunt(1, width=24).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return folder


def test_it_gives_the_figures_of_plain_logits_in_other_batches(reference, other, tmp_path):
    found = ppl.compare(reference, other, iter(TEXTS), batch_tokens=900, html=tmp_path / "page.html")
    assert_plain(found, tiny.model(), blunt(1, width=24))
    live = ppl.compare(tiny.model(), other, TEXTS, tokenizer=TOKENIZER)
    assert (found.base.signature, found.other.signature) == (live.base.signature, live.other.signature)
    assert found.ratio_interval + found.kl_interval == pytest.approx(
        live.ratio_interval + live.kl_interval, rel=1e-5
    )
    assert stored_rows(reference) == found.base.tokens


def test_whoever_may_read_the_result_may_read_the_reference(reference):
    modes = {file.stat().st_mode for file in reference.glob("reference/**/*.*")}
    assert modes == {(reference / "result.json").stat().st_mode}


def test_a_model_against_its_own_reference_has_no_kl(reference):
    assert ppl.compare(reference, tiny.model(), TEXTS, other_tokenizer=TOKENIZER).kl < 1e-6


def test_two_references_need_no_model(reference, other, tmp_path):
    save(other, TEXTS, tmp_path)
    assert_plain(ppl.compare(reference, tmp_path, TEXTS), tiny.model(), blunt(1, width=24))


@pytest.mark.parametrize(
    "rules",
    [
        {"window": 20, "stride": 7, "bos": "window"},
        {"protocol": "llama.cpp", "window": 16},
        {"protocol": "gptq"},
    ],
)
def test_the_protocol_comes_from_the_reference(other, tmp_path, rules):
    text = tiny.prose(150)
    save(tiny.model(), text, tmp_path, **rules)
    found, live = (
        ppl.compare(tmp_path, other, text),
        ppl.compare(tiny.model(), other, text, tokenizer=TOKENIZER, **rules),
    )
    assert found.other.signature == live.other.signature
    assert (found.kl, found.ratio) == pytest.approx((live.kl, live.ratio), rel=1e-5)


def test_chats_that_share_a_prefix_are_read_with_the_references_template(tmp_path):
    system = {"role": "system", "content": tiny.prose(40)}
    rows = [
        {"messages": [system, chats.user(f"{n % 20}?"), chats.assistant(tiny.prose(3, n % 20))]}
        for n in range(24)
    ]
    base, other, tokenizer = chats.MODEL, tiny.model(1, context=1024, width=8), chats.tokenizer_with(None)
    save(base, rows, tmp_path, tokenizer, chat_template=chats.TEMPLATE)
    live = ppl.compare(
        base, other, rows, tokenizer=tokenizer, chat_template=chats.TEMPLATE, share_prefixes=False
    )
    found = ppl.compare(tmp_path, other, rows, other_tokenizer=tokenizer)
    assert (found.kl, found.ratio) == pytest.approx((live.kl, live.ratio), rel=1e-4)


@pytest.mark.filterwarnings("ignore:.*tokenizer")
@pytest.mark.parametrize(
    "tokenizer", [None, ByT5Tokenizer(), tiny.tokenizer(adds_bos=True), tiny.tokenizer_with_space_first()]
)
def test_each_kind_of_tokenizer_comes_back_as_it_was(tmp_path, tokenizer):
    texts = FEW if tokenizer else TOKENIZER(FEW).input_ids
    model = tiny.model(vocab_size=384)
    saved = save(model, texts, tmp_path, tokenizer)
    found = ppl.compare(tmp_path, model, texts)
    assert (found.other.signature, found.other.nll) == (saved.signature, pytest.approx(saved.nll))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"texts": [*TEXTS[:100], "Another.", *TEXTS[101:]]},
            "another text.* differs in documents 64 to 179",
        ),
        ({"texts": TEXTS[:64]}, "another text, of 180 documents. This one ends after 64"),
        ({"texts": TEXTS * 2}, "another text"),
        ({"window": 32}, "another protocol: `window=64`, not `window=32`"),
        ({"bos": "window"}, '`bos="never"`, not `bos="window"`'),
        ({"protocol": "lm-eval"}, '`protocol="sliding"`, not `protocol="lm-eval"`'),
        ({"special_tokens": "parse"}, "another protocol"),
        ({"tokenizer": tiny.tokenizer(300)}, "another tokenizer: the vocabulary"),
        ({"other_tokenizer": tiny.tokenizer(adds_bos=True)}, "another tokenizer: the tokens added"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_difference(reference, other, change, words):
    with pytest.raises(ppl.PplError, match=words):
        ppl.compare(reference, other, **{"texts": TEXTS} | change)


def test_a_flag_that_means_what_the_reference_has_is_taken(reference, other):
    assert ppl.compare(reference, other, TEXTS, bos="never", special_tokens="text", window=64, stride=32).kl


@pytest.mark.parametrize(
    "pattern", ["00000001/*", "head.safetensors", "reference.json", "tokenizer/tokenizer.json"]
)
@pytest.mark.parametrize("is_lost", [False, True])
def test_a_changed_or_lost_file_is_found_and_the_remedy_works(reference, other, tmp_path, pattern, is_lost):
    copy = shutil.copytree(reference, tmp_path / "copy")
    file = next((copy / "reference").glob(pattern))
    file.write_bytes(file.read_bytes()[:-2] + b"\x01\x02")
    if is_lost:
        file.unlink()
    with pytest.raises(ppl.PplError, match="is damaged"):
        ppl.compare(copy, other, TEXTS)
    if pattern.startswith("0") and not is_lost:
        (copy / "result.json").unlink()
        assert save(tiny.model(), TEXTS, copy).tokens == stored_rows(copy)
        assert_plain(ppl.compare(copy, other, TEXTS), tiny.model(), blunt(1, width=24))


def test_states_left_by_another_models_reference_are_never_read(other, tmp_path):
    """Their names differ, so copying a new reference over an old one replaces none of them."""
    for seed in (2, 0):
        save(tiny.model(seed), FEW, tmp_path / str(seed), batch_tokens=64)
        shutil.copytree(tmp_path / str(seed), tmp_path / "copy", dirs_exist_ok=True)
    assert_plain(ppl.compare(tmp_path / "copy", other, FEW), tiny.model(), blunt(1, width=24), FEW)
    (tmp_path / "copy" / states(tmp_path / "0")[0].relative_to(tmp_path / "0")).unlink()
    with pytest.raises(ppl.PplError, match="is damaged"):
        ppl.compare(tmp_path / "copy", other, FEW)


def test_a_reference_is_found_under_a_name_with_a_tilde(reference, other, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(reference.parent))
    assert_plain(ppl.compare(f"~/{reference.name}", other, TEXTS), tiny.model(), blunt(1, width=24))
    (found,) = ppl.leaderboard([tiny.model(), other], FEW, tokenizer=TOKENIZER, out="~/board").comparisons
    assert_plain(found, tiny.model(), blunt(1, width=24), FEW)


def test_saving_resumes_and_keeps_each_state_once_and_so_does_comparing(other, tmp_path):
    out = tmp_path / "reference"
    before = interrupted(partial(save, tiny.model(), TEXTS, out, batch_tokens=300), 8, loads=1)
    with pytest.raises(ppl.PplError, match="not complete"):
        ppl.compare(out, other, TEXTS)
    with pytest.raises(ppl.PplError, match="holds a run with `save_reference=True`"):
        ppl.perplexity(tiny.model(), TEXTS, tokenizer=TOKENIZER, out=out)
    lost = len(load_file(states(out)[0])["hidden"])
    states(out)[0].write_bytes(b"")
    result, scored = watched(save, tiny.model(), TEXTS, out, batch_tokens=700, loads=1)
    assert (scored, stored_rows(out)) == (result.tokens - before + lost, result.tokens)

    compare = partial(ppl.compare, out, other, TEXTS, out=tmp_path / "pair", batch_tokens=300)
    assert interrupted(compare, 5, loads=1) > 0
    assert_plain(compare(), tiny.model(), blunt(1, width=24))


def test_a_run_without_a_reference_is_not_taken_for_one(other, tmp_path):
    ppl.perplexity(other, FEW, out=tmp_path)
    with pytest.raises(ppl.PplError, match="score its model again with `save_reference=True`"):
        ppl.compare(tmp_path, other, FEW)
    with pytest.raises(ppl.PplError, match="holds a run with no reference"):
        save(other, FEW, tmp_path)


def test_the_size_is_said_first_and_too_little_disk_is_an_error_then(tmp_path, monkeypatch, capsys):
    save(tiny.model(width=48), TEXTS, tmp_path / "fits", progress=True)
    size = sum(file.stat().st_size for file in (tmp_path / "fits" / "reference").rglob("*.*"))
    assert float(capsys.readouterr().err.split()[3]) * 1024 == pytest.approx(size, rel=0.01)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size // 2))
    with pytest.raises(ppl.PplError, match=r"needs at least .* and .* has room for"):
        save(tiny.model(width=48), TEXTS, tmp_path / "full")
    assert not (tmp_path / "full").exists()


def adapted_head():
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["lm_head"], init_lora_weights=False)
    torch.manual_seed(0)
    return get_peft_model(tiny.model(), config).eval()


def quantized_head():
    model = tiny.model()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.lm_head.bias = torch.nn.Parameter(torch.linspace(-2, 2, 320))
    quantize_(model, Int8WeightOnlyConfig())
    return model


def capped_head():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    config = Gemma2Config(vocab_size=320, initializer_range=0.5, final_logit_softcapping=3.0, **sizes)
    return Gemma2ForCausalLM(config).eval()


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    ("build", "path"), [(adapted_head, "replay"), (quantized_head, "replay"), (capped_head, "fused")]
)
def test_any_head_that_is_a_matrix_can_be_saved(other, tmp_path, build, path):
    assert save(build(), FEW, tmp_path, window=64).path == path
    assert_plain(ppl.compare(tmp_path, other, FEW), build(), blunt(1, width=24), FEW)
    assert ppl.compare(tmp_path, build(), FEW, other_tokenizer=TOKENIZER).kl < 1e-6


@pytest.mark.parametrize(
    "bend", [lambda logits: logits + 0.01 * logits.sin(), lambda logits: logits.clamp(max=30)]
)
def test_a_head_that_is_no_matrix_is_refused_before_any_scoring(tmp_path, bend):
    model = tiny.model()
    model.lm_head.register_forward_hook(lambda _, __, logits: bend(logits))
    with pytest.raises(ppl.PplError, match="cannot be saved as a reference"):
        save(model, FEW, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_model_in_16_bits_is_stored_in_16_bits(tmp_path):
    model = tiny.model().bfloat16()
    save(model, FEW, tmp_path)
    assert {load_file(file)["hidden"].dtype for file in states(tmp_path)} == {torch.bfloat16}
    assert ppl.compare(tmp_path, model, FEW, other_tokenizer=TOKENIZER).kl < 1e-6


def test_a_full_disk_on_the_saving_thread_stops_the_run_and_it_resumes(tmp_path, monkeypatch):
    def full(*_):
        raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")

    scorer, text = ppl.Scorer(tiny.model(), tiny.tokenizer()), tiny.prose(50)
    with monkeypatch.context() as patch:
        patch.setattr("ppl.storage.tensor_files.save_file", full)
        with pytest.raises(ppl.PplError, match="The disk is full"):
            scorer.score(text, out=tmp_path, save_reference=True)
    assert not (tmp_path / "result.json").exists()
    scorer.score(text, out=tmp_path, save_reference=True)
    assert ppl.compare(tmp_path, tiny.model(), text, tokenizer=tiny.tokenizer()).kl == pytest.approx(
        0, abs=1e-6
    )
