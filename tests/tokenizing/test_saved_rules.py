"""A model that is loaded by name reads with the rules in its tokenizer.json."""

import json
import random

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

import ppl
from ppl.checkpoints.locating import Checkpoint
from ppl.compat.evaluate import compute
from ppl.core.signature import signature_fields
from ppl.tokenizing.loading import load_tokenizer
from tests import tiny
from tests.storage.corpus import watched
from tests.storage.test_released_formats import as_format_2

MODEL = tiny.model()
LIST = "To make tea:\n\n1. Boil water.\n\n2. Pour."
LLAMA_3 = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PIECES = [
    "def f(x):",
    "\n",
    "\n\n",
    "    ",
    " ",
    "2024",
    "7",
    "iPad",
    " pH",
    "naïve",
    "e\u0301",
    "Привет",
    "世界",
    "🐧",
    "'S",
]


def texts(count=40):
    draw = random.Random(0)
    return [LIST, *("".join(draw.choices(PIECES, k=12)) for _ in range(count))]


def byte_level(*steps, merges=(("Ċ", "Ċ"), ("2", "0"), ("Ġ", "p"), ("Ġp", "H")), size=0, use_regex=True):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokens += [f"<SPARE_{number}>" for number in range(size - len(tokens))]
    backend = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, list(merges)))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*steps, to_bytes]), decoders.ByteLevel()
    backend.add_special_tokens([tiny.BOS])
    return backend


def digits_apart():
    return byte_level(pre_tokenizers.Digits(individual_digits=True))


def lower_case_with_bos():
    backend = byte_level()
    backend.normalizer = normalizers.Lowercase()
    bos = (tiny.BOS, backend.token_to_id(tiny.BOS))
    backend.post_processor = processors.TemplateProcessing(f"{tiny.BOS} $A", special_tokens=[bos])
    return backend


def save(folder, backend, tokenizer_class="GPT2Tokenizer", **settings):
    MODEL.save_pretrained(folder)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class} | settings))
    return str(folder)


def read(name, text):
    tokenizer = load_tokenizer(Checkpoint(name)) if isinstance(name, str) else name
    return tokenizer.added[0] + tokenizer.encode([text.encode()])[0].ids.tolist()


@pytest.mark.parametrize(
    "label", ["GPT2Tokenizer", "LlamaTokenizerFast", "GPTNeoXTokenizer", "Qwen2Tokenizer"]
)
@pytest.mark.parametrize("build", [byte_level, digits_apart, lower_case_with_bos])
def test_the_ids_are_the_files_whatever_class_it_is_labelled_with(build, label, tmp_path):
    saved = build()
    tokenizer = load_tokenizer(Checkpoint(save(tmp_path, saved, label)))
    assert [read(tokenizer, text) for text in texts()] == [saved.encode(text).ids for text in texts()]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_a_real_tokenizer_gives_the_ids_of_the_tokenizers_library(name):
    saved, tokenizer = Tokenizer.from_pretrained(name), load_tokenizer(Checkpoint(name))
    assert [read(tokenizer, text) for text in texts()] == [saved.encode(text).ids for text in texts()]


@pytest.mark.parametrize("protocol", ["sliding", "lm-eval"])
def test_a_score_uses_them_and_a_live_tokenizer_is_left_alone(protocol, tmp_path):
    saved = digits_apart()
    name, live = save(tmp_path, saved), AutoTokenizer.from_pretrained(tmp_path)
    prefix = [saved.token_to_id(tiny.BOS)] * (protocol == "lm-eval")
    named, passed = (ppl.perplexity(name, LIST, tokenizer=it, protocol=protocol) for it in (None, live))
    for result, ids in ((named, saved.encode(LIST).ids), (passed, live.encode(LIST))):
        assert result.nll == pytest.approx(float(tiny.plain_nll(MODEL, prefix + ids).sum()), rel=1e-5)
    assert (named.signature == passed.signature) == (saved.encode(LIST).ids == live.encode(LIST))


def test_a_tokenizer_that_transformers_rebuilds_rightly_keeps_its_digest(tmp_path):
    name = save(tmp_path, byte_level())
    live = ppl.perplexity(name, LIST, tokenizer=AutoTokenizer.from_pretrained(name))
    assert ppl.perplexity(name, LIST).signature == live.signature


def test_the_drop_in_for_evaluate_reads_as_transformers_does(tmp_path):
    name = save(tmp_path, digits_apart())
    loss = tiny.plain_nll(MODEL, AutoTokenizer.from_pretrained(name).encode(LIST)).mean()
    assert compute([LIST], name, add_start_token=False)["perplexities"] == pytest.approx(
        [float(loss.exp())], rel=1e-4
    )


