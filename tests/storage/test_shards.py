"""A large file is a shard, whose saved work counts from its own start."""

import hashlib
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl
from ppl.core.signature import signature_fields
from ppl.inputs import shards
from ppl.inputs.chunks import Chunk, Shard
from ppl.inputs.documents import Document, Origin
from ppl.scoring.division import divide
from tests import tiny
from tests.analysis.outcomes import assert_same
from tests.storage.corpus import TEXTS, assert_whole, interrupted, scorer, watched

FILES = {"a": TEXTS[:90], "b": TEXTS[90:160], "c": TEXTS[160:]}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1000)
    for name, texts in FILES.items():
        write(tmp_path / "text" / f"{name}.jsonl", texts)
    return tmp_path / "text"


def write(path, texts):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"text": text, "kind": len(text) % 2}) + "\n" for text in texts))


def test_small_files_are_gathered_and_a_file_that_is_added_moves_no_earlier_shard():
    big, sizes = (
        shards.SHARD_BYTES,
        [1, 0, shards.SHARD_BYTES, 0, shards.SHARD_BYTES // 2, shards.SHARD_BYTES // 2, 5],
    )
    assert shards.shards_of(sizes) == [0, 2, 3, 6]
    assert shards.shards_of([*sizes, big]) == [0, 2, 3, 6, 7]


def test_the_digest_of_several_files_is_that_of_their_digests_and_one_file_keeps_its_own(folder):
    def digest(texts):
        return hashlib.sha256(b"".join(Document(0, "text", it.encode()).fingerprint() for it in texts if it))

    def signed(texts):
        return signature_fields(scorer().score(texts).signature)["text"]

    of_digests = hashlib.sha256(b"".join(digest(texts).digest() for texts in FILES.values()))
    assert signed(ppl.read(folder)) == of_digests.hexdigest()[:12]
    assert signed(ppl.read(folder / "a.jsonl")) == signed(FILES["a"]) == digest(FILES["a"]).hexdigest()[:12]


@pytest.mark.parametrize("after", [3, 9])
def test_a_run_of_several_shards_resumes_and_refuses_a_changed_one(folder, tmp_path, after):
    def run():
        return scorer().score(ppl.read(folder), out=tmp_path / "run")

    before = interrupted(run, after, loads=1)
    write(folder / "a.jsonl", FILES["a"][:-1])
    if after > 3:
        with pytest.raises(ppl.PplError, match=r"another text.*a\.jsonl is not as it was"):
            run()
    write(folder / "a.jsonl", FILES["a"])
    result, rest = watched(run, loads=1)
    assert before + rest == result.tokens
    assert_whole(tmp_path / "run", result.to_dict())
    blocks = pq.read_table(tmp_path / "run" / "blocks.parquet").to_pydict()
    keys = list(zip(blocks["file"], blocks["block"], strict=True))
    assert (keys, blocks["block"]) == (sorted(set(keys)), sorted(blocks["block"]))
    assert result.interval == pytest.approx(scorer().score(ppl.read(folder)).interval)


def test_a_shards_parts_do_not_depend_on_what_comes_before_it(folder, tmp_path):
    def last_shards_parts(name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("ppl.storage.folder.shutil.rmtree", lambda *_, **__: None)
            scorer().score(ppl.read(folder), out=tmp_path / name)
        parts = sorted((tmp_path / name / "parts").glob("2????????/0-*"))
        return sorted(
            row for part in parts for row in zip(*pq.read_table(part).to_pydict().values(), strict=True)
        )

    first = last_shards_parts("first")
    write(folder / "a.jsonl", FILES["a"][7:])
    assert last_shards_parts("second") == first != []


def test_the_same_text_in_one_file_and_in_several_is_compared(folder, tmp_path):
    write(tmp_path / "one.jsonl", TEXTS)
    scorer().score(ppl.read(tmp_path / "one.jsonl"), out=tmp_path / "one")
    for job in range(2):
        scorer().score(ppl.read(folder, shard=(job, 2)), out=tmp_path / f"job{job}")
    ppl.merge_runs(tmp_path / "job*", out=tmp_path / "merged")
    # One model on one text: only pairs of sums that are not of the same tokens could widen this.
    assert ppl.compare_runs(tmp_path / "one", tmp_path / "merged").ratio_interval == pytest.approx(
        (1, 1), abs=1e-5
    )
    write(tmp_path / "one.jsonl", [*TEXTS[:-1], TEXTS[-1][::-1]])
    scorer().score(ppl.read(tmp_path / "one.jsonl"), out=tmp_path / "changed")
    with pytest.raises(ppl.PplError, match="differ in text"):
        ppl.compare_runs(tmp_path / "changed", tmp_path / "merged")


def test_a_reference_of_several_shards_gives_the_live_kl(folder, tmp_path):
    source, other = ppl.read(folder, group_by="kind"), tiny.model(1)
    scorer().score(source, out=tmp_path / "reference", save_reference=True)
    live = ppl.compare(tiny.model(), other, source, tokenizer=tiny.tokenizer())
    assert_same(ppl.compare(tmp_path / "reference", other, source), live)
    write(folder / "b.jsonl", FILES["b"][1:])
    with pytest.raises(ppl.PplError, match=r"differs in .*b\.jsonl"):
        ppl.compare(tmp_path / "reference", other, ppl.read(folder))


@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=40), st.integers(1, 12))
def test_each_shard_has_one_whole_team_and_only_large_ones_are_shared(sizes, count):
    by_rank = [shards.assign_shards(dict(enumerate(sizes)), rank, count) for rank in range(count)]
    for shard, size in enumerate(sizes):
        teams = [own[shard] for own in by_rank if shard in own]
        assert teams == [shards.Team(teams[0].weights, place) for place in range(len(teams[0].weights))]
        if len(sizes) >= count and 0 < size < sum(sizes) / count:
            assert len(teams) == 1


@pytest.mark.parametrize(("files", "count"), [(64, 8), (10_000, 1000), (3, 8), (1, 5)])
def test_no_process_gets_much_more_than_its_share(files, count):
    sizes = np.random.default_rng(0).lognormal(8, 0.7, files).astype(int).tolist()
    starts = shards.shards_of(sizes, count)
    gathered = dict(enumerate(np.add.reduceat(sizes, starts).tolist()))
    for rank in range(0, count, 1 + count // 10):
        teams = shards.assign_shards(gathered, rank, count)
        assert sum(gathered[at] * team.fraction for at, team in teams.items()) < 1.2 * sum(sizes) / count


@given(st.integers(2, 20), st.integers(1, 60), st.randoms(use_true_random=True))
def test_a_team_scores_each_byte_of_a_shared_shard_once_and_holds_few_chunks(count, chunks, generator):
    def read(place):
        shard = Shard(ranks=shards.Team([1] * count, place))
        for number, size in enumerate(sizes):
            drawn.append(number)
            rows = [Document(at, "text", b"a" * size, origin=Origin(row=at)) for at in range(4)]
            yield Chunk(number, rows, "", None, {}, {}, shard)

    sizes, found = [generator.randint(50, 100) for _ in range(chunks)], []
    for place in range(count):
        drawn = []
        for own in divide(read(place), splits_jobs_documents=True):
            assert drawn[-1] - own.chunk.number <= 32
            found.append((own.chunk.number, own.start, own.stop))
    ends = {}
    for number, start, stop in sorted(found):
        assert start == ends.get(number, 0)
        ends[number] = stop
    assert ends == {number: 4 * (size + 1) for number, size in enumerate(sizes)}
