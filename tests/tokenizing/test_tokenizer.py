"""Tokenizing in pieces, and each token's share of the text's bytes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

import ppl
from ppl.tokenizing.tokenizer import LONG_TEXT_BYTES, FastTokenizer, TextTokenizer
from tests import tiny

_generator = np.random.default_rng(0)
TEXTS = {
    "prose": tiny.prose(6000),
    "no spaces": tiny.prose(6000).replace(" ", ""),
    "chinese": "".join(_generator.choice(list("世界你好，。🐧"), 20_000)),
    "digits": "".join(_generator.choice(list("0123456789"), 20_000)),
    "one character": "a" + "=" * 20_000,
    "white space": "".join(_generator.choice(["a", " ", "  ", "\n", " " * 700], 300)),
}


def sentencepiece_like():
    """No pre-tokenizer and a space put in front, as in Llama 2, so that a cut shows in the ids."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<unk>"], show_progress=False)
    backend.train_from_iterator([text[:2000] for text in TEXTS.values()], trainer)
    return backend


def digits_in_threes():
    """As in Llama 3, where a number's tokens depend on where it began."""
    backend = sentencepiece_like()
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated")
    return backend


def real(name):
    return pytest.param(
        lambda: AutoTokenizer.from_pretrained(name).backend_tokenizer, id=name, marks=pytest.mark.hub
    )


def digits_in_threes_from_the_right():
    """A number's first token depends on where it ends."""
    backend = sentencepiece_like()
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d{1,3}(?=(?:\d{3})*(?!\d))"), "isolated")
    return backend


def unigram():
    """The best cut of a run of one character depends on the whole run's length."""
    scores = {"<unk>": -20.0, "=": -5.0, "===": -5.3, "=" * 7: -5.9, "a=": -4.1, "a==": -4.2, "a": -3.0}
    backend = Tokenizer(models.Unigram(list(scores.items()), 0))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return backend


def with_a_long_added_token():
    backend = tiny.tokenizer().backend_tokenizer
    backend.add_tokens([TEXTS["prose"][at : at + 150] for at in range(0, 20_000, 400)])
    return backend


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(lambda: tiny.tokenizer().backend_tokenizer, id="byte level"),
        pytest.param(lambda: tiny.tokenizer_with_space_first().backend_tokenizer, id="space first"),
        sentencepiece_like,
        digits_in_threes,
        digits_in_threes_from_the_right,
        unigram,
        with_a_long_added_token,
        real("distilbert/distilgpt2"),
        real("EleutherAI/pythia-70m"),
        real("HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
)
def tokenizer(request):
    return TextTokenizer.of(PreTrainedTokenizerFast(tokenizer_object=request.param()))


@pytest.fixture
def tokenized_texts(monkeypatch):
    """The texts of each call of the tokenizer's library."""
    calls, encode = [], FastTokenizer._in_one_call
    monkeypatch.setattr(FastTokenizer, "_in_one_call", lambda *call: calls.append(call[-1]) or encode(*call))
    return calls


def library_ids(tokenizer, text):
    return tokenizer.hf.backend_tokenizer.encode(text, add_special_tokens=False).ids


def test_pieces_give_the_ids_and_bytes_of_one_call(tokenizer, monkeypatch, tokenized_texts):
    wholes = {name: tokenizer.encode([text.encode()])[0] for name, text in TEXTS.items()}
    monkeypatch.setattr("ppl.tokenizing.tokenizer.LONG_TEXT_BYTES", 0)
    monkeypatch.setattr("ppl.tokenizing.pieces.PIECE_BYTES", 2100)
    for name, text in TEXTS.items():
        tokenized_texts.clear()
        (encoded,) = tokenizer.encode([text.encode()])
        assert encoded.ids.tolist() == library_ids(tokenizer, text), name
        assert encoded.ends.tolist() == wholes[name].ends.tolist(), name
        # The library spreads the texts of one call over all cores.
        assert max(map(len, tokenized_texts)) >= 8 or name != "prose"


