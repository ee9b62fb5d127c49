"""What the driver itself costs on large inputs: `python -m benchmarks.corpora [CASE...]`, on Linux.

The model is tiny, so reading, planning and saving show. Each run has a fresh process and one thread.
"""

import argparse
import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

SAMPLE = Path(__file__).parents[1] / "examples" / "sample.txt"


def short_texts(count: int, median_words: int) -> Iterator[str]:
    """Runs of the sample's words, of log-normal length."""
    words, generator = SAMPLE.read_text().split(), np.random.default_rng(0)
    lengths = generator.lognormal(np.log(median_words), 0.7, count).clip(1, len(words) // 2).astype(int)
    for start, length in zip(generator.integers(len(words) // 2, size=count), lengths, strict=True):
        yield " ".join(words[start : start + length])


def write_rows(path: Path, texts: Iterator[str]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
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


def read_and_tokenize(path: Path) -> str:
    from transformers import AutoTokenizer

    import ppl
    from ppl.scoring.window_table import WindowTable
    from ppl.tokenizing.ids import tokenize
    from tests import tiny

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    track = ppl.Scorer(tiny.model(vocab_size=len(tokenizer), context=1024), tokenizer).track

    def units() -> Iterator:
        return track.corpus(ppl.read(path)).units()

    started = time.process_time()
    tables = (
        WindowTable(tokenize(unit.documents, track.tokenizer, track.rules), track.rules, 0)
        for unit in units()
    )
    tokens = sum(int(table.lengths.sum()) for table in tables)
    tokenized = time.process_time()
    for _ in units():
        pass
    return (
        f"{tokens:,} tokens, {tokens / (tokenized - started):,.0f} a second; "
        f"reading alone, {tokens / (time.process_time() - tokenized):,.0f} a second"
    )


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
