"""English text of any length, and a tokenizer for it that needs no download."""

import random
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

SAMPLE = Path(__file__).parents[2] / "examples" / "sample.txt"
END_OF_TEXT = "<|endoftext|>"


def offline_tokenizer(most_tokens: int) -> PreTrainedTokenizerFast:
    """Byte-level BPE. Given room, it has a token for each of the sample's words, as a real one nearly does."""
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(
        _sentences(), most_tokens, min_frequency=1, show_progress=False, special_tokens=[END_OF_TEXT]
    )
    return PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token=END_OF_TEXT)


def documents(tokenizer: Any, lengths: Iterable[int]) -> list[str]:
    """The sample's sentences in random order, cut to these numbers of tokens."""
    sentences = tokenizer(_sentences(), add_special_tokens=False).input_ids
    generator = random.Random(0)
    texts = []
    for length in lengths:
        ids: list[int] = []
        while len(ids) < length:
            ids += generator.choice(sentences)
        texts.append(tokenizer.decode(ids[:length], clean_up_tokenization_spaces=False))
    return texts


def _sentences() -> list[str]:
    return [f" {sentence}" for sentence in re.split(r"(?<=\.)\s+", SAMPLE.read_text().strip())]
