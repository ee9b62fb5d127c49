"""Processes that each read only their own files give what one process gives."""

import json
import os
from pathlib import Path

import pytest
import torch.distributed as dist

import ppl
from ppl.inputs import file_rows
from tests import tiny
from tests.analysis.outcomes import assert_same
from tests.model.reference import body_inputs
from tests.scoring.test_processes import in_processes
from tests.scoring.test_sharing import positions
from tests.storage.corpus import SHORT, scorer
from tests.storage.test_merging import assert_same_folder, read, write, write_files

ITEMS = [
    {"prompt": tiny.prose(8, at), "choices": ["cold", "warm", "river"], "answer": at % 3} for at in range(60)
]


def every_job(name, distributed):
    own, models = scorer(distributed=distributed), (tiny.model(), tiny.model(1))
    shared = {"tokenizer": tiny.tokenizer(), "distributed": distributed}
    own.score(read(*sorted(Path("text").iterdir())[2:]), out=name)
    own.score(read(), out=f"{name}-reference", save_reference=True)
    for job in range(2):
        own.score(read(shard=(job, 2)), out=f"{name}-jobs/{job}")
    return {
        "grown": own.score(read(), out=name).to_dict(),
        "compared": ppl.compare(*models, read(), html=f"{name}.html", **shared).to_dict(),
        "against a reference": ppl.compare(f"{name}-reference", models[1], read(), **shared).to_dict(),
        "ranked": [
            it.kl for it in ppl.leaderboard(models, read(), out=f"{name}-board", **shared).comparisons
        ],
        "documents": [[row.index, row.tokens, row.nll] for row in own.documents(read())],
        "words": [
            [it.document, it.start, it.end, it.logprob]
            for it in own.words(read(*sorted(Path("text").glob("[01][0-4]*"))))
        ],
        "items": [[it.index, *it.logprobs] for it in own.choose(ppl.read("items", choices=True)).items],
    }


def in_each_process(rank, out, batches):
    os.chdir(out.parent)
    found = every_job("shared", distributed=True)
    source, own, opened, gathers = ppl.read("text", skip_bad_rows=True), scorer(distributed=True), [], []
    with pytest.MonkeyPatch.context() as patch:
        for module, name, calls in [(file_rows, "read_file", opened), (dist, "all_gather_object", gathers)]:
            function = getattr(module, name)
            patch.setattr(module, name, lambda *a, f=function, c=calls, **k: c.append(a[0]) or f(*a, **k))
        list(own.documents(source))
    return found | {"opened": [file.name for file in opened], "gathers": len(gathers)}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own-files")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_files(12)
        Path("items").mkdir()
        for name, items in {"a": ITEMS[:5], "b": ITEMS[5:]}.items():
            Path(f"items/{name}.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
        # Too long for one process, so it is divided by window.
        write("05", [SHORT[1], tiny.prose(2500), SHORT[2]])
        yield (
            json.loads(json.dumps(every_job("alone", distributed=False))),
            in_processes(3, in_each_process, folder),
        )


def test_results_and_folders_are_those_of_one_process(outcomes):
    alone, shared = outcomes
    for found in shared:
        assert_same(ppl.Result.from_dict(found["grown"]), ppl.Result.from_dict(alone["grown"]))
        assert found["ranked"] == pytest.approx(alone["ranked"], rel=1e-4)
        for name in ("compared", "against a reference"):
            assert_same(ppl.Comparison.from_dict(found[name]), ppl.Comparison.from_dict(alone[name]))
    assert_same(ppl.merge_runs("shared-jobs/*", out="merged"), ppl.Result.from_dict(alone["grown"]))
    for name in ("shared", "shared-reference", "merged"):
        assert_same_folder(name, "alone")


@pytest.mark.parametrize("name", ["documents", "words", "items"])
def test_every_process_gets_every_row_in_order(outcomes, name):
    alone, shared = outcomes
    for found in shared:
        assert found[name] == [pytest.approx(row, rel=1e-4, abs=1e-5) for row in alone[name]]


def test_only_the_large_file_is_opened_by_several_and_nothing_is_gathered_by_the_file(outcomes):
    opened = [name for found in outcomes[1] for name in found["opened"]]
    assert len(set(opened)) == 12
    assert {name for name in opened if opened.count(name) > 1} == {"text/05.jsonl"}
    # What all were given, the ledgers, the sums, the rows, and the farewell.
    assert [found["gathers"] for found in outcomes[1]] == [5] * 3


def test_each_of_four_jobs_reads_about_its_share_of_the_positions_of_items(tmp_path):
    def count_positions(shard):
        model = tiny.model(context=128)
        own, source = scorer(model), ppl.read(tmp_path / "items.jsonl", choices=True, shard=shard)
        own.choose(source)
        with body_inputs(model) as shapes:
            count = len(own.choose(source).items)
        return count, positions(shapes)

    items = [item | {"prompt": tiny.prose(30, at)} for at, item in enumerate(ITEMS)]
    (tmp_path / "items.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    counts, read_by_job = zip(*(count_positions((job, 4)) for job in range(4)), strict=True)
    assert sum(counts) == len(items)
    assert max(read_by_job) <= 1.2 * count_positions(None)[1] / 4
