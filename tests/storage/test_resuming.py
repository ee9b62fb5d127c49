"""A run that was broken off goes on, and ends as an unbroken one does."""

import errno
import json
import os
import random
import shutil
import signal
import threading
from functools import partial

import pyarrow.parquet as pq
import pytest
from rich.progress import Progress

import ppl
from tests import processes, tiny
from tests.storage.corpus import TEXTS, Batches, assert_whole, interrupted, scorer, watched


@pytest.mark.parametrize("save_tokens", [False, True])
def test_resuming_with_another_batch_size_scores_only_what_is_missing(tmp_path, save_tokens):
    before = interrupted(
        partial(scorer(batch_tokens=500).score, TEXTS, out=tmp_path, save_tokens=save_tokens), 14
    )
    result, scored = watched(scorer(batch_tokens=1300).score, TEXTS, out=tmp_path, save_tokens=save_tokens)
    assert 0 < before == result.tokens - scored
    assert_whole(tmp_path, result.to_dict())
    unbroken = scorer().score(TEXTS)
    assert (result.signature, result.bytes) == (unbroken.signature, unbroken.bytes)
    assert result.interval == pytest.approx(unbroken.interval, rel=1e-6)


def test_work_inside_one_long_document_is_kept(tmp_path):
    text = tiny.prose(2000)
    before = interrupted(partial(scorer(batch_tokens=200).score, text, out=tmp_path), 5)
    result, scored = watched(scorer().score, text, out=tmp_path)
    nll, tokens = tiny.plain_sliding(tiny.model(), tiny.tokenizer()(text).input_ids, 64, 32)
    assert (result.nll, result.tokens) == (pytest.approx(nll, rel=1e-6), tokens)
    assert 0 < before == tokens - scored


def test_progress_goes_on_from_the_work_that_is_saved(tmp_path, monkeypatch):
    text, shown = tiny.prose(2000), []
    before = interrupted(partial(scorer(batch_tokens=1000).score, text, out=tmp_path), 4)
    monkeypatch.setattr(
        Progress, "update", lambda *_, completed, total, **__: shown.append(completed / total)
    )
    result = scorer().score(text, out=tmp_path)
    assert (shown[0], shown[-1]) == (pytest.approx(before / result.tokens, abs=0.02), pytest.approx(1))


def test_a_complete_run_is_read_back_and_not_scored_again(tmp_path):
    result = scorer().score(TEXTS, out=tmp_path)
    assert watched(scorer().score, TEXTS, out=tmp_path) == (result, 0)


def run_until_killed(folder, seed):
    """Dies a random moment after one of its first few writes has begun, or at one of the merge's."""
    generator, fsync = random.Random(seed), os.fsync
    writes = iter(range(generator.randrange(1, 5), -1000, -1))
    kill = partial(os.kill, os.getpid(), signal.SIGKILL)

    def dying(descriptor):
        if next(writes) == 0:
            if generator.random() < 0.3:
                kill()
            threading.Timer(generator.uniform(0, 0.003), kill).start()
        fsync(descriptor)

    os.fsync = dying
    watched(scorer(batch_tokens=generator.randrange(64, 260)).score, TEXTS, out=folder, save_tokens=True)


def test_twenty_kills_change_no_row(tmp_path):
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"
    for seed in range(20):
        with processes.child(run_until_killed, killed, seed) as process:
            assert processes.exit_code(process) == -signal.SIGKILL
    assert len(list(killed.glob("parts/*/0-*.parquet"))) >= 20
    assert_whole(killed, scorer().score(TEXTS, out=killed, save_tokens=True).to_dict())
    scorer().score(TEXTS, out=unbroken, save_tokens=True)
    for name, columns in [
        ("blocks", ["block", "tokens", "bytes"]),
        ("tokens", ["index", "position", "token"]),
    ]:
        assert pq.read_table(killed / f"{name}.parquet", columns=columns) == pq.read_table(
            unbroken / f"{name}.parquet", columns=columns
        )


