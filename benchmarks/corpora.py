"""What the driver itself costs on large inputs: `python -m benchmarks.corpora [CASE...]`, on Linux.

The model is tiny, so reading, planning and saving show. Each run has a fresh process and one thread.
The variable CHAT_TEMPLATE may name a file for the case `chats`, in place of SmolLM2's template.
"""

import argparse
import gc
import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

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


def with_sources(texts: Iterable[str], groups: int) -> Iterator[dict]:
    return ({"text": text, "source": number % groups} for number, text in enumerate(texts))


def grouped_rows(count: int, folder: Path) -> Path:
    return write_rows(folder / "a.jsonl", with_sources(short_texts(count, 4), 100))


def score(path: Path, breakdowns: bool = False) -> str:
    import ppl
    from tests import tiny

    scorer = ppl.Scorer(tiny.model(width=8), tiny.tokenizer(), stride=64)
    computed = 0

    def count(_: object, inputs: tuple) -> None:
        nonlocal computed
        computed += inputs[0].numel()

    scorer.score("Load what is loaded late.", out=path.with_suffix(".warm"))
    scorer.model.module.get_input_embeddings().register_forward_pre_hook(count)
    source = ppl.read(path, group_by="source" if breakdowns else None)
    before, started = peak_megabytes(), time.process_time()
    result = scorer.score(source, out=path.with_suffix(".run"), by_position=breakdowns)
    return (
        f"{result.tokens:,} tokens, {time.process_time() - started:.1f} s, "
        f"peak {peak_megabytes():,.0f} MB ({before:,.0f} before), {computed / result.tokens:.2f} inputs a token"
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


def breakdowns(folder: Path) -> str:
    """What each adds to the time outside the model, over the whole job's time. Whole jobs vary by more than that."""
    import ppl
    from ppl.api import tasks

    scorer, score_windows = ppl.Scorer("distilbert/distilgpt2"), tasks.score_windows
    texts, in_model = list(short_texts(300, 20)), 0.0

    def timed(*arguments: Any) -> Iterator:
        nonlocal in_model
        started = time.thread_time()
        for figures in score_windows(*arguments):
            in_model += time.thread_time() - started
            yield figures
            started = time.thread_time()

    def job(groups: int = 0, by_position: bool = False) -> tuple[float, float]:
        path = write_rows(folder / "a.jsonl", with_sources(texts, groups or 1))
        started, before = time.process_time(), in_model
        source = ppl.read(path, group_by="source" if groups else None)
        scorer.score(source, out=tempfile.mkdtemp(dir=folder), by_position=by_position)
        return (whole := time.process_time() - started), whole - (in_model - before)

    scorer.score(texts[:30], out=folder / "warm")
    # As the command does. One collection among torch's objects would cost more than a breakdown.
    gc.freeze()
    with mock.patch.object(tasks, "score_windows", timed):
        whole, outside = job()
        jobs = {"by position": job(by_position=True)} | {f"{n} groups": job(n) for n in (10, 300)}
    return f"{whole:.1f} s; " + ", ".join(
        f"{name} {(it[1] - outside) / whole:+.2%}" for name, it in jobs.items()
    )


def scored_shards(folder: Path, shards: int) -> Path:
    """One shard of 100,000 documents is scored. The others are links to it, and the run repeats its rows."""
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    score(first := grouped_rows(100_000, folder))
    run = first.with_suffix(".run")
    table, result = pq.read_table(run / "documents.parquet"), json.loads((run / "result.json").read_text())
    (run / "result.json").write_text(json.dumps(result | {"documents": shards * len(table)}))
    (folder / "shards").mkdir()
    with pq.ParquetWriter(run / "documents.parquet", table.schema) as writer:
        for number in range(shards):
            (folder / "shards" / f"{number:03}.jsonl").hardlink_to(first)
            rows = pc.add(table["row"], number * len(table))
            writer.write_table(table.set_column(table.column_names.index("row"), "row", rows))
    return run


def filter_shards(run: Path) -> str:
    """By the difference of two runs, within groups."""
    import ppl

    started, folder = time.process_time(), run.parent
    found = ppl.filter_rows(
        run, folder / "shards", out=folder / "kept", keep="20:80", minus=run, group_by="source"
    )
    return f"{found.rows:,} rows, {time.process_time() - started:.0f} s, peak {peak_megabytes():,.0f} MB"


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
    "breakdowns": (lambda folder: folder, breakdowns),
    "100k-broken-down": (partial(grouped_rows, 100_000), partial(score, breakdowns=True)),
    "1M-broken-down": (partial(grouped_rows, 1_000_000), partial(score, breakdowns=True)),
    "10M-filtered": (partial(scored_shards, shards=100), filter_shards),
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
