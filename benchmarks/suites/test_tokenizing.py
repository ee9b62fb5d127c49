"""From a file of JSON Lines to windows of token ids, with no forward pass."""

import functools
from pathlib import Path
from typing import Any

import pytest
import torch

import ppl
from benchmarks.suites import texts
from benchmarks.suites.models import DISTILGPT2, SMOLLM2, TINY_MODEL, Model, load
from benchmarks.support import names
from benchmarks.support.harness import Bench
from benchmarks.support.rows import Entry
from ppl.scoring.window_table import WindowTable
from ppl.tokenizing.ids import tokenize

CPU = torch.device("cpu")
TOKENIZING, READING = "reading and tokenizing", "reading alone"
PLAIN, CHAT = "as plain text", "as chats"


def count_documents(scorer: ppl.Scorer, source: Any) -> int:
    return sum(len(chunk.documents) for chunk in scorer.run.corpus(source).chunks())


def count_tokens(scorer: ppl.Scorer, source: Any) -> int:
    """No public function stops before the model, so this and `count_documents` use the scorer's own parts."""
    run = scorer.run
    chunks = (tokenize(each.documents, run.tokenizer, run.rules) for each in run.corpus(source).chunks())
    return sum(WindowTable(chunk, run.rules).counts.tokens for chunk in chunks)


@pytest.mark.parametrize("contender", [TOKENIZING, READING])
@pytest.mark.sized("model, documents", tiny=[(TINY_MODEL, 100)], cpu=[(DISTILGPT2, 50_000)], gpu=[])
def test_reading(bench: Bench, tmp_path: Path, model: Model, documents: int, contender: str) -> None:
    loaded, rows = load(model, CPU), texts.short_texts(documents, median_words=20)
    source = ppl.read(texts.write_jsonl(tmp_path / "rows.jsonl", ({"text": each} for each in rows)))
    scorer, tokens = ppl.Scorer(loaded.model, loaded.tokenizer), _tokens_in(loaded.tokenizer, rows)
    count, expected = (count_tokens, tokens) if contender == TOKENIZING else (count_documents, documents)
    entry = Entry(names.READING, f"{model.name}, {documents:,} documents", contender, tokens=tokens)
    bench(entry, lambda: count(scorer, source), functools.partial(_check, expected), whole_job=True)


@pytest.mark.parametrize("contender", [PLAIN, CHAT])
@pytest.mark.sized("turns", tiny=[2], cpu=[2, 8, 64, 512], gpu=[])
@pytest.mark.sized("model, count", tiny=[(TINY_MODEL, 16)], cpu=[(SMOLLM2, 8192)], gpu=[])
def test_chats(bench: Bench, tmp_path: Path, model: Model, count: int, turns: int, contender: str) -> None:
    """The same messages in chats of each length, beside each chat's messages as one plain document."""
    loaded, contents = load(model, CPU), texts.short_texts(count, median_words=20)
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]
    chats = [messages[at : at + turns] for at in range(0, count, turns)]
    if contender == CHAT:
        # Nothing after a chat's last scored token is read.
        rendered = [text.rstrip() for text in loaded.tokenizer.apply_chat_template(chats, tokenize=False)]
        rows = [{"messages": chat} for chat in chats]
    else:
        rendered = ["\n".join(message["content"] for message in chat) for chat in chats]
        rows = [{"text": text} for text in rendered]
    source = ppl.read(texts.write_jsonl(tmp_path / "rows.jsonl", rows), chat=contender == CHAT)
    scorer, tokens = ppl.Scorer(loaded.model, loaded.tokenizer), _tokens_in(loaded.tokenizer, rendered)
    case = f"{model.name}, {count:,} messages, {turns} to a chat"
    entry = Entry(names.CHATS, case, contender, PLAIN, tokens=tokens)
    bench(entry, lambda: count_tokens(scorer, source), functools.partial(_check, tokens), whole_job=True)


def _tokens_in(tokenizer: Any, documents: list[str]) -> int:
    return sum(map(len, tokenizer(documents, add_special_tokens=False, verbose=False).input_ids))


def _check(expected: int, found: int) -> None:
    assert found == expected, f"counted {found:,}, not {expected:,}"
