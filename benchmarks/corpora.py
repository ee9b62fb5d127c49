"""What the driver itself costs on large inputs: `python -m benchmarks.corpora [CASE...]`, on Linux.

The model is tiny, so reading, planning and saving show. Each run has a fresh process and one thread.
The variable CHAT_TEMPLATE may name a file for the case `chats`, in place of SmolLM2's template.
"""

import argparse
import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

SAMPLE = Path(__file__).parents[1] / "examples" / "sample.txt"


def short_texts(count: int, median_words: int) -> Iterator[str]:
    """Runs of the sample's words, of log-normal length."""
    words, generator = SAMPLE.read_text().split(), np.random.default_rng(0)
    lengths = generator.lognormal(np.log(median_words), 0.7, count).clip(1, len(words) // 2).astype(int)
    for start, length in zip(generator.integers(len(words) // 2, size=count), lengths, strict=True):
        yield " ".join(words[start : start + length])


def write_rows(path: Path, rows: Iterable[str | dict]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps({"text": row} if isinstance(row, str) else row) + "\n" for row in rows)
    return path


def score(path: Path) -> str:
    import ppl
    from tests import tiny

    scorer = ppl.Scorer(tiny.model(width=8), tiny.tokenizer(), stride=64)
    computed = 0

    def count(_: object, inputs: tuple) -> None:
        nonlocal computed
        computed += inputs[0].numel()

    scorer.score("Load what is loaded late.", out=path.with_suffix(".warm"))
    scorer.model.module.get_input_embeddings().register_forward_pre_hook(count)
    before, started = peak_megabytes(), time.process_time()
    result = scorer.score(ppl.read(path), out=path.with_suffix(".run"))
    return (
        f"{result.tokens:,} tokens, {time.process_time() - started:.1f} s, "
        f"peak {peak_megabytes():,.0f} MB ({before:,.0f} before), padding {1 - result.tokens / computed:.1%}"
    )


def tokenizing_rate(track: Any, source: Any) -> float:
    """Tokens a second, from the file to the windows."""
    from ppl.scoring.window_table import WindowTable
    from ppl.tokenizing.ids import tokenize

    started, tokens = time.process_time(), 0
    for unit in track.corpus(source).units():
        tokenized = tokenize(unit.documents, track.tokenizer, track.rules)
        tokens += WindowTable(tokenized, track.rules, 0).counts.tokens
    return tokens / (time.process_time() - started)


def track_of(name: str) -> Any:
    from transformers import AutoTokenizer

    import ppl
    from tests import tiny

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = tiny.model(vocab_size=len(tokenizer), context=1024)
    return ppl.Scorer(model, tokenizer, chat_template=os.environ.get("CHAT_TEMPLATE")).track


def read_and_tokenize(path: Path) -> str:
    import ppl

    track = track_of("distilbert/distilgpt2")
    started = time.process_time()
    rate = tokenizing_rate(track, ppl.read(path))
    tokenized = time.process_time()
    track.corpus(ppl.read(path)).read_through()
    reading = rate * (tokenized - started) / (time.process_time() - tokenized)
    return f"{rate:,.0f} tokens a second; reading alone, {reading:,.0f} a second"


def chats(folder: Path) -> str:
    """The same turns in chats of each length, against each chat's texts as one plain document."""
    import ppl

    track, lines = track_of("HuggingFaceTB/SmolLM2-135M-Instruct"), []
    texts = list(short_texts(8192, 20))
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    for turns in (2, 8, 64, 512):
        parts = [slice(at, at + turns) for at in range(0, len(texts), turns)]
        plain = ppl.read(write_rows(folder / "a.jsonl", ("\n".join(texts[part]) for part in parts)))
        chat = ppl.read(write_rows(folder / "b.jsonl", ({"messages": messages[p]} for p in parts)), chat=True)
        rates = np.max([[tokenizing_rate(track, each) for each in (plain, chat)] for _ in range(3)], axis=0)
        lines.append(
            f"{turns} turns, {rates[1]:,.0f} tokens a second, {rates[1] / rates[0]:.2f} of plain text's"
        )
    return "\n  ".join(["", *lines])


def peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def one_document(path: Path, size: int) -> Path:
    sample = SAMPLE.read_bytes()
    path.write_bytes(sample * -(-size // len(sample)))
    return path


CASES: dict[str, tuple[Callable[[Path], Path], Callable[[Path], str]]] = {
    "100k-documents": (lambda folder: write_rows(folder / "a.jsonl", short_texts(100_000, 4)), score),
    "1M-documents": (lambda folder: write_rows(folder / "a.jsonl", short_texts(1_000_000, 4)), score),
    "50MB-document": (lambda folder: one_document(folder / "a.txt", 50_000_000), score),
    "tokenizing": (
        lambda folder: write_rows(folder / "a.jsonl", short_texts(100_000, 20)),
        read_and_tokenize,
    ),
    "chats": (lambda folder: folder, chats),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    for name in parser.parse_args().cases:
        make, measure = CASES[name]
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            print(f"{name}: {pool.submit(measure, make(Path(folder))).result()}", flush=True)


if __name__ == "__main__":
    main()
