"""Jobs that divide an input, and files that are added later, end in the folder that one run would have written."""

import json
import math
import random
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from scipy.stats import t as student

import ppl
from ppl.api import merging
from ppl.core import intervals
from ppl.inputs import file_rows, shards, token_streams
from ppl.storage import merging as tables
from ppl.storage.saved_totals import SavedTotals
from tests import tiny
from tests.analysis.outcomes import assert_same
from tests.storage.corpus import SHORT, contents, interrupted, scorer, watched

SCORER = cache(scorer)
EVERYTHING = {"by_position": True, "save_tokens": True}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Loaded now, so that their self-checks do not count as scored tokens.
    SCORER(), SCORER(batch_tokens=200)


def write(name, texts):
    Path("text").mkdir(exist_ok=True)
    rows = (json.dumps({"text": text, "kind": len(text) % 3}) if text is not None else "{" for text in texts)
    Path("text", f"{name}.jsonl").write_text("".join(row + "\n" for row in rows))


def write_files(count, seed=0):
    generator = random.Random(seed)
    for number in range(count):
        write(
            f"{number:02}",
            [SHORT[1], *generator.sample([*SHORT, *[None] * 20], generator.randint(0, 120 // count))],
        )


def read(*paths, **options):
    return ppl.read(*paths or ["text"], group_by="kind", skip_bad_rows=True, **options)


def run_jobs(count, **outputs):
    return [SCORER().score(read(shard=(at, count)), out=f"jobs/{at}", **outputs) for at in range(count)]


def assert_same_folder(found, expected):
    for path in Path(expected).glob("[dbt]*s.parquet"):
        if path.name != "totals.parquet":
            ours, theirs = pq.read_table(Path(found, path.name)), pq.read_table(path)
            assert ours.schema.equals(theirs.schema)
            pd.testing.assert_frame_equal(ours.to_pandas(), theirs.to_pandas(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("files", "jobs"), [(9, 3), (2, 5), (1, 3)])
def test_merged_jobs_are_one_run(files, jobs, monkeypatch):
    # So that these few rows are sorted in many pieces, and that these short files' blocks merge into slots.
    for module, name, value in [
        (tables, "_PIECE_ROWS", 7),
        (tables, "_SORTED_ROWS", 30),
        (intervals, "_SLOTS", 8),
    ]:
        monkeypatch.setattr(module, name, value)
    write_files(files, seed=jobs)
    write("01", [*SHORT[1:20], tiny.prose(3000), "<|endoftext|> is text here"])
    if files == 1:
        Path("text/00.jsonl").unlink()
    alone = SCORER().score(read(), out="alone", **EVERYTHING)
    parts, scored = watched(run_jobs, jobs, **EVERYTHING)
    assert scored == alone.tokens == sum(part.tokens for part in parts)
    assert max(part.tokens for part in parts) < 1.3 * scored / jobs
    assert sum(part.documents for part in parts) == alone.documents
    assert alone.signature not in [part.signature for part in parts]
    shutil.move("text", "away")
    merged = ppl.merge_runs(sorted(Path("jobs").iterdir(), reverse=True), out="merged")
    assert_same(merged, alone)
    assert merged.warnings == alone.warnings != ()
    assert_same_folder("merged", "alone")
    shutil.move("away", "text")
    assert watched(SCORER().score, read(), out="merged", **EVERYTHING) == (merged, 0)
    for run in ("alone", "merged"):
        ppl.filter_rows(run, "text", keep="20:80", out=f"kept-{run}")
    assert list(contents(Path("kept-merged")).values()) == list(contents(Path("kept-alone")).values())


def test_the_interval_of_several_files_follows_from_each_tokens_place_in_its_file():
    write_files(4)
    result = SCORER().score(read(), out="run", save_tokens=True)
    rows = pq.read_table("run/tokens.parquet").to_pandas()
    starts, before = [], 0
    for path in sorted(Path("text").iterdir()):
        sizes = [
            0 if line == "{" else len(json.loads(line)["text"].encode())
            for line in path.read_text().splitlines()
        ]
        starts += (before // 1024 * 1024 + np.cumsum([0, *sizes[:-1]])).tolist()
        before += sum(sizes)
    blocks = rows.groupby((np.array(starts)[rows["index"]] + rows["offset"]) // 1024)["logprob"].agg(
        ["sum", "size"]
    )
    assert 5 <= len(blocks) < 36
    nll, tokens = np.add.reduceat(blocks.to_numpy(), np.arange(5) * len(blocks) // 5).T * [[-1], [1]]
    mean = nll.sum() / tokens.sum()
    margin = student.ppf(0.975, 4) * math.sqrt(5 / 4 * np.square(nll - mean * tokens).sum()) / tokens.sum()
    assert result.interval == pytest.approx(np.exp([mean - margin, mean + margin]))


def test_a_job_opens_only_its_own_files(monkeypatch):
    write_files(24)
    opened, read_file = [], file_rows.read_file
    sources = [ppl.read("text", skip_bad_rows=True, shard=(at, 3)) for at in range(3)]
    monkeypatch.setattr(
        file_rows, "read_file", lambda file, *rest: opened.append(file.name) or read_file(file, *rest)
    )
    for source in sources:
        SCORER().score(source)
    assert sorted(opened) == sorted(map(str, Path("text").iterdir()))


def test_jobs_divide_a_stream_of_token_ids(monkeypatch):
    monkeypatch.setattr(token_streams, "PIECE_TOKENS", 700)
    np.save("ids.npy", np.random.default_rng(0).integers(320, size=2000, dtype=np.uint16))
    for job in range(5):
        assert 300 < SCORER().score(ppl.read("ids.npy", shard=(job, 5)), out=f"jobs/{job}").tokens < 600
    merged = ppl.merge_runs("jobs/*", out="merged")
    assert_same(merged, SCORER().score(ppl.read("ids.npy"), out="alone"))
    assert (merged.nll, merged.tokens) == pytest.approx(
        tiny.plain_sliding(tiny.model(), np.load("ids.npy").tolist(), 64, 32)
    )
    assert_same_folder("merged", "alone")


def test_metrics_are_of_whole_documents_in_merged_and_grown_runs():
    write("00", [*SHORT[1:9], tiny.prose(600)])
    metrics = {"metrics": ["min-k++", "zlib"]}
    run_jobs(3, **metrics)
    ppl.merge_runs("jobs/*", out="run")
    write("01", SHORT[9:12])
    with pytest.raises(ppl.PplError, match="another `metric`"):
        SCORER().score(read(), out="run", metrics=["zlib"])
    for name in ("run", "alone"):
        SCORER().score(read(), out=name, **metrics)
    assert_same_folder("run", "alone")


def test_a_job_with_nothing_to_score_still_merges():
    write("00", SHORT[1:3])
    assert 0 in [part.tokens for part in run_jobs(6, html="page.html")]
    assert_same(ppl.merge_runs("jobs/*", out="merged"), SCORER().score(read()))


def test_a_job_resumes_and_keeps_its_folder_to_itself():
    write_files(1)
    before = interrupted(lambda: SCORER(batch_tokens=200).score(read(shard=(1, 2)), out="jobs/1"), after=3)
    with pytest.raises(ppl.PplError, match="not complete"):
        ppl.merge_runs("jobs/*", out="merged")
    for other in ((0, 2), None):
        with pytest.raises(ppl.PplError, match="a run with shard 1/2"):
            SCORER().score(read(shard=other), out="jobs/1")
    _, rest = watched(run_jobs, 2)
    assert 0 < before == ppl.merge_runs("jobs/*", out="merged").tokens - rest
    with pytest.raises(ppl.PplError, match="Merge the jobs"):
        ppl.filter_rows("jobs/0", "text", keep="20:80", out="kept")


def test_a_merge_names_what_is_missing_twice_there_or_different():
    write_files(6)
    run_jobs(3)
    shutil.copytree("jobs/1", "copy")
    scorer(tiny.model(1)).score(read(shard=(2, 3)), out="model")
    SCORER(window=32).score(read(shard=(2, 3)), out="window")
    SCORER().score(read(shard=(2, 3)), out="bins", by_position=True)
    write("00", SHORT)
    SCORER().score(read(shard=(2, 3)), out="changed")
    for last, message in {
        (): "Missing .*: shard 2/3",
        ("jobs/2", "copy"): 'Shard 1/3 is there twice, in "jobs/1" and "copy"',
        ("model",): "its weights differ",
        ("window",): "window 32, not 64",
        ("bins",): "another `by_position`",
        ("changed",): "must have begun with the same files",
    }.items():
        with pytest.raises(ppl.PplError, match=message):
            ppl.merge_runs(["jobs/0", "jobs/1", *last], out="merged")
    with pytest.raises(ppl.PplError, match="holds another run"):
        ppl.merge_runs("jobs/*", out="model")


def test_a_merge_replaces_only_an_earlier_merge_of_its_kind():
    write_files(2)
    run_jobs(2)
    SCORER().score(read(), out="reference", save_reference=True)
    SCORER().score(read(), out="metric", metrics=["zlib"])
    for out in ("reference", "metric"):
        with pytest.raises(ppl.PplError, match="holds another run"):
            ppl.merge_runs("jobs/*", out=out)
    assert ppl.merge_runs("jobs/*", out="merged") == ppl.merge_runs("jobs/*", out="merged")


def test_jobs_that_score_other_turns_of_chats_are_not_merged():
    turns = [{"role": role, "content": "a river"} for role in ("user", "assistant") * 2]
    template = Path("chat.jinja")
    template.write_text(
        "{% for it in messages %}{{ it.role }}: {{ it.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    for job in range(2):
        Path(f"{job}.jsonl").write_text(json.dumps({"messages": turns}))
    for job in range(2):
        source = ppl.read("*.jsonl", chat=True, last_turn=bool(job), shard=(job, 2))
        SCORER(chat_template=template).score(source, out=f"jobs/{job}")
    with pytest.raises(ppl.PplError, match="another chat template or `last_turn`"):
        ppl.merge_runs("jobs/*", out="merged")


def test_a_run_of_several_shards_may_go_on_as_one_stream(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1)
    write_files(3)
    SCORER().score(read(), out="run")
    Path("run/result.json").unlink()
    assert SCORER().score(read(limit=30), out="run") == SCORER().score(read(limit=30))


def test_the_totals_of_half_a_million_files_can_be_read():
    Path("run").mkdir()
    SavedTotals({"files": "a" * 10**8}, list).write(Path("run"), Path("run"), {})
    assert len(SavedTotals.read(Path("run")).record["files"]) == 10**8


def test_runs_on_different_files_merge_in_the_order_given():
    write_files(3)
    SCORER().score(read("text/00.jsonl"), out="a")
    SCORER().score(read("text/01.jsonl", "text/02.jsonl"), out="b")
    SCORER().score(read("text/02.jsonl"), out="c")
    assert_same(ppl.merge_runs(["a", "b"], out="merged"), SCORER().score(read()))
    with pytest.raises(ppl.PplError, match=r"02\.jsonl is there twice"):
        ppl.merge_runs(["b", "c"], out="twice")
    write("00", SHORT[1:9])
    SCORER().score(read("text/00.jsonl"), out="changed")
    Path("one.txt").write_text(SHORT[1])
    for name, path in {"relative": "one.txt", "absolute": Path("one.txt").absolute()}.items():
        SCORER().score(ppl.read(path), out=name)
    for pair in (["a", "changed"], ["relative", "absolute"]):
        with pytest.raises(ppl.PplError, match="is there twice"):
            ppl.merge_runs(pair, out="twice")


@pytest.mark.parametrize("was_broken_off", [False, True])
def test_more_files_are_scored_alone_wherever_they_sort(was_broken_off):
    def run():
        return SCORER(batch_tokens=200).score(read(), out="run", **EVERYTHING)

    write_files(3)
    before = interrupted(run, after=3) if was_broken_off else run().tokens
    write("005", SHORT[5:40])
    write("9", [])
    before += interrupted(run, after=2)
    write("0", SHORT[40:50])
    grown, rest = watched(run)
    assert before + rest == grown.tokens
    assert_same(grown, SCORER().score(read(), out="alone", **EVERYTHING))
    assert_same_folder("run", "alone")
    assert {path.name for path in Path("run").iterdir()} == {path.name for path in Path("alone").iterdir()}


def test_a_changed_or_missing_file_is_refused_by_name_and_nothing_is_lost():
    write_files(3)
    SCORER().score(read(), out="run")
    saved, text = contents(Path("run")), Path("text/01.jsonl").read_text()
    Path("text/01.jsonl").write_text(text.replace("e", "a", 2).replace("taxt", "text"))
    for more in ("", "8", "9"):
        if more:
            write(more, SHORT[5:9])
        if more == "9":
            Path("text/01.jsonl").unlink()
        with pytest.raises(ppl.PplError, match=r"01\.jsonl is (not as it was|no longer among)"):
            SCORER().score(read(), out="run")
    Path("text/01.jsonl").write_text(text)
    with pytest.raises(ppl.PplError, match="fewer files, with another `by_position`"):
        SCORER().score(read(), out="run", by_position=True)
    with pytest.raises(ppl.PplError, match="fewer files, with other input options"):
        SCORER().score(read(field="text"), out="run")
    assert contents(Path("run")) == saved
    shutil.move("text", "moved")
    assert_same(SCORER().score(read("moved"), out="run"), SCORER().score(read("moved")))


def test_a_growth_that_is_killed_between_two_renames_is_finished_by_the_next(monkeypatch):
    def move_one(folder):
        (folder / ".merged/documents.parquet").replace(folder / "documents.parquet")
        raise KeyboardInterrupt

    write_files(2)
    SCORER().score(read(), out="run")
    write("9", SHORT[5:9])
    with monkeypatch.context() as patch:
        patch.setattr(merging, "_move_draft", move_one)
        with pytest.raises(KeyboardInterrupt):
            SCORER().score(read(), out="run")
    grown, scored = watched(SCORER().score, read(), out="run")
    assert scored == 0
    assert_same(grown, SCORER().score(read()))
    write("99", SHORT[9:12])
    assert_same(SCORER().score(read(), out="run"), SCORER().score(read()))


def test_what_cannot_be_merged_is_refused_before_it_is_scored():
    write_files(2)
    with pytest.raises(ppl.PplError, match="cannot be merged"):
        ppl.compare(tiny.model(), tiny.model(1), read(shard=(0, 2)), tokenizer=tiny.tokenizer())
    with pytest.raises(ppl.PplError, match="take the whole input"):
        SCORER().score(read(shard=(0, 2)), out="run", save_reference=True)
    with pytest.raises(ppl.PplError, match="counts from 0"):
        read(shard=(2, 2))
