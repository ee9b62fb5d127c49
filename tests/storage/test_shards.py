"""A large file is a shard, whose saved work counts from its own start."""

import hashlib
import json

import pyarrow.parquet as pq
import pytest

import ppl
from ppl.core.signature import signature_fields
from ppl.inputs import corpus
from ppl.inputs.documents import Document
from tests import tiny
from tests.scoring.test_processes import in_processes
from tests.storage.corpus import TEXTS, assert_whole, interrupted, scorer, watched
from tests.storage.test_released_formats import as_format_2

FILES = {"a": TEXTS[:90], "b": TEXTS[90:160], "c": TEXTS[160:]}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "SHARD_BYTES", 1000)
    for name, texts in FILES.items():
        write(tmp_path / "text" / f"{name}.jsonl", texts)
    return tmp_path / "text"


def write(path, texts):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"text": text, "kind": len(text) % 2}) + "\n" for text in texts))


def test_small_files_are_gathered_and_a_file_that_is_added_moves_no_earlier_shard():
    big, sizes = (
        corpus.SHARD_BYTES,
        [1, 0, corpus.SHARD_BYTES, 0, corpus.SHARD_BYTES // 2, corpus.SHARD_BYTES // 2, 5],
    )
    assert corpus.shards_of(sizes) == [0, 2, 3, 6]
    assert corpus.shards_of([*sizes, big]) == [0, 2, 3, 6, 7]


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
        with pytest.raises(ppl.PplError, match="another text"):
            run()
    write(folder / "a.jsonl", FILES["a"])
    result, rest = watched(run, loads=1)
    assert before + rest == result.tokens
    assert_whole(tmp_path / "run", result.to_dict())
    blocks = pq.read_table(tmp_path / "run" / "blocks.parquet").to_pydict()
    assert blocks["block"] == sorted(set(blocks["block"]))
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


def in_each_process(rank, out, batches):
    corpus.SHARD_BYTES = 1000
    return scorer(distributed=True).score(ppl.read(out.parent / "text"), out=out).to_dict()


def test_two_processes_divide_the_shards(folder, tmp_path):
    for result in in_processes(2, in_each_process, tmp_path):
        assert_whole(tmp_path / "run", result)


def test_work_that_was_saved_as_one_shard_serves_beside_new_shards(folder, tmp_path, monkeypatch):
    source, other = ppl.read(folder, group_by="kind"), tiny.model(1)
    with monkeypatch.context() as patch:
        patch.setattr(corpus, "SHARD_BYTES", 1 << 30)
        patch.setattr(corpus.Tally, "text_digest", corpus.Tally.joined_digest)
        earlier = scorer().score(source, out=tmp_path / "earlier", save_reference=True)
    as_format_2(tmp_path / "earlier")
    assert watched(scorer().score, source, out=tmp_path / "earlier") == (earlier, 0)
    live = ppl.compare(tiny.model(), other, source, tokenizer=tiny.tokenizer())
    assert ppl.compare(tmp_path / "earlier", other, source).kl == pytest.approx(live.kl, rel=1e-5)
    scorer(other).score(source, out=tmp_path / "new")
    saved = ppl.compare_runs(tmp_path / "earlier", tmp_path / "new")
    assert saved.ratio == pytest.approx(live.ratio, rel=1e-5)
    assert saved.ratio_interval == pytest.approx(live.ratio_interval, rel=0.1)
    assert [each.index for each in saved.top_documents] == [each.index for each in live.top_documents]
