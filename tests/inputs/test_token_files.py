"""Token files give the ids that their writers saved, and a stream is scored as the one document that it is."""

import gzip
import struct
import tracemalloc
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ppl
from ppl.core.options import Options
from ppl.inputs import token_streams
from ppl.inputs.readers import tokens
from ppl.scoring.run import Run
from ppl.scoring.window_table import WindowTable
from ppl.tokenizing.ids import tokenize
from tests import tiny
from tests.storage.corpus import interrupted

pytestmark = pytest.mark.filterwarnings("ignore:The loss is above")
MODEL = tiny.model()
SCORER = ppl.Scorer(MODEL, tiny.tokenizer())
IDS = np.random.default_rng(0).integers(1, 320, 700).tolist()


@pytest.fixture(autouse=True)
def small_pieces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(token_streams, "PIECE_TOKENS", 150)
    monkeypatch.setattr(tokens, "_DOCUMENTS_AT_ONCE", 2)


def llm_c(ids, magic=20240520, version=1, dtype="<u2"):
    return struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0") + np.array(ids, dtype).tobytes()


def save_megatron(prefix, sequences, bounds=None, dtype="<u2", code=8):
    lengths = [len(each) for each in sequences]
    bounds = range(len(sequences) + 1) if bounds is None else bounds
    pointers = [np.dtype(dtype).itemsize * start for start in accumulate([0, *lengths[:-1]])]
    arrays = np.array(lengths, "<i4"), np.array(pointers, "<i8"), np.array(bounds, "<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(bounds))
    Path(f"{prefix}.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    np.concatenate(sequences).astype(dtype).tofile(f"{prefix}.bin")


def read_documents(*paths, **flags):
    """The ids of each document of the files, with its pieces put together."""
    documents = []
    for row in ppl.read(*paths, **flags).rows():
        documents += [] if row.content.start else [[]]
        documents[-1] += row.content.ids.tolist()
    return documents


def test_each_flat_format_gives_its_ids():
    # The first id has the bytes with which gzip begins.
    ids, wide = [0x8B1F, *IDS], [128000, *IDS]
    Path("gpt2.bin").write_bytes(llm_c(ids))
    Path("llama3.bin").write_bytes(llm_c(wide, 20240801, 7, "<u4"))
    np.save("big-endian.npy", np.array(ids, ">i4"))
    np.array(ids, "<u2").tofile("val.BIN")
    np.array(wide, "<u4").tofile("no-header.npy")
    np.array(wide, "<u4").tofile("val.tokens")
    for name, flags, expected in [
        ("gpt2.bin", {}, ids),
        ("gpt2.bin", {"token_dtype": "uint16"}, ids),
        ("llama3.bin", {}, wide),
        ("big-endian.npy", {}, ids),
        ("val.BIN", {"token_dtype": "uint16"}, ids),
        ("no-header.npy", {"token_dtype": "uint32"}, wide),
        ("val.tokens", {"format": "tokens", "token_dtype": "uint32"}, wide),
    ]:
        assert read_documents(name, **flags) == [expected], name


def test_megatrons_pair_is_read_once_however_it_is_named():
    sequences = [IDS[:5], IDS[5:400], [], IDS[400:410], IDS[410:]]
    Path("data").mkdir()
    save_megatron("data/a.b", sequences, [0, 2, 3, 3, 5], "<i4", 4)
    pair = ["data/a.b.bin", "data/a.b.idx"]
    for paths in (["data"], ["data/a.b"], ["data/*"], pair[:1], pair[1:], pair):
        assert read_documents(*paths) == [IDS[:400], [], [], IDS[400:]], paths
    assert read_documents("data", limit=1) == [IDS[:400]]
    save_megatron("never-ended", sequences, [0])
    assert read_documents("never-ended") == sequences


def test_the_rows_of_an_array_score_as_the_same_lists_do():
    rows = np.reshape(IDS, (14, 50))
    np.save("rows.npy", rows.astype("u2"))
    result = SCORER.score(ppl.read("rows.npy"))
    assert result.nll == pytest.approx(sum(float(tiny.plain_nll(MODEL, row).sum()) for row in rows.tolist()))
    assert (result.documents, result.signature) == (14, SCORER.score(rows.tolist()).signature)


def list_windows(run, texts):
    """For each scored token in order: its id, its place in its window, and all that the window reads."""
    scored, count = [], 0
    for chunk in run.corpus(texts).chunks():
        table = WindowTable(tokenize(chunk.documents, run.tokenizer, run.rules), run.rules, chunk.whole)
        targets = table.targets(np.arange(len(table)))
        inputs = list(table.inputs_as_bytes(np.arange(len(table))))
        scored += zip(
            targets["token"], targets["context"], (inputs[at] for at in targets["window"]), strict=True
        )
        count += table.counts.tokens
        assert not table.counts.window_needed
    return scored, count


@settings(
    max_examples=150,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    protocol=st.sampled_from(["sliding"] * 3 + ["gptq", "llama.cpp", "lm-eval", "trainer"]),
    window=st.integers(3, 12),
    stride=st.integers(1, 12),
    bos=st.sampled_from(["auto", "never", "document", "window"]),
    first=st.sampled_from([0, 7]),
    length=st.integers(25, 120),
    piece=st.integers(2, 40),
)
def test_pieces_get_exactly_the_windows_of_the_whole_stream(
    monkeypatch, protocol, window, stride, bos, first, length, piece
):
    monkeypatch.setattr(token_streams, "PIECE_TOKENS", piece)
    # The BOS is 0, and also starts some later pieces.
    ids = [first, *(id * (id % 4 > 0) for id in IDS)]
    np.save("a.npy", ids)
    own = {"stride": min(stride, window), "bos": bos} if protocol == "sliding" else {}
    run = Run.of(SCORER.run.models, Options(protocol=protocol, window=window, **own))
    assert list_windows(run, ppl.read("a.npy", limit=length)) == list_windows(run, [ids[:length]])


def test_a_stream_scores_and_resumes_as_one_document():
    Path("val.bin").write_bytes(llm_c(IDS))
    interrupted(lambda: SCORER.score(ppl.read("val.bin"), out="run", save_tokens=True), after=0)
    result = SCORER.score(ppl.read("val.bin"), out="run", save_tokens=True)
    nll, count = tiny.plain_sliding(MODEL, IDS, 64, 32)
    assert (result.nll, result.tokens, result.unscored_tokens) == (pytest.approx(nll), count, 1)
    assert pq.read_table("run/documents.parquet")["tokens"].to_pylist() == [149, 150, 150, 150, 100]
    saved = pq.read_table("run/tokens.parquet").to_pydict()
    assert [150 * index + at for index, at in zip(saved["index"], saved["position"], strict=True)] == [
        *range(1, 700)
    ]
    other = ppl.Scorer(MODEL, window=16).score(ppl.read("val.bin"))
    assert other.signature.split()[-1] == result.signature.split()[-1]
    with pytest.raises(ppl.PplError, match=r"token file.*cannot be filtered"):
        ppl.filter_rows("run", "val.bin", out="kept", keep="20:80")


@pytest.mark.parametrize("first", [0, 7])
def test_the_trainer_protocol_gives_a_training_loops_loss_at_the_full_context(first):
    ids = torch.tensor([first, *IDS])
    Path("val.bin").write_bytes(llm_c(ids.tolist()))
    save_megatron("documents", [part.tolist() for part in ids.split(45)])
    with torch.no_grad():
        logits = MODEL(ids[:640].view(10, 64)).logits.flatten(0, 1)
    losses = torch.nn.functional.cross_entropy(logits, ids[1:641], reduction="none")
    scorer = ppl.Scorer(MODEL, protocol="trainer")
    for source, count in [
        (ppl.read("val.bin"), 640),
        (ppl.read("val.bin", limit=4 * 64 + 1), 256),
        (ppl.read("documents", join=True), 640),
    ]:
        result = scorer.score(source)
        assert (result.mean_nll, result.tokens) == (pytest.approx(float(losses[:count].mean())), count)
    with pytest.raises(ppl.PplError, match=r"needs 65 tokens.*--join"):
        scorer.score(ppl.read("documents"))


def test_files_are_separate_streams_unless_they_are_joined():
    Path("a.bin").write_bytes(llm_c(IDS[:333]))
    np.save("b.npy", IDS[333:])
    apart = sum(tiny.plain_sliding(MODEL, ids, 64, 32)[0] for ids in (IDS[:333], IDS[333:]))
    assert SCORER.score(ppl.read("a.bin", "b.npy")).nll == pytest.approx(apart)
    joined = SCORER.score(ppl.read("a.bin", "b.npy", join=True, limit=500))
    assert joined.nll == pytest.approx(tiny.plain_sliding(MODEL, IDS[:500], 64, 32)[0])
    with pytest.raises(ppl.PplError, match="scores one document"):
        ppl.perplexity(MODEL, ppl.read("a.bin", "b.npy"), protocol="llama.cpp")


@pytest.mark.parametrize("join", [False, True])
def test_a_long_stream_is_read_in_flat_memory(monkeypatch, join):
    monkeypatch.setattr(token_streams, "PIECE_TOKENS", 1 << 16)
    np.full(1 << 23, 7, "u2").tofile("val.bin")
    run, count = SCORER.run, 0
    tracemalloc.start()
    for chunk in run.corpus(ppl.read("val.bin", token_dtype="uint16", join=join)).chunks():
        count += sum(int(item.mask.sum()) for item in tokenize(chunk.documents, run.tokenizer, run.rules))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 1 << 23
    assert peak < Path("val.bin").stat().st_size / 2


def test_a_file_that_cannot_be_trusted_is_refused_with_its_cause():
    np.save("a.npy", IDS)
    np.save("floats.npy", np.ones(9))
    np.save("by-column.npy", np.ones((9, 9), int, "F"))
    np.save("outside.npy", np.array([*IDS, 320], "u2"))
    for name in ("cut", "cut-index", "shuffled", "other"):
        save_megatron(name, [IDS[:9], IDS[9:]], [0, 2, 1] if name == "shuffled" else None)
    files = {
        "whole.bin": llm_c(IDS),
        "short.bin": llm_c(IDS)[:-2],
        "long.bin": llm_c(IDS) * 2,
        "hellaswag.bin": llm_c(IDS, 20240522),
        "short.npy": Path("a.npy").read_bytes()[:-8],
        "cut.bin": Path("cut.bin").read_bytes()[:-2],
        "cut-index.idx": Path("cut.idx").read_bytes()[:-8],
        "other.idx": b"TNTIDX\0\0",
        "odd.bin": np.array(IDS, "u2").tobytes()[:-1],
        **{f"{dtype}.bin": np.array(IDS, dtype).tobytes() for dtype in ("uint16", "uint32", "int64")},
        "a.bin.gz": gzip.compress(llm_c(IDS)),
        "a.jsonl": b'{"text": "a"}',
    }
    for name, content in files.items():
        Path(name).write_bytes(content)
    for name, flags, message in [
        *((name, {}, "it is cut off") for name in ("short.bin", "short.npy", "cut.bin")),
        ("cut-index.bin", {}, "cut-index.idx is cut off"),
        ("long.bin", {}, "too long: it has 4,848 bytes, and should have 2,424"),
        ("shuffled.bin", {}, "damaged"),
        ("other.bin", {}, "not Megatron's index"),
        ("hellaswag.bin", {}, "no shard of tokens"),
        ("floats.npy", {}, "dtype float64"),
        ("by-column.npy", {}, "column by column"),
        ("outside.npy", {"skip_bad_rows": True}, "token id 320, at byte 1,528, is outside"),
        ("uint16.bin", {}, "no header.*--token-dtype"),
        ("uint16.bin", {"token_dtype": "uint32"}, "outside the model's vocabulary.*--token-dtype"),
        ("uint16.bin", {"token_dtype": "int8"}, "must be uint16 or uint32"),
        ("uint32.bin", {"token_dtype": "uint16"}, "Use --token-dtype uint32"),
        ("int64.bin", {"token_dtype": "uint32"}, "wider than uint32"),
        ("odd.bin", {"token_dtype": "uint16"}, "no whole number"),
        ("whole.bin", {"token_dtype": "uint32"}, "its header says"),
        ("whole.bin", {"field": "text"}, "--field needs rows"),
        ("a.bin.gz", {}, "uncompressed"),
        ("a.jsonl", {"token_dtype": "uint16"}, "is for token files"),
    ]:
        with pytest.raises(ppl.PplError, match=message) as error:
            SCORER.score(ppl.read(name, **flags))
        assert name in str(error.value)


def test_a_folder_from_save_to_disk_needs_no_flag(datasets):
    data = datasets.Dataset.from_dict({"text": ["a", "b"]})
    datasets.DatasetDict({"train": data, "test": data.select([1])}).save_to_disk("set")
    assert [row.content for row in ppl.read(Path("set/train")).rows()] == ["a", "b"]
    assert [row.content for row in ppl.read("set", split="test").rows()] == ["b"]
    with pytest.raises(ppl.PplError, match="several splits"):
        ppl.read("set")
    with pytest.raises(ppl.PplError, match="as the only input"):
        ppl.read("set/train", "set/test")
