"""Tokenizing in pieces, and each token's share of the text's bytes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from ppl.tokenizing.encoder import Encoder
from ppl.tokenizing.pieces import PIECE_CHARACTERS, pieces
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


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: tiny.tokenizer().backend_tokenizer, id="byte level"),
        sentencepiece_like,
        digits_in_threes,
        real("distilbert/distilgpt2"),
        real("EleutherAI/pythia-70m"),
        real("HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
)
def test_pieces_give_the_ids_of_one_call(make):
    backend = make()
    for name, text in TEXTS.items():
        parts = [piece.ids for piece in pieces(backend, text, size=4096)]
        assert np.concatenate(parts).tolist() == backend.encode(text, add_special_tokens=False).ids, name
        assert len(parts) > 1 or name != "prose"


def test_a_huge_document_gives_the_ids_of_one_call():
    tokenizer, text = tiny.tokenizer(), tiny.prose(PIECE_CHARACTERS // 2)
    (encoded,) = Encoder.of(tokenizer).encode([text.encode()])
    assert encoded.ids.tolist() == tokenizer(text).input_ids
    assert encoded.ends[-1] == len(text.encode()) > 2 * PIECE_CHARACTERS


ENCODERS = [
    Encoder.of(tiny.tokenizer()),
    Encoder.of(PreTrainedTokenizerFast(tokenizer_object=sentencepiece_like())),
    Encoder.of(ByT5Tokenizer()),
]


@given(st.sampled_from(ENCODERS), st.text(min_size=1))
def test_the_tokens_share_out_all_of_the_bytes(encoder, text):
    (encoded,) = encoder.encode([text.encode()])
    assert encoded.ids.tolist() == encoder.tokenizer.encode(
        text, add_special_tokens=False, split_special_tokens=True
    )
    assert encoded.ends[-1] == len(text.encode())
    assert (np.diff(encoded.ends, prepend=0) >= 0).all()


@pytest.mark.parametrize("stretch", [1, 3, 1000])
def test_tokens_that_split_a_character_get_a_byte_each(monkeypatch, stretch):
    monkeypatch.setattr("ppl.tokenizing.encoder._STRETCH_TOKENS", stretch)
    only_bytes = Tokenizer(
        models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True)
    )
    text = tiny.prose(60).encode()
    (encoded,) = Encoder.of(PreTrainedTokenizerFast(tokenizer_object=only_bytes)).encode([text])
    assert encoded.ids.tolist() == list(text)
    assert encoded.ends.tolist() == list(range(1, len(text) + 1))


def test_tokenizers_that_were_equal_each_keep_their_own_changes():
    same, renamed, grown = tiny.tokenizer(), tiny.tokenizer(), tiny.tokenizer()
    before = Encoder.of(grown)
    renamed.bos_token = renamed.eos_token = None
    grown.add_tokens(["the river"])
    for encoder, tokenizer in ((before, same), (Encoder.of(renamed), renamed), (Encoder.of(grown), grown)):
        assert encoder.encode([b"the river"])[0].ids.tolist() == tokenizer("the river").input_ids
        assert encoder.bos == tokenizer.bos_token_id


def test_the_digest_follows_the_rules_of_a_tokenizer_and_not_its_padding():
    padded, lowering = tiny.tokenizer(), tiny.tokenizer()
    padded.add_special_tokens({"pad_token": "<pad>"})
    padded(["a", "a b"], padding=True)
    lowering.backend_tokenizer.normalizer = normalizers.Lowercase()
    assert Encoder.of(padded).digest == ENCODERS[0].digest != Encoder.of(lowering).digest