def test_texts_that_begin_alike_get_the_ids_and_bytes_of_each_alone(tokenizer):
    generator = np.random.default_rng(1)
    texts = [
        text[: generator.integers(200, 2500)] + ending
        for text in TEXTS.values()
        for ending in ("", "s", " river", "\n\n", "0", "12", "===", "界", "  a")
    ]
    for text, encoded in zip(texts, tokenizer.encode([text.encode() for text in texts]), strict=True):
        assert encoded.ids.tolist() == library_ids(tokenizer, text)
        assert encoded.ends.tolist() == tokenizer.encode([text.encode()])[0].ends.tolist()


@pytest.mark.filterwarnings("ignore:.*did not fit in one window")
def test_a_few_shot_header_is_tokenized_about_once(tokenized_texts):
    scorer, sizes = ppl.Scorer(tiny.model(), tiny.tokenizer()), []
    for header in (tiny.prose(100), tiny.prose(2000)):
        tokenized_texts.clear()
        prompts = [f"{header} {tiny.prose(20, seed)}" for seed in range(1, 11)]
        scorer.choose([{"prompt": prompt, "choices": [" cold", " warm", " 42"]} for prompt in prompts])
        sizes.append((sum(len(text) for call in tokenized_texts for text in call), len(header.encode())))
    read_more, header_longer = np.diff(sizes, axis=0)[0]
    assert read_more < 1.1 * header_longer


def test_a_huge_document_gives_the_ids_of_one_call():
    tokenizer, text = tiny.tokenizer(), tiny.prose(LONG_TEXT_BYTES // 2)
    (encoded,) = TextTokenizer.of(tokenizer).encode([text.encode()])
    assert encoded.ids.tolist() == tokenizer(text).input_ids
    assert encoded.ends[-1] == len(text.encode()) > 2 * LONG_TEXT_BYTES


TOKENIZERS = [
    TextTokenizer.of(tiny.tokenizer()),
    TextTokenizer.of(PreTrainedTokenizerFast(tokenizer_object=sentencepiece_like())),
    TextTokenizer.of(ByT5Tokenizer()),
]


@given(st.sampled_from(TOKENIZERS), st.text(min_size=1))
def test_the_tokens_share_out_all_of_the_bytes(tokenizer, text):
    (encoded,) = tokenizer.encode([text.encode()])
    assert encoded.ids.tolist() == tokenizer.hf.encode(
        text, add_special_tokens=False, split_special_tokens=True
    )
    assert encoded.ends[-1] == len(text.encode())
    assert (np.diff(encoded.ends, prepend=0) >= 0).all()


def test_tokens_that_split_a_character_get_a_byte_each():
    only_bytes = Tokenizer(
        models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True)
    )
    text = tiny.prose(60).encode()
    (encoded,) = TextTokenizer.of(PreTrainedTokenizerFast(tokenizer_object=only_bytes)).encode([text])
    assert encoded.ids.tolist() == list(text)
    assert encoded.ends.tolist() == list(range(1, len(text) + 1))


def test_tokenizers_that_were_equal_each_keep_their_own_changes():
    same, renamed, grown = tiny.tokenizer(), tiny.tokenizer(), tiny.tokenizer()
    before = TextTokenizer.of(grown)
    renamed.bos_token = renamed.eos_token = None
    grown.add_tokens(["the river"])
    for ours, tokenizer in (
        (before, same),
        (TextTokenizer.of(renamed), renamed),
        (TextTokenizer.of(grown), grown),
    ):
        assert ours.encode([b"the river"])[0].ids.tolist() == tokenizer("the river").input_ids
        assert ours.bos == tokenizer.bos_token_id


def test_the_digest_follows_the_rules_of_a_tokenizer_and_not_its_padding():
    padded, lowering = tiny.tokenizer(), tiny.tokenizer()
    padded.add_special_tokens({"pad_token": "<pad>"})
    padded(["a", "a b"], padding=True)
    lowering.backend_tokenizer.normalizer = normalizers.Lowercase()
    assert TextTokenizer.of(padded).digest == TOKENIZERS[0].digest != TextTokenizer.of(lowering).digest
