"""What holds of the file, with no browser: its path, its size, and that it does not depend on how a run is split."""

import pickle
import re
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import ppl
from ppl.analysis.documents import DocumentBuffer, DocumentTable
from ppl.analysis.gaps import DocumentGaps
from ppl.inputs.corpus import Chunk
from ppl.inputs.documents import Document, Origin, Place
from ppl.pipeline import evaluate, start_jobs
from ppl.report.html.notes import PageNotes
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
    run = ppl.Scorer(tiny.model(), tiny.tokenizer()).run
    notes, random, count = (
        PageNotes([replace(run, models=[*run.models] * models)]),
        np.random.default_rng(0),
        20_000,
    )
    at, sizes = np.arange(count), []
    for number in range(30):
        documents = [Document(40 * number + index, "text", b"word" * 500) for index in range(40)]
        columns = {"window": at // 500, "document": 40 * number + at // 500, "position": at % 500}
        columns |= {"offset": at % 500 * 4, "bytes": at * 0 + 4, "context": at % 500 + 1, "token": at % 7}
        each = at.repeat(models).reshape(count, models)
        nll = random.exponential(3, each.shape)
        tokens = TokenTable(columns | {"window_offset": 0 * at, "nll": nll, "rank": each, "argmax": each})
        for accumulator in notes.accumulators(0):
            accumulator.update(Chunk(number, documents, 0, 4 * count, ""), tokens)
        notes.add_documents(
            DocumentTable(documents, nll.reshape(40, 500, -1).sum(1), np.full((40, models), 500))
        )
        sizes.append(len(pickle.dumps(notes.accumulators(0))))
    assert max(sizes[10:]) < min(1.1 * max(sizes[:10]), 500_000)


def spread_out(index):
    """An index as several processes give them: in order, but too large for a float to tell from the next."""
    return 2**60 + index


def replay(recorders, table, by_process, random, renumber):
    """Deal out windows and documents at random, each on its own, and merge all notes into the first."""
    documents = [
        replace(it, index=renumber(it.index), origin=Origin(Place("rows.jsonl", it.index + 1)))
        for it in table.documents
    ]
    for run, recorder in enumerate(recorders):
        for at in random.permutation(len(recorder.updates)):
            chunk, tokens = recorder.updates[at]
            chunk = replace(chunk, documents=documents, start=0)
            tokens = TokenTable(tokens.columns | {"document": renumber(tokens["document"])})
            owners = random.integers(len(by_process), size=tokens["window"].max() + 1)[tokens["window"]]
            for owner in np.unique(owners):
                for accumulator in by_process[owner].accumulators(run):
                    accumulator.update(chunk, tokens.take(owners == owner))
    for own in np.array_split(random.permutation(len(documents)), 7):
        part = DocumentTable([documents[at] for at in own], table.nll[own], table.tokens[own])
        by_process[random.integers(len(by_process))].add_documents(part)
    for other, run in product(by_process[1:], range(len(recorders))):
        for ours, theirs in zip(by_process[0].accumulators(run), other.accumulators(run), strict=True):
            ours.merge(pickle.loads(pickle.dumps(theirs)))


@pytest.mark.parametrize("is_shared", [False, True], ids=["own documents", "all see all"])
def test_the_largest_gaps_of_documents_merge(is_shared):
    nll = np.random.default_rng(0).exponential(3, (60, 2))
    by_process = [DocumentGaps() for _ in range(3)]
    for rank, gaps in enumerate(by_process):
        own = np.arange(60) if is_shared else np.arange(rank, 60, 3)[::-1]
        gaps.add_table(
            DocumentTable([Document(spread_out(int(at)), "text") for at in own], nll[own], nll[own])
        )
    for other in by_process[1:]:
        by_process[0].merge(pickle.loads(pickle.dumps(other)))
    expected = spread_out(np.argsort(nll[:, 0] - nll[:, 1])[:10]).tolist()
    assert [gap.index for gap in by_process[0].toward(1.0)] == expected


@pytest.mark.parametrize("words", [200, 1500], ids=["whole", "passages"])
@pytest.mark.parametrize("kind", ["alone", "pair", "two tokenizers"])
def test_the_page_is_the_same_however_the_rows_are_shared_out(tmp_path, monkeypatch, kind, words):
    monkeypatch.setattr("ppl.report.html.notes.SAMPLED_PASSAGES", 20)
    monkeypatch.setattr("ppl.report.html.documents.WHOLE_BYTES", 6000)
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
    corpus = base.corpus(
        [tiny.prose(100, 1), tiny.prose(words), *(tiny.prose(2 + at % 20, at) for at in range(40))]
    )
    with start_jobs(corpus, runs) as jobs:
        streams = (
            evaluate(job, [it], DocumentBuffer(len(job.run.models)))
            for job, it in zip(jobs, recorders, strict=True)
        )
        (documents,) = map(DocumentTable.side_by_side, zip(*streams, strict=True))
    results = [job.totals.result(model) for job in jobs for model in range(len(job.run.models))]

    pages = []
    for processes, renumber in ((1, lambda index: index), (3, spread_out)):
        page = Page(path, runs)
        replay(
            recorders,
            documents,
            [page.notes, *(PageNotes(runs) for _ in range(1, processes))],
            random,
            renumber,
        )
        page.write(
            results[0]
            if kind == "alone"
            else ppl.Comparison(*results, None, "token" if kind == "pair" else "byte")
        )
        pages.append(path.read_text())
    assert pages[0].splitlines() == pages[1].splitlines()
    assert len(re.findall('data-tip="', pages[0])) > 100
    assert ("too long to show whole" in pages[0]) == (words > 200)
    assert pages[0].count('<a href="#document-') >= 10
    assert ("random sample" in pages[0]) == (kind == "two tokenizers" and words > 200)
