"""One job's work among many, and the merge of their runs."""

import functools
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import ppl
from benchmarks.suites import texts
from benchmarks.suites.commands import run_ppl
from benchmarks.suites.models import TINY_MODEL, load
from benchmarks.support import names
from benchmarks.support.harness import Bench
from benchmarks.support.rows import Entry
from ppl.inputs import file_rows
from ppl.inputs.documents import Document
from ppl.scoring import windows
from ppl.storage.files import RESULT, TOTALS
from ppl.storage.saved_totals import SavedTotals

WINDOW, BLOCK_DOCUMENTS = 64, 2000


@pytest.fixture(scope="module")
def folder() -> Iterator[Path]:
    """pytest would keep a `tmp_path`, with hundreds of megabytes."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@functools.cache
def scorer() -> ppl.Scorer:
    loaded = load(TINY_MODEL, torch.device("cpu"))
    return ppl.Scorer(loaded.model, loaded.tokenizer, window=WINDOW, stride=WINDOW, bos="never")


@functools.cache
def write_files(folder: Path, count: int, median_rows: int) -> tuple[int, int]:
    """Write files whose sizes are log-normal. Returns their bytes on disk, and those of their texts."""
    block, generator = texts.short_texts(BLOCK_DOCUMENTS, median_words=16), np.random.default_rng(0)
    folder.mkdir()
    size = 0
    for number, rows in enumerate(generator.lognormal(np.log(median_rows), 0.5, count).astype(int)):
        own = [block[at] for at in generator.integers(len(block), size=rows)]
        texts.write_jsonl(folder / f"{number:05}.jsonl", ({"text": text} for text in own))
        size += len("".join(own).encode())
    return sum(path.stat().st_size for path in folder.iterdir()), size


def watch_job(corpus: Path, shard: tuple[int, int]) -> tuple[list[str], int, ppl.Result]:
    """The files that a job opens, the bytes that it tokenizes, and its result."""
    opened, tokenized, read_file, tokenize = [], [], file_rows.read_file, windows.tokenize_gradually
    source = ppl.read(corpus, shard=shard)

    def reading(file: Any, *rest: Any) -> Any:
        opened.append(file.name)
        return read_file(file, *rest)

    def tokenizing(documents: list[Document], *rest: Any) -> Any:
        tokenized.extend(document.size for document in documents)
        return tokenize(documents, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_rows, "read_file", reading)
        patch.setattr(windows, "tokenize_gradually", tokenizing)
        result = scorer().score(source)
    assert sum(tokenized) >= (result.bytes or 0) > 0
    return opened, sum(tokenized), result


def _cases(*sizes: tuple[int, int, int]) -> list[tuple[int, int, int, str]]:
    return [(*size, contender) for size in sizes for contender in (names.OWN_FILES, names.ONE_JOB)]


@pytest.mark.sized(
    "files, rows, jobs, contender",
    tiny=_cases((16, 9, 2)),
    cpu=_cases((64, 500, 8), (10_000, 400, 1000)),
    gpu=[],
)
def test_one_job(bench: Bench, folder: Path, files: int, rows: int, jobs: int, contender: str) -> None:
    """The counts are the largest among the first eight jobs. The time is the first job's."""
    corpus = folder / f"{files}-files"
    on_disk, of_text = write_files(corpus, files, rows)
    watched = [
        watch_job(corpus, (job, jobs)) for job in range(min(jobs, 8) if contender == names.ONE_JOB else 1)
    ]
    own_files, _, expected = watched[0]
    entry = Entry(names.DIVIDING, f"{jobs:,} jobs on {files:,} files", contender, names.OWN_FILES)
    if contender == names.ONE_JOB:
        read = max(sum(Path(name).stat().st_size for name in opened) for opened, _, _ in watched)
        tokenized = max(size for _, size, _ in watched)
        entry.facts.update(read_shares=read * jobs / on_disk, tokenized_shares=tokenized * jobs / of_text)

    def score() -> ppl.Result:
        listed = ppl.read(corpus, shard=(0, jobs))
        source = listed if contender == names.ONE_JOB else ppl.read(*own_files)
        with tempfile.TemporaryDirectory() as out:
            return scorer().score(source, out=out)

    def check(result: ppl.Result) -> None:
        assert result.documents == sum(Path(name).read_bytes().count(b"\n") for name in own_files)
        assert result.nll == pytest.approx(expected.nll, rel=1e-5)

    bench(entry, score, check, whole_job=True)


@pytest.mark.sized(
    "runs, documents, contender",
    tiny=[(3, 100, names.MANY_RUNS)],
    cpu=[(100, 10_000, names.A_TENTH_OF_THE_RUNS), (1000, 10_000, names.MANY_RUNS)],
    gpu=[],
)
def test_merge(bench: Bench, folder: Path, runs: int, documents: int, contender: str) -> None:
    """Only one file is scored. The other runs are links to its tables, under other files' names."""
    first, copies, out = folder / f"{documents}-rows", folder / f"{runs}-runs", folder / "merged"
    block = texts.short_texts(min(documents, BLOCK_DOCUMENTS), median_words=4)
    texts.write_jsonl(folder / "rows.jsonl", ({"text": text} for text in block * (documents // len(block))))
    one = scorer().score(ppl.read(folder / "rows.jsonl"), out=first)
    totals = SavedTotals.read(first)
    for number in range(runs):
        copy = copies / f"{number:04}"
        shutil.copytree(first, copy, copy_function=lambda old, new: Path(new).hardlink_to(old))
        (copy / TOTALS).unlink()
        record = json.loads(json.dumps(totals.record).replace("rows.jsonl", f"{number}.jsonl"))
        SavedTotals(record, totals.rows).write(copy, copy, json.loads((copy / RESULT).read_bytes()))
    entry = Entry(names.MERGING, f"Runs of {documents:,} documents", contender)

    def merge() -> dict[str, Any]:
        shutil.rmtree(out, ignore_errors=True)
        return run_ppl(entry.facts, "merge", copies / "*", f"--out={out}")

    def check(result: dict[str, Any]) -> None:
        assert (result["nll"], result["tokens"]) == (pytest.approx(runs * one.nll), runs * one.tokens)
        indices = pq.read_table(out / "documents.parquet", columns=["index"])["index"]
        assert np.array_equal(indices, np.arange(runs * documents))

    bench(entry, merge, check, whole_job=True)
