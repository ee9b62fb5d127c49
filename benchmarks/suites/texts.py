"""English text of any length, and a tokenizer for it that needs no download."""

import json
import math
import random
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

SAMPLE = Path(__file__).parents[2] / "examples" / "sample.txt"
END_OF_TEXT = "<|endoftext|>"
CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def offline_tokenizer(most_tokens: int) -> PreTrainedTokenizerFast:
    """Byte-level BPE. Given room, it has a token for each of the sample's words, as a real one nearly does."""
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(
        _sentences(), most_tokens, min_frequency=1, show_progress=False, special_tokens=[END_OF_TEXT]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, eos_token=END_OF_TEXT, chat_template=CHAT_TEMPLATE
    )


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


def short_texts(count: int, median_words: int) -> list[str]:
    """Runs of the sample's words, of log-normal length."""
    words, generator = SAMPLE.read_text().split(), random.Random(0)
    starts = generator.choices(range(len(words) // 2), k=count)
    lengths = (max(1, int(generator.lognormvariate(math.log(median_words), 0.7))) for _ in starts)
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def write_jsonl(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def _sentences() -> list[str]:
    return [f" {sentence}" for sentence in re.split(r"(?<=\.)\s+", SAMPLE.read_text().strip())]
