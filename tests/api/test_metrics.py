"""Min-K%, Min-K%++ and the zlib ratio follow their definitions, and `filter` selects by them and writes them."""

import csv
import io
import json
import math
import tracemalloc
import zlib
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from typer.testing import CliRunner

import ppl
from ppl.cli import app
from ppl.inputs.copying import rows as copying
from ppl.inputs.readers import limits
from tests import tiny
from tests.api.test_filtering import (
    EMPTY_FILES,
    FILES,
    IDS,
    KEPT,
    LOSSES,
    ROWS,
    SCORER,
    TEXTS,
    TOKENIZER,
    TOKENS,
    between,
    json_lines,
)
from tests.model import reference
from tests.model.tails import with_tail
from tests.model.test_heads import TAILS
from tests.storage.corpus import interrupted

pytestmark = pytest.mark.filterwarnings("ignore:The loss is above")
MODEL, METRICS = tiny.model(), ["min-k", "min-k++", "zlib"]


def define(logprobs, targets, percent=20):
    """Min-K% and Min-K%++ from each position's float64 log-probabilities."""
    own, p, finite = logprobs[range(len(targets)), targets], logprobs.exp(), logprobs.nan_to_num(neginf=0)
    mean = (p * finite).sum(-1)
    deviation = ((p * finite**2).sum(-1) - mean**2).sqrt()
    count = max(1, len(targets) * percent // 100)
    return [float(values.sort().values[:count].mean()) for values in (own, (own - mean) / deviation)]


EXPECTED = np.array(
    [
        [*define(tiny.plain_logprobs(MODEL, ids), ids[1:]), loss / len(zlib.compress(text.encode()))]
        for ids, loss, text in zip(IDS, LOSSES, TEXTS, strict=True)
    ]
)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def score(rows=ROWS, out="run", scorer=SCORER, metrics=METRICS, **flags):
    Path("a.jsonl").write_text(json_lines(rows))
    return scorer.score(ppl.read("a.jsonl", **flags), out=out, metrics=metrics)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_documents_get_the_metrics_as_defined():
    *documents, empty = SCORER.documents([*TEXTS, ""], metrics=METRICS)
    assert [[each.metrics[name] for name in METRICS] for each in documents] == pytest.approx(
        EXPECTED, rel=1e-4
    )
    assert empty.metrics == dict.fromkeys(METRICS)
    assert next(SCORER.documents(TEXTS)).metrics == {}


@pytest.mark.parametrize("name", ["capped, then scaled", "a forbidden token", "a running mean"])
def test_every_kind_of_head_gives_the_variance(name):
    model, (ids,) = with_tail(TAILS[name][1]), reference.documents((51,))
    # In floats, 0.58 of 50 tokens is just under 29.
    (document,) = ppl.Scorer(model, min_k=0.58).documents([ids], metrics=METRICS[:2])
    expected = define(reference.own_logits(model, ids).double().log_softmax(-1), ids[1:], 58)
    assert list(document.metrics.values()) == pytest.approx(expected, rel=1e-4)


def test_a_uniform_guess_is_at_its_own_mean():
    model = tiny.model()
    torch.nn.init.zeros_(model.transformer.ln_f.weight)
    (document,) = ppl.Scorer(model).documents([IDS[5]], metrics=METRICS[:2])
    assert document.metrics == {"min-k": pytest.approx(-math.log(320)), "min-k++": 0}


def test_the_zlib_ratio_of_a_completion_leaves_out_its_prompt_and_ids_have_none():
    (document,) = SCORER.documents({"prompt": TEXTS[4], "completion": " the cold river"}, metrics="zlib")
    assert document.metrics["zlib"] == pytest.approx(
        document.nll / document.tokens / len(zlib.compress(b" the cold river"))
    )
    with pytest.raises(ppl.PplError, match="zlib ratio needs text"):
        list(SCORER.documents(IDS, metrics=["zlib"]))


def test_a_folder_saves_its_metrics_and_refuses_other_ones():
    other, rows = ppl.Scorer(MODEL, TOKENIZER, min_k=0.5), ROWS * 4
    interrupted(lambda: score(rows, metrics=METRICS[:2]), after=1)
    for keywords in ({"metrics": []}, {"metrics": METRICS}, {"metrics": METRICS[:2], "scorer": other}):
        with pytest.raises(ppl.PplError, match=r"with the metrics \[min-k, min-k\+\+, `min_k=0.2`\], not"):
            score(rows, **keywords)
    result = score(rows, metrics=["min-k++", "min-k"])
    table = pq.read_table("run/documents.parquet").to_pandas()[-24:]
    assert table[METRICS[:2]].to_numpy() == pytest.approx(EXPECTED[:, :2], rel=1e-4)
    assert table["mean_nll"].to_numpy() == pytest.approx(LOSSES)
    sizes = [
        len(text.encode()) - len(TOKENIZER.convert_ids_to_tokens(ids[0]))
        for text, ids in zip(TEXTS, IDS, strict=True)
    ]
    assert table["bits_per_byte"].to_numpy() == pytest.approx(LOSSES * TOKENS / sizes / math.log(2))
    assert score(rows, metrics=["min-k"]) == score(rows, metrics=None) == result
    for keywords in ({"metrics": ["zlib"]}, {"metrics": ["min-k"], "scorer": other}):
        with pytest.raises(ppl.PplError, match="holds a run with the metrics"):
            score(rows, **keywords)


def test_slips_are_refused_before_a_model_is_loaded():
    for flags, message in [
        (["--metric", "min-k"], "--out"),
        (["--metric", "mink", "-o", "run"], "Unknown metric 'mink'"),
        (["--metric", "zlib", "--min-k", "0.1", "-o", "run"], "--min-k needs"),
        (["--metric", "min-k", "--min-k", "20", "-o", "run"], "such as 0.2"),
    ]:
        done = CliRunner().invoke(app, ["score", "./no-such-model", "--text", "a b", *flags])
        assert done.exit_code
        assert message in done.stderr
    with pytest.raises(ppl.PplError, match=r"Scorer\.documents"):
        SCORER.score(TEXTS, metrics=["zlib"])


def test_filter_selects_by_a_metric_that_the_run_has():
    score()
    SCORER.score(TEXTS, out="objects", metrics=METRICS)
    for run in ("run", "objects"):
        for at, name in enumerate(METRICS):
            ppl.filter_rows(run, "a.jsonl", out=f"{run}{at}", keep="60:", measure=name)
            assert Path(f"{run}{at}/a.jsonl").read_text() == json_lines(
                compress(ROWS, between(EXPECTED[:, at], 60, 100))
            )
    score(out="half", scorer=ppl.Scorer(MODEL, TOKENIZER, min_k=0.5), metrics="min-k")
    for measure, message in (
        ("zlib", '"half" has no zlib'),
        ("min-k", "with one `min_k`"),
        ("gzip", "Unknown"),
    ):
        with pytest.raises(ppl.PplError, match=message):
            ppl.filter_rows("run", "a.jsonl", out="kept", keep=":50", measure=measure, minus="half")


LOADERS = {
    "a.csv": pd.read_csv,
    "cp1252.tsv": lambda path: pd.read_csv(path, sep="\t", encoding="cp1252"),
    "a.parquet": pd.read_parquet,
    "windows.jsonl": lambda path: pd.read_json(path, lines=True, encoding="utf-8-sig"),
    "utf-16.jsonl": lambda path: pd.read_json(path, lines=True, encoding="utf-16"),
    "array.json": pd.read_json,
    "columns.json": pd.read_json,
    "data.json": lambda path: pd.DataFrame(json.loads(path.read_text())["data"]),
    **{f"{it}.json": lambda path, it=it: pd.read_json(path, orient=it) for it in ("split", "index", "table")},
}


@pytest.mark.parametrize("name", LOADERS)
def test_scores_are_added_to_the_kept_rows_of_every_format_and_overwrite_nothing(name):
    Path(name).write_bytes(EMPTY_FILES[name](ROWS))
    encoding = Path(name).stem if name.startswith(("cp", "utf")) else None
    SCORER.score(ppl.read(name, encoding=encoding), out="run", metrics="min-k++")
    ppl.filter_rows("run", name, out="kept", keep="20:80", add_scores=True)
    before, after = LOADERS[name](Path(name))[KEPT], LOADERS[name](Path("kept", name))
    assert list(after) == [*before, "loss", "perplexity", "tokens", "min-k++"]
    assert after[list(before)].to_dict("list") == before.to_dict("list")
    expected = np.stack([LOSSES, np.exp(LOSSES), TOKENS, EXPECTED[:, 1]], 1)[KEPT]
    assert after.iloc[:, -4:].to_numpy() == pytest.approx(expected, rel=1e-4)
    assert after["tokens"].dtype == np.int64

    SCORER.score(ppl.read(Path("kept", name), encoding=encoding), out="again")
    with pytest.raises(ppl.PplError, match='a field "loss" already'):
        ppl.filter_rows("again", Path("kept", name), out="twice", add_scores=True)
    ppl.filter_rows("again", Path("kept", name), out="twice", add_scores=True, score_prefix="new_")
    assert list(LOADERS[name](Path("twice", name))) == [*after, "new_loss", "new_perplexity", "new_tokens"]


def test_with_no_range_every_readable_row_is_written_as_it_was_with_its_scores():
    Path("a.jsonl").write_text(
        json_lines([ROWS[0], {"text": ""}]) + "{broken\n" + json_lines([{"text": TEXTS[5], "a": {}}])
    )
    for out in ("run", "other"):
        SCORER.score(ppl.read("a.jsonl", skip_bad_rows=True), out=out, metrics="zlib")
    filtered = ppl.filter_rows("run", "a.jsonl", out="all", add_scores=True, minus="other")
    assert (filtered.rows, filtered.kept_rows, filtered.unscored_rows) == (4, 3, 1)
    first, _, last = read_lines("all/a.jsonl")
    assert (first["zlib"], last["loss"], last["difference"]) == pytest.approx((EXPECTED[0, 2], LOSSES[5], 0))
    empty = '{"text": "" ,"x":1.10, "loss": null, "perplexity": null, "tokens": 0, "zlib": null, "difference": null}'
    assert Path("all/a.jsonl").read_text().splitlines()[1] == empty
    assert ppl.filter_rows("run", "a.jsonl", out="long", add_scores=True, min_tokens=1).kept_rows == 2


def test_a_row_whose_only_field_has_any_name_gets_its_scores():
    Path("a.jsonl").write_bytes(json.dumps({"文本": TEXTS[4]}, ensure_ascii=False).encode())
    SCORER.score(ppl.read("a.jsonl"), out="run")
    ppl.filter_rows("run", "a.jsonl", out="all", add_scores=True)
    row = json.loads(Path("all/a.jsonl").read_bytes())
    assert (row["文本"], row["tokens"]) == (TEXTS[4], TOKENS[4])


def test_a_packed_row_has_the_mean_metric_of_its_documents():
    score(
        [{"input_ids": IDS[4] + IDS[5] + [9], "seq_lengths": [len(IDS[4]), len(IDS[5]), 1]}], metrics="min-k"
    )
    ppl.filter_rows("run", "a.jsonl", out="all", add_scores=True)
    assert read_lines("all/a.jsonl")[0]["min-k"] == pytest.approx(EXPECTED[4:6, 0].mean())


@pytest.mark.filterwarnings("ignore:.*the header is on line")
@pytest.mark.parametrize(
    ("content", "separator"),
    [
        ("sentence\nthe cold, warm river\n\na long text", ","),
        ('Title\r\n\r\ntext;note;\r\n\r\nthe cold, warm river;x\r\na long text;"y\r\n";;"";\r\n', ";"),
        ('id, text\n1, "the cold, warm river"\n2, a long text\n', ","),
    ],
)
def test_scores_get_columns_of_their_own_in_an_untidy_table(content, separator):
    Path("a.csv").write_bytes(content.encode())
    SCORER.score(ppl.read("a.csv"), out="run")
    ppl.filter_rows("run", "a.csv", out="all", add_scores=True)
    text = Path("all/a.csv").read_bytes().decode().removeprefix("Title\r\n\r\n")
    rows = list(csv.DictReader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True))
    for row, text in zip(rows, ["the cold, warm river", "a long text"], strict=True):
        assert row.get("text", row.get("sentence")) == text
        assert float(row["loss"]) == pytest.approx(
            float(tiny.plain_nll(MODEL, TOKENIZER(text).input_ids).mean())
        )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "a long text", "no fields"),
        ("a.jsonl", '"a {long} text"\n', "no fields"),
        ("a.json", "[[5, 6, 7]]", "no fields"),
        ("a.jsonl", '{"text": "a long text"}\n{"text": "the river", "Tokens": 2}\n', '"Tokens" already'),
    ],
)
def test_scores_that_have_no_place_are_refused_and_nothing_is_written(name, content, message):
    Path(name).write_text(content)
    SCORER.score(ppl.read(name), out="run")
    with pytest.raises(ppl.PplError, match=message):
        ppl.filter_rows("run", name, out="all", add_scores=True)
    assert not Path("all").exists()


@pytest.mark.parametrize("piece", [7, 1 << 16])
def test_a_row_that_was_skipped_as_too_long_is_never_held(monkeypatch, piece):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 1 << 17)
    monkeypatch.setattr(copying, "PIECE_CHARACTERS", piece)
    # Short pieces end between a carriage return and its line feed.
    long_row = b"x" * (200_000 if piece == 7 else 16 << 20) + b"\r\n"
    Path("a.jsonl").write_bytes(
        FILES["windows.jsonl"](ROWS[:9]) + long_row + json_lines(ROWS[9:], "\r\n").encode()
    )
    SCORER.score(ppl.read("a.jsonl", skip_bad_rows=True), out="run")
    filter_rows = ppl.filter_rows
    tracemalloc.start()
    filter_rows("run", "a.jsonl", out="kept", keep="20:80")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert Path("kept/a.jsonl").read_bytes() == FILES["windows.jsonl"](list(compress(ROWS, KEPT)))
    assert peak < 4 << 20