@pytest.mark.parametrize(
    ("model_type", "merges", "is_corrected"),
    [("mistral", [], True), ("llama", [], False), ("mistral", [("1", "0")], False)],
    ids=["Tekken", "another family", "a vocabulary that was trained with that pattern"],
)
def test_mistrals_wrong_pattern_is_corrected(model_type, merges, is_corrected, tmp_path):
    split = pre_tokenizers.Split(Regex(LLAMA_3), "isolated")
    saved = byte_level(split, merges=[("Ġ", "p"), ("Ġp", "H"), *merges], size=100_100, use_regex=False)
    save(tmp_path, saved, "LlamaTokenizerFast")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    # Tekken parts a word where a capital follows a small letter.
    tokens = ["Ġp", "H"] if is_corrected else ["ĠpH"]
    assert read(str(tmp_path), " pH") == list(map(saved.token_to_id, tokens))


@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "GPT2Tokenizer", "PreTrainedTokenizerFast"])
@pytest.mark.parametrize("adds_bos", [True, False])
def test_a_bos_that_only_the_tokenizers_config_asks_for_is_added(label, adds_bos, tmp_path):
    saved = byte_level()
    saved.post_processor = processors.ByteLevel()
    name = save(tmp_path / "model", saved, label, add_bos_token=adds_bos, bos_token=tiny.BOS)
    ids = [saved.token_to_id(tiny.BOS)] * adds_bos + saved.encode(LIST).ids
    result = ppl.perplexity(name, LIST, out=tmp_path / "run", save_reference=True)
    assert result.nll == pytest.approx(float(tiny.plain_nll(MODEL, ids).sum()), rel=1e-5)
    assert ppl.compare(tmp_path / "run", name, LIST).kl == pytest.approx(0, abs=1e-6)


def test_a_run_that_lacked_that_bos_is_not_passed_off_as_one_with_it(tmp_path):
    name = save(tmp_path / "model", byte_level(), add_bos_token=True, bos_token=tiny.BOS)
    ppl.Scorer(name, AutoTokenizer.from_pretrained(name)).score(LIST, out=tmp_path / "run")
    as_format_2(tmp_path / "run")
    with pytest.raises(ppl.PplError, match="earlier version misread"):
        ppl.Scorer(name).score(LIST, out=tmp_path / "run")


@pytest.mark.parametrize("label", ["GPT2Tokenizer", "PreTrainedTokenizerFast"])
def test_saved_bpe_dropout_is_switched_off(label, tmp_path):
    saved = byte_level()
    saved.model.dropout = 1.0
    assert read(save(tmp_path, saved, label), LIST) == byte_level().encode(LIST).ids


def test_a_run_with_the_rebuilt_tokenizer_goes_on_only_if_its_ids_were_right(tmp_path):
    name = save(tmp_path / "model", digits_apart())
    rebuilt = save(tmp_path / "rebuilt", byte_level())
    earlier, present = ppl.Scorer(name, rebuilt), ppl.Scorer(name)
    for folder, text in (("prose", "the river"), ("list", LIST)):
        earlier.score(text, out=tmp_path / folder, save_reference=True)
        as_format_2(tmp_path / folder)
    assert watched(present.score, "the river", out=tmp_path / "prose")[1] == 0
    with pytest.raises(ppl.PplError, match="earlier version, which misread document 0"):
        present.score(LIST, out=tmp_path / "list")
    with pytest.warns(ppl.PplWarning, match="gives other token ids"):
        against = ppl.compare(tmp_path / "list", name, LIST)
    assert against.has_other_ids
    digests = (signature_fields(it.signature)["tokenizer"] for it in (against.other, present.score(LIST)))
    assert len(set(digests)) == 2


def test_a_copy_that_was_saved_with_other_rules_keeps_its_kl_and_is_named(tmp_path):
    base, copy = save(tmp_path / "base", digits_apart()), save(tmp_path / "copy", byte_level())
    same = ppl.compare(base, copy, "the river")
    assert (same.kl, same.has_other_ids) == (pytest.approx(0, abs=1e-6), False)
    with pytest.warns(ppl.PplWarning, match="first at byte 12 of document 1"):
        assert ppl.compare(base, copy, ["the river", LIST]).has_other_ids
    assert not ppl.compare(base, copy, LIST, tokenizer=base).has_other_ids
