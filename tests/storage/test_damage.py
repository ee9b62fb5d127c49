"""A stored table that is damaged is refused, and never used."""

import json
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

import ppl
from ppl.storage.migrate import _read_without_checksum
from tests import tiny
from tests.storage import make_fixtures
from tests.storage.corpus import SHORT, scorer

TEXTS = SHORT[:12]
RELEASED = sorted(Path(__file__).parent.glob("format-*"))


@contextmanager
def flipped(path, bit):
    whole = path.read_bytes()
    damaged = bytearray(whole)
    damaged[bit // 8] ^= 1 << bit % 8
    path.write_bytes(damaged)
    try:
        yield
    finally:
        path.write_bytes(whole)


def some_bits(path, count):
    return np.random.default_rng(0).choice(8 * path.stat().st_size, count, replace=False).tolist()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    (folder / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    scorer().score(ppl.read(folder / "rows.jsonl"), out=folder / "run", save_tokens=True, save_reference=True)
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(saved, tmp_path / "copy"))


USES = {
    "filter": lambda: ppl.filter_rows("run", "rows.jsonl", out="kept", keep=":50"),
    "compare runs": lambda: ppl.compare_runs("run", "run"),
    "score again": lambda: scorer().score(ppl.read("rows.jsonl"), out="run", save_tokens=True),
    "reference": lambda: ppl.compare("run", tiny.model(seed=1), TEXTS, tokenizer=tiny.tokenizer()),
}


@pytest.mark.parametrize(
    ("name", "use", "trials"),
    [
        ("documents.parquet", "filter", 400),
        ("blocks.parquet", "compare runs", 200),
        ("blocks.parquet", "reference", 2),
        ("documents.parquet", "score again", 2),
        ("tokens.parquet", "score again", 2),
    ],
)
def test_a_table_with_any_bit_flipped_is_refused(name, use, trials):
    for bit in some_bits(Path("run", name), trials):
        with (
            flipped(Path("run", name), bit),
            pytest.raises(ppl.PplError, match=f"{name}. is missing or damaged"),
        ):
            USES[use]()
    USES[use]()


@pytest.mark.parametrize("use", USES)
def test_a_result_with_a_changed_digit_is_refused(use):
    path = Path("run/result.json")
    digit = path.read_bytes().index(b'"unscored_tokens": ') + len(b'"unscored_tokens": ')
    with flipped(path, 8 * digit), pytest.raises(ppl.PplError, match=r"result\.json. is missing or damaged"):
        USES[use]()


def test_a_sound_table_of_another_run_is_refused():
    scorer(tiny.model(seed=1)).score(ppl.read("rows.jsonl"), out="other")
    shutil.copy("other/documents.parquet", "run")
    with pytest.raises(ppl.PplError, match=r"not the result that was saved with .*documents\.parquet"):
        USES["filter"]()


@pytest.mark.parametrize("released", RELEASED, ids=lambda path: path.name)
def test_a_flipped_bit_in_a_table_without_a_seal_is_refused_or_changes_nothing(released):
    run, rows = shutil.copytree(released / "complete", Path("old")), make_fixtures.INPUTS / "rows.json"

    def outcome(number):
        filtered = ppl.filter_rows(run, rows, out=f"kept/{number}", keep="20:80")
        return filtered.kept_tokens, Path(f"kept/{number}/rows.json").read_bytes()

    expected, refused = outcome("sound"), 300
    for bit in some_bits(run / "documents.parquet", 300):
        with flipped(run / "documents.parquet", bit), suppress(ppl.PplError):
            assert outcome(bit) == expected
            refused -= 1
    assert refused > 150


def test_a_flipped_bit_in_a_part_of_format_1_makes_it_missing_or_changes_nothing():
    folder = shutil.copytree(RELEASED[0] / "unfinished", Path("old"))
    path = min(folder.glob("parts/*/0-*.parquet"))
    sound = _read_without_checksum(path)
    assert len(sound)
    for bit in some_bits(path, 1000):
        with flipped(path, bit):
            assert (found := _read_without_checksum(path)) is None or found.equals(sound, check_metadata=True)
