"""Whole commands on large corpora. The model is tiny, so that reading, batching and saving show."""

import functools
import json
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch

from benchmarks.suites import texts
from benchmarks.suites.commands import run_ppl
from benchmarks.suites.jobs import check_total
from benchmarks.suites.loops import Total, reference_loop
from benchmarks.suites.models import TINY_MODEL, load
from benchmarks.support import names
from benchmarks.support.harness import Bench
from benchmarks.support.rows import Entry
from ppl.storage.integrity import seal, seal_metadata

CPU = torch.device("cpu")
WINDOW, GROUPS = 64, 100
# A corpus repeats a block, so a plain loop over the block gives the whole corpus's answer.
BLOCK_DOCUMENTS, BLOCK_TOKENS = 2000, 64 * WINDOW
PLAIN, BREAKDOWNS = names.SCORE_COMMAND, f"by position, and in {GROUPS} groups"


@dataclass(frozen=True)
class Corpus:
    """Short documents, or one of that many megabytes."""

    documents: int = 1
    megabytes: float = 0

    def __str__(self) -> str:
        if self.megabytes:
            return f"One document of {self.megabytes:g} MB"
        return f"{self.documents:,} short documents" if self.documents > 1 else "One short document"


@pytest.fixture(scope="module")
def folder() -> Iterator[Path]:
    """It holds the model. pytest would keep a `tmp_path`, with hundreds of megabytes."""
    with tempfile.TemporaryDirectory() as name:
        loaded = load(TINY_MODEL, CPU)
        for part in (loaded.model, loaded.tokenizer):
            part.save_pretrained(Path(name, "model"))
        yield Path(name)


@functools.cache
def write_corpus(corpus: Corpus, folder: Path) -> tuple[Path, Total]:
    loaded = load(TINY_MODEL, CPU)
    if corpus.megabytes:
        block, path = texts.documents(loaded.tokenizer, [BLOCK_TOKENS]), folder / f"{corpus.megabytes}.txt"
        copies = round(corpus.megabytes * 1e6 / len(block[0].encode()))
        path.write_bytes(block[0].encode() * copies)
    else:
        block = texts.short_texts(min(corpus.documents, BLOCK_DOCUMENTS), median_words=4)
        copies, path = corpus.documents // len(block), folder / f"{corpus.documents}.jsonl"
        texts.write_jsonl(
            path, ({"text": text, "source": at % GROUPS} for at, text in enumerate(block * copies))
        )
    total = reference_loop(loaded, block, WINDOW, WINDOW)
    return path, Total(copies * total.nll, copies * total.tokens)


def score(facts: dict[str, Any], path: Path, out: Path, *flags: str) -> dict[str, Any]:
    # A run folder that is left from the last round would be resumed.
    shutil.rmtree(out, ignore_errors=True)
    rules = f"--window={WINDOW}", f"--stride={WINDOW}", "--bos=never", "--device=cpu", "--no-progress"
    return run_ppl(facts, "score", path.with_name("model"), path, f"--out={out}", *rules, *flags)


def _rows(short: list[Corpus], long: Corpus) -> list[tuple[Corpus, str]]:
    return [
        (Corpus(), PLAIN),
        *((each, name) for each in short for name in (PLAIN, BREAKDOWNS)),
        (long, PLAIN),
    ]


@pytest.mark.sized(
    "corpus, contender",
    tiny=_rows([Corpus(4000)], Corpus(megabytes=0.3)),
    cpu=_rows([Corpus(100_000), Corpus(1_000_000)], Corpus(megabytes=50)),
    gpu=[],
)
def test_score(bench: Bench, folder: Path, corpus: Corpus, contender: str) -> None:
    path, expected = write_corpus(corpus, folder)
    flags = ["--by-position", "--group-by=source"] if contender == BREAKDOWNS else []
    entry = Entry(names.CORPORA, str(corpus), contender, PLAIN, tokens=expected.tokens)

    def check(result: dict[str, Any]) -> float:
        assert not flags or (len(result["groups"]["source"]) == GROUPS and result["by_position"])
        return check_total(Total(result["nll"], result["tokens"]), expected, torch.float32)

    # The largest are run for their memory, and take minutes.
    once = expected.tokens > 10_000_000
    bench(entry, lambda: score(entry.facts, path, folder / "run", *flags), check, whole_job=True, once=once)


@pytest.mark.sized("shard, shards", tiny=[(Corpus(4000), 2)], cpu=[(Corpus(100_000), 100)], gpu=[])
def test_filter(bench: Bench, folder: Path, shard: Corpus, shards: int) -> None:
    """By the difference of a run from itself, within groups. All scores tie, so every scored row is written."""
    run, kept, rows = folder / "scored", folder / "kept", shards * shard.documents
    _score_shards(write_corpus(shard, folder)[0], shards, run, folder / "shards")
    entry = Entry(names.FILTER, f"{rows:,} short rows, in {GROUPS} groups", "ppl filter")
    flags = f"--out={kept}", "--keep=20:80", f"--minus={run}", "--group-by=source"

    def check(result: dict[str, Any]) -> None:
        written = sum(path.read_bytes().count(b"\n") for path in kept.glob("*.jsonl"))
        assert (result["rows"], result["kept_rows"]) == (rows, written)
        assert written == rows - result["unscored_rows"] > 0.9 * rows

    command = functools.partial(run_ppl, entry.facts, "filter", run, folder / "shards", *flags)
    bench(entry, command, check, whole_job=True, once=True)


def _score_shards(first: Path, count: int, run: Path, shards: Path) -> None:
    """Only one shard is scored. The others are links to it, and the run repeats its rows."""
    result = score({}, first, run)
    table = pq.read_table(run / "documents.parquet")
    result["documents"] *= count
    (run / "result.json").write_text(json.dumps(result))
    for name in ("blocks.parquet", "totals.parquet"):
        (run / name).unlink()
    shards.mkdir()
    with pq.ParquetWriter(run / "documents.parquet", table.schema) as writer:
        for number in range(count):
            (shards / f"{number:03}.jsonl").hardlink_to(first)
            rows = pc.add(table["row"], number * len(table))
            writer.write_table(table.set_column(table.column_names.index("row"), "row", rows))
        writer.add_key_value_metadata(seal_metadata([result]))
    seal(run / "documents.parquet")
