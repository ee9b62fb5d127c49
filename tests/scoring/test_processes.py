"""Runs that are shared among processes, over gloo on loopback."""

import json
import os
import signal
from contextlib import ExitStack
from functools import partial

import pytest
import torch

import ppl
from tests import processes, tiny
from tests.analysis.outcomes import assert_same
from tests.storage.corpus import TEXTS, Batches, assert_whole, expected, interrupted, scorer

LONG = tiny.prose(2000)
# Of one size, so that whole chunks go to a process.
EVEN = [[1 + row % 300, 1 + row * 7 % 299, 1 + row * row % 293] for row in range(64 * 63 + 4096 * 4)]


def member(work, rank, size, port, folder):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    batches = Batches()
    try:
        outcome = work(rank, folder / "run", batches)
    except ppl.PplError as error:
        outcome = {"error": str(error)}
    (folder / f"{rank}.json").write_text(json.dumps(outcome | {"scored here": batches.tokens}))


def score_under(batches, scorer, *texts, **outputs):
    with batches:
        return scorer.score(*texts, **outputs).to_dict()


def in_processes(size, work, folder, killed=()):
    """What each process that was not killed made of its work."""
    port = processes.free_port()
    with ExitStack() as stack:
        members = [
            stack.enter_context(processes.child(member, work, rank, size, port, folder))
            for rank in range(size)
        ]
        codes = [processes.exit_code(process) for process in members]
    assert codes == [-signal.SIGKILL * (rank in killed) for rank in range(size)]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size) if rank not in killed]


def the_corpus(rank, out, batches):
    return score_under(batches, scorer(distributed=True, batch_tokens=500), TEXTS, out=out)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_any_number_of_processes_gives_the_same_rows_and_nothing_counts_twice(tmp_path, size):
    results = in_processes(size, the_corpus, tmp_path)
    for result in results:
        assert_whole(tmp_path / "run", result)
    shares = [result["scored here"] for result in results]
    assert sum(shares) == results[0]["tokens"] < 1.3 * size * min(shares)


def one_document(rank, out, batches):
    return score_under(batches, scorer(distributed=True), LONG)


def test_one_document_spreads(tmp_path):
    nll, tokens = tiny.plain_sliding(tiny.model(), tiny.tokenizer()(LONG).input_ids, 64, 32)
    for result in in_processes(2, one_document, tmp_path):
        assert (result["nll"], result["tokens"]) == (pytest.approx(nll, rel=1e-6), tokens)
        assert result["scored here"] == pytest.approx(tokens / 2, abs=64)


def even_chunks(rank, out, batches):
    return score_under(batches, ppl.Scorer(tiny.model(), distributed=True), EVEN, out=out)


def test_units_of_one_size_give_the_figures_of_one_process(tmp_path):
    alone = ppl.perplexity(tiny.model(), EVEN)
    results = in_processes(2, even_chunks, tmp_path)
    assert sum(result["scored here"] for result in results) == 2 * len(EVEN)
    for result in results:
        assert [result["nll"], *result["interval"]] == pytest.approx([alone.nll, *alone.interval], rel=1e-6)
        assert (result["documents"], result["unscored_tokens"]) == (len(EVEN), len(EVEN))


def by_document(rank, out, batches):
    return {"rows": [(row.nll, row.tokens) for row in scorer(distributed=True).documents(TEXTS)]}


def test_every_process_gets_every_document_in_order(tmp_path):
    for result in in_processes(2, by_document, tmp_path):
        assert result["rows"] == [[pytest.approx(nll, rel=1e-5), tokens] for nll, tokens in expected()]


def dying(victim, rank, out, batches):
    batches.before = lambda done: rank == victim and done == 6 and os.kill(os.getpid(), signal.SIGKILL)
    return score_under(batches, scorer(distributed=True, batch_tokens=300), TEXTS, out=out)


@pytest.mark.parametrize("victim", [0, 2])
def test_when_one_dies_the_others_stop_and_fewer_can_resume(tmp_path, victim):
    for survivor in in_processes(3, partial(dying, victim), tmp_path, killed=[victim]):
        assert "Another process of this run has stopped" in survivor["error"]
    results = in_processes(2, the_corpus, tmp_path)
    assert_whole(tmp_path / "run", results[0])
    assert sum(result["scored here"] for result in results) < results[0]["tokens"]


def test_more_processes_can_resume_the_run_of_one(tmp_path):
    before = interrupted(partial(scorer(batch_tokens=500).score, TEXTS, out=tmp_path / "run"), 14)
    results = in_processes(3, the_corpus, tmp_path)
    assert_whole(tmp_path / "run", results[0])
    assert before + sum(result["scored here"] for result in results) == results[0]["tokens"]


def a_shard_each(rank, out, batches):
    return scorer(distributed=True).score(TEXTS[rank * 30 : rank * 200 + 30]).to_dict()


def test_processes_with_different_texts_are_refused(tmp_path):
    assert all("different texts" in result["error"] for result in in_processes(2, a_shard_each, tmp_path))


def a_model_each(rank, out, batches):
    return scorer(tiny.model(seed=rank), distributed=True).score(TEXTS, out=out).to_dict()


def test_processes_with_different_models_cannot_share_a_folder(tmp_path):
    for result in in_processes(2, a_model_each, tmp_path):
        assert "its weights differ" in result["error"]


def unasked(rank, out, batches):
    torch.distributed.init_process_group("gloo")
    return scorer().score(TEXTS[1 + rank]).to_dict()


def test_work_is_shared_only_when_asked(tmp_path):
    results = in_processes(2, unasked, tmp_path)
    assert [result["tokens"] for result in results] == [tokens for _, tokens in expected()[1:3]]


def test_sharing_without_processes_is_refused():
    with pytest.raises(ppl.PplError, match="torchrun"):
        scorer(distributed=True).score(TEXTS)


def a_comparison(rank, out, batches):
    models = tiny.model(), tiny.model(seed=1)
    shared = {"distributed": out is not None, "out": out, "html": out and out.with_name("page.html")}
    return ppl.compare(*models, TEXTS, tokenizer=tiny.tokenizer(), **shared).to_dict()


def test_a_shared_comparison_gives_the_figures_of_one_process(tmp_path):
    alone = a_comparison(0, None, None)
    for result in in_processes(2, a_comparison, tmp_path):
        for name in ("ratio", "ratio_interval", "kl", "top1_agreement"):
            assert result[name] == pytest.approx(alone[name], rel=1e-5)
        assert [gap["index"] for gap in result["top_documents"]] == [
            gap["index"] for gap in alone["top_documents"]
        ]
    assert alone["verdict"] in (tmp_path / "page.html").read_text().replace("&#39;", "'")


def broken_down(rank, out, batches):
    source = ppl.read(out.parent / "rows.jsonl", group_by="kind")
    return score_under(batches, scorer(distributed=True), source, out=out, by_position=True)


def test_processes_that_share_units_and_windows_give_the_breakdowns_of_one(tmp_path):
    rows = [{"text": text, "kind": number % 3} for number, text in enumerate([*TEXTS, LONG])]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    alone = scorer().score(ppl.read(tmp_path / "rows.jsonl", group_by="kind"), by_position=True)
    for found in in_processes(2, broken_down, tmp_path):
        assert_same(ppl.Result.from_dict(found), alone)
