"""What holds of the file, with no browser: its path, its size, and that it does not depend on how a run is split."""

import pickle
import re
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import ppl
from ppl.analysis.documents import DocumentBuffer, DocumentTable
from ppl.inputs.chunks import Chunk
from ppl.inputs.documents import Document
from ppl.pipeline import evaluate, start_jobs
from ppl.report.html.notes import RunNotes
from ppl.report.html.page import Page
from ppl.scoring.token_table import STATISTICS, TokenTable
from tests import tiny
from tests.model.reference import Recorder


def never_read():
    raise AssertionError("the run began")
    yield


@pytest.mark.parametrize("name", ["missing/page.html", "", "file/page.html", "x" * 300, "nul\0"])
def test_a_path_that_cannot_be_written_is_refused_before_the_run(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(ppl.PplError, match="The page cannot be written"):
        ppl.perplexity(tiny.model(), never_read(), html=tmp_path / name)


def test_a_run_that_fails_leaves_the_path_as_it_was(tmp_path):
    ppl.perplexity(tiny.model(), [[5, 6]], html=tmp_path / "old.html")
    old = (tmp_path / "old.html").read_bytes()
    for name in ("old.html", "new.html"):
        with pytest.raises(ppl.PplError, match="nothing to score"):
            ppl.perplexity(tiny.model(), [], html=tmp_path / name)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("old.html", old)]


def test_a_page_replaces_an_old_page_of_any_name_but_no_other_file(tmp_path):
    (tmp_path / "a.jsonl").write_text('"the river"')
    with pytest.raises(ppl.PplError, match="the page would overwrite it"):
        ppl.perplexity(tiny.model(), never_read(), html=tmp_path / "a.jsonl")
    assert (tmp_path / "a.jsonl").read_text() == '"the river"'
    for token in (123, 234):
        ppl.perplexity(tiny.model(), [[5, token]], html=tmp_path / "report")
        assert f"⟨{token}⟩" in (tmp_path / "report").read_text("utf-8")


def test_huge_tokens_and_ids_are_cut_short(tmp_path):
    tokenizer, huge = tiny.tokenizer(300), "<&>" * 10_000
    tokenizer.add_tokens([huge])
    (tmp_path / "rows.jsonl").write_text(f'{{"text": "a{huge * 5}", "id": "{huge * 40}"}}\n' * 10)
    rows, path = ppl.read(tmp_path / "rows.jsonl", id_field="id"), tmp_path / "page.html"
    ppl.compare(tiny.model(0), tiny.model(1), rows, tokenizer=tokenizer, html=path)
    assert "&lt;&amp;&gt;" in path.read_text()
    assert path.stat().st_size < 500_000


def test_a_short_text_of_very_many_tokens_stays_under_5_mb(tmp_path):
    path = tmp_path / "page.html"
    ppl.compare(tiny.model(0), tiny.model(1), "🦊" * 12_000, tokenizer=tiny.tokenizer(), stride=64, html=path)
    assert "The most telling passages" in path.read_text()
    assert path.stat().st_size < 5_000_000


@pytest.mark.parametrize("models", [1, 2])
def test_the_pages_memory_does_not_grow_with_the_corpus(models):
    notes, random, count = RunNotes(models, True, None), np.random.default_rng(0), 20_000
    at, sizes = np.arange(count), []
    for number in range(30):
        chunk = Chunk(number, [Document(number, "text", b"word" * count)], 4 * count * number, 4 * count, "")
        columns = {"window": at // 500, "document": at * 0 + number, "position": at, "offset": 4 * at}
        columns |= {"bytes": at * 0 + 4, "context": at % 500 + 1, "token": at % 7, "window_offset": 0 * at}
        each = at.repeat(models).reshape(count, models)
        notes.update(
            chunk,
            TokenTable(columns | {"nll": random.exponential(3, each.shape), "rank": each, "argmax": each}),
        )
        sizes.append(len(pickle.dumps(notes)))
    assert max(sizes) < min(1.1 * sizes[0], 300_000)


def replayed(recorders, documents, notes, processes, random):
    """The windows are dealt at random to processes, whose notes are then pickled and merged."""
    first, *others = by_process = [pickle.loads(pickle.dumps(notes)) for _ in range(processes)]
    for run, recorder in enumerate(recorders):
        for at in random.permutation(len(recorder.updates)):
            chunk, tokens = recorder.updates[at]
            owners = random.integers(processes, size=tokens["window"].max() + 1)[tokens["window"]]
            for owner in np.unique(owners):
                for accumulator in by_process[owner].accumulators(run):
                    accumulator.update(chunk, tokens.take(owners == owner))
    for each in by_process:
        each.add_documents(documents)
    for other, run in product(others, range(len(recorders))):
        for ours, theirs in zip(first.accumulators(run), other.accumulators(run), strict=True):
            ours.merge(pickle.loads(pickle.dumps(theirs)))
    return first


@pytest.mark.parametrize("words", [200, 13_000], ids=["whole", "passages"])
@pytest.mark.parametrize("kind", ["alone", "pair", "two tokenizers"])
def test_the_page_is_the_same_however_the_rows_are_shared_out(tmp_path, monkeypatch, kind, words):
    monkeypatch.setattr("ppl.report.html.notes.SAMPLED_PASSAGES", 20)
    base, other = (
        ppl.Scorer(model, tokenizer, bos="window", stride=64).run
        for model, tokenizer in ((tiny.model(0), tiny.tokenizer()), (tiny.model(1), tiny.tokenizer(280)))
    )
    pair = replace(base, models=[*base.models, *other.models])
    runs = {"alone": [base], "pair": [pair], "two tokenizers": [base, other]}[kind]
    path, random, recorders = (
        tmp_path / "page.html",
        np.random.default_rng(0),
        [Recorder(STATISTICS) for _ in runs],
    )
    corpus = base.corpus([tiny.prose(100, 1), tiny.prose(40, 2), tiny.prose(words)])
    with start_jobs(corpus, runs) as jobs:
        streams = (
            evaluate(job, [it], DocumentBuffer(len(job.run.models)))
            for job, it in zip(jobs, recorders, strict=True)
        )
        (documents,) = map(DocumentTable.side_by_side, zip(*streams, strict=True))
    results = [job.totals.result(model) for job in jobs for model in range(len(job.run.models))]

    pages = []
    for processes in (1, 3):
        page = Page(path, runs)
        page.notes = replayed(recorders, documents, page.notes, processes, random)
        page.write(
            results[0]
            if kind == "alone"
            else ppl.Comparison(*results, None, "token" if kind == "pair" else "byte")
        )
        pages.append(path.read_text())
    assert pages[0].splitlines() == pages[1].splitlines()
    assert len(re.findall('data-tip="', pages[0])) > 100
    assert ("random sample" in pages[0]) == (kind == "two tokenizers" and words > 200)