def test_a_disk_that_fills_at_any_write_is_a_clear_error_and_the_run_resumes(tmp_path, monkeypatch):
    fsync, score = os.fsync, scorer().score

    def with_room_for(room):
        def filling(descriptor):
            if next(room, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            fsync(descriptor)

        return filling

    room = iter(range(1000))
    monkeypatch.setattr(os, "fsync", with_room_for(room))
    score(TEXTS, out=tmp_path / "unbroken")
    for writes in range(next(room)):
        folder = tmp_path / str(writes)
        monkeypatch.setattr(os, "fsync", with_room_for(iter(range(writes))))
        with pytest.raises(ppl.PplError, match=r"disk is full.*resume"):
            score(TEXTS, out=folder)
        assert not (folder / "result.json").exists()
        monkeypatch.setattr(os, "fsync", fsync)
        assert_whole(folder, score(TEXTS, out=folder).to_dict())


def run_with_small_files(folder, limit):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    with pytest.raises(ppl.PplError, match=r"disk is full or at its limit.*resume"):
        scorer().score(TEXTS, out=folder, save_tokens=True)


def test_a_write_that_the_system_cuts_short_is_a_clear_error_and_the_run_resumes(tmp_path):
    # Too small for the second chunk's part, and then for tokens.parquet alone.
    scorer().score(TEXTS, out=tmp_path / "unbroken", save_tokens=True)
    for limit in (60_000, (tmp_path / "unbroken" / "tokens.parquet").stat().st_size - 1000):
        with processes.child(run_with_small_files, tmp_path / "run", limit) as process:
            assert processes.exit_code(process) == 0
    assert_whole(tmp_path / "run", scorer().score(TEXTS, out=tmp_path / "run", save_tokens=True).to_dict())


def test_damaged_and_doubled_parts_change_no_figure(tmp_path):
    interrupted(partial(scorer(batch_tokens=500).score, TEXTS, out=tmp_path), 14)
    cut, flipped, doubled, *_ = sorted(tmp_path.glob("parts/*/0-*.parquet"))
    cut.write_bytes(cut.read_bytes()[:-20])
    column = pq.read_metadata(flipped).row_group(0).column(pq.read_schema(flipped).names.index("nll"))
    content = bytearray(flipped.read_bytes())
    content[column.data_page_offset - 2] ^= 0x10
    flipped.write_bytes(content)
    doubled.with_stem(f"{doubled.stem} copy").write_bytes(doubled.read_bytes())
    assert_whole(tmp_path, scorer().score(TEXTS, out=tmp_path).to_dict())


def test_parts_left_by_another_run_change_no_figure(tmp_path):
    """Their names differ, so copying a new run over an old one replaces none of them."""
    for seed, batches in ((1, 9), (0, 3)):
        score = scorer(tiny.model(seed), batch_tokens=500).score
        interrupted(partial(score, TEXTS, out=tmp_path / str(seed)), batches)
        shutil.copytree(tmp_path / str(seed), tmp_path / "copy", dirs_exist_ok=True)
    assert_whole(tmp_path / "copy", scorer().score(TEXTS, out=tmp_path / "copy").to_dict())


def test_a_damaged_footer_and_a_stray_folder_change_no_figure(tmp_path):
    interrupted(partial(scorer(batch_tokens=500).score, TEXTS, out=tmp_path), 14)
    shutil.copytree(tmp_path / "parts" / "00000001", tmp_path / "parts" / "00000001 (1)")
    counts = json.loads(pq.read_schema(next(tmp_path.glob("parts/00000000/0-*"))).metadata[b"facts"])
    for path in tmp_path.glob("parts/00000000/0-*"):
        table = pq.read_table(path).replace_schema_metadata({"facts": json.dumps(counts | {"tokens": 1})})
        pq.write_table(table, path, write_page_checksum=True)
    result = scorer().score(TEXTS, out=tmp_path)
    assert_whole(tmp_path, result.to_dict())
    assert result.unscored_tokens == sum(map(bool, TEXTS))


def test_a_damaged_early_part_does_not_make_a_resume_read_ahead(tmp_path):
    rows, read = [[5, 6, 7]] * 3000, []
    with pytest.raises(ppl.PplError, match="Document 3000"):
        scorer().score([*rows, 0.5], out=tmp_path)
    for path in tmp_path.glob("parts/00000000/*"):
        path.write_bytes(b"")
    score, read_at_first_batch = scorer().score, []
    with Batches(lambda _: read_at_first_batch.append(len(read))):
        result = score((read.append(row) or row for row in rows), out=tmp_path)
    assert read_at_first_batch[0] == 64 + 128
    assert result.nll == pytest.approx(3000 * float(tiny.plain_nll(tiny.model(), rows[0]).sum()), rel=1e-5)


def test_a_complete_run_that_lost_a_table_says_so_and_its_remedy_works(tmp_path):
    scorer().score(TEXTS, out=tmp_path)
    (tmp_path / "documents.parquet").unlink()
    with pytest.raises(ppl.PplError, match=r"documents\.parquet. is missing.*delete .*result\.json"):
        scorer().score(TEXTS, out=tmp_path)
    (tmp_path / "result.json").unlink()
    assert_whole(tmp_path, scorer().score(TEXTS, out=tmp_path).to_dict())


@pytest.mark.parametrize(("texts", "is_kept"), [(TEXTS[:5], True), (TEXTS[:3], False)])
def test_a_folder_scored_afresh_keeps_no_tokens_of_another_text(tmp_path, texts, is_kept):
    scorer().score(TEXTS[:5], out=tmp_path, save_tokens=True)
    (tmp_path / "result.json").unlink()
    scorer().score(texts, out=tmp_path, html=tmp_path / "page.html")
    assert (tmp_path / "tokens.parquet").exists() == is_kept


def test_a_bad_row_keeps_the_work_before_it(tmp_path):
    path, folder = tmp_path / "rows.jsonl", tmp_path / "run"
    lines = [json.dumps({"text": text}) for text in TEXTS]
    path.write_text("\n".join([*lines[:220], '{"text": "\\ud800"}', *lines[221:]]))
    with pytest.raises(ppl.PplError, match=r"rows\.jsonl, line 221.*surrogate"):
        scorer().score(ppl.read(path), out=folder)
    path.write_text("\n".join(lines))
    result, scored = watched(scorer().score, ppl.read(path), out=folder)
    assert_whole(folder, result.to_dict())
    assert scored < result.tokens / 2


def test_a_run_resumes_once_an_id_outside_the_vocabulary_is_mended(tmp_path):
    rows, score = [[5, 6, 7]] * 100, scorer().score
    with pytest.raises(ppl.PplError, match=r"Document 100: token id 999 .* outside the model's vocabulary"):
        score([*rows, [5, 999, 7]], out=tmp_path)
    result, scored = watched(score, [*rows, [5, 6, 7]], out=tmp_path)
    assert result.nll == pytest.approx(101 * float(tiny.plain_nll(tiny.model(), rows[0]).sum()), rel=1e-5)
    assert scored < result.tokens == 202
