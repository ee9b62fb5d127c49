"""What a complete folder holds."""

import json
import math

import numpy as np
import pyarrow.parquet as pq
import pytest

import ppl
from tests import tiny
from tests.storage.corpus import TEXTS, assert_whole, expected, scorer


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, scorer().score(TEXTS, out=folder, save_tokens=True)


def test_documents_stand_in_input_order_with_their_figures(saved):
    folder, result = saved
    assert json.loads((folder / "result.json").read_text()) == result.to_dict()
    assert_whole(folder, result.to_dict())
    perplexities = [
        pytest.approx(math.exp(nll / tokens), rel=1e-4) if tokens else None for nll, tokens in expected()
    ]
    rows = pq.read_table(folder / "documents.parquet")
    assert rows["perplexity"].to_pylist() == perplexities
    assert rows.column_names[:5] == ["index", "id", "nll", "tokens", "perplexity"]


def test_only_the_final_files_are_left(saved):
    names = {path.name for path in saved[0].iterdir()} - {".lock"}
    assert names == {
        "run.json",
        "result.json",
        "documents.parquet",
        "blocks.parquet",
        "tokens.parquet",
        "totals.parquet",
    }


def test_each_block_stands_once_and_holds_the_tokens_that_start_in_its_kilobyte(saved):
    blocks, tokens = (
        pq.read_table(saved[0] / f"{name}.parquet").to_pandas() for name in ("blocks", "tokens")
    )
    starts = np.cumsum([0, *(len(text.encode()) for text in TEXTS)])
    by_block = tokens.groupby((starts[tokens["index"]] + tokens["offset"]) // 1024)
    assert blocks["block"].tolist() == list(by_block.groups)
    assert blocks["tokens"].tolist() == by_block.size().tolist()
    assert blocks["nll"].tolist() == pytest.approx((-by_block["logprob"].sum()).tolist())


def test_tokens_have_the_figures_of_plain_logits(saved):
    tokenizer, index = tiny.tokenizer(), 1
    ids = tokenizer(TEXTS[index]).input_ids
    logprobs = tiny.plain_logprobs(tiny.model(), ids)
    targets = logprobs[range(len(ids) - 1), ids[1:]]
    rows = pq.read_table(saved[0] / "tokens.parquet", filters=[("index", "=", index)]).to_pydict()
    assert rows["position"] == rows["context"] == list(range(1, len(ids)))
    assert (rows["token"], rows["text"]) == (ids[1:], [tokenizer.decode(id) for id in ids[1:]])
    assert rows["logprob"] == pytest.approx(targets.tolist(), abs=1e-4)
    assert rows["entropy"] == pytest.approx((-logprobs * logprobs.exp()).sum(1).tolist(), abs=1e-4)
    assert rows["rank"] == (logprobs > targets[:, None]).sum(1).tolist()
    assert rows["argmax"] == logprobs.argmax(1).tolist()


def test_null_texts_keep_their_rows_and_skipped_rows_leave_a_gap(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text(
        '{"text": "a penguin", "n": 7}\n{"text": null, "n": 8}\n{oops\n{"text": "a fridge", "n": 9}\n'
    )
    result = scorer().score(ppl.read(path, id_field="n", skip_bad_rows=True), out=tmp_path / "run")
    rows = pq.read_table(tmp_path / "run" / "documents.parquet").to_pydict()
    assert (rows["index"], rows["id"], result.skipped_rows) == ([0, 1, 3], ["7", "8", "9"], 1)
    assert (rows["tokens"][1], rows["perplexity"][1]) == (0, None)


def test_token_ids_are_saved_without_a_tokenizer(tmp_path):
    ppl.perplexity(tiny.model(), [[5, 6, 7]], out=tmp_path, save_tokens=True)
    rows = pq.read_table(tmp_path / "tokens.parquet").to_pydict()
    assert (rows["token"], rows["text"]) == ([6, 7], [None, None])


def test_a_folder_with_a_colon_in_its_name_is_written_and_read_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = scorer().score(TEXTS, out="llama3:8b")
    assert_whole(tmp_path / "llama3:8b", result.to_dict())
    assert ppl.compare_runs("llama3:8b", "llama3:8b").ratio_interval == (1, 1)
