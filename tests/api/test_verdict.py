"""A leaderboard of quantized copies: what ranks them, the noise floor, and the model card."""

import shutil
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import AutoModelForCausalLM

import ppl
from benchmarks.suites import gguf_file
from ppl.api.model_lists import model_specs
from ppl.core.options import Options
from ppl.report.public_names import remove_paths, shorten_paths
from ppl.storage.board import is_hub_model
from tests import tiny
from tests.analysis.reference import noisy, plain
from tests.model import architectures
from tests.model.test_gguf import PRE, TOKENIZER, gguf, llama, write

# Five blocks of 256 ids, in each of which as many tokens are scored, so an interval is a t-test's.
IDS = torch.randint(320, (20, 64), generator=torch.Generator().manual_seed(0)).tolist()
KINDS = ("F16", "Q4_0", "Q5_0", "Q5_1", "Q8_0")


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """The folder, the board, and what plain logits give for each model by its name."""
    folder = tmp_path_factory.mktemp("private")
    base, expected = llama(), {}
    for part in (base, TOKENIZER):
        part.save_pretrained(folder / "base")
    for kind in KINDS:
        path = write(folder / "quants" / f"imatrix-{kind}.gguf", model := llama(), kind)
        expected[str(path)] = plain(base, model, IDS)
    (folder / "ids.jsonl").write_text("".join(f'{{"input_ids": {ids}}}\n' for ids in IDS))
    models = [folder / "base", folder / "quants/*", folder / "my quants/lost.gguf"]
    source = ppl.read(folder / "ids.jsonl", group_by="file")
    with pytest.warns(ppl.PplWarning):
        board = ppl.leaderboard(models, source, out=folder / "board", noise_floor=True, bos="never")
    return folder, board, expected


def test_quantized_copies_are_ranked_and_tied_by_their_kl(work):
    folder, board, expected = work
    by_kl = sorted(expected, key=lambda name: expected[name].kl.mean())
    assert (board.rank_by, [row.model for row in board.rows if row.rank]) == (
        "kl",
        [str(folder / "base"), *by_kl],
    )
    means = {name: expected[name].kl.view(5, -1).mean(1) for name in by_kl}
    ties = [pair for pair in combinations(by_kl, 2) if stats.ttest_rel(*map(means.get, pair)).pvalue > 0.05]
    assert [pair for pair in board.ties if pair[0] in means] == ties
    assert f"{by_kl[0]} is closest to the base" in board.verdict


def test_by_perplexity_the_same_board_has_another_order_and_ties_that_kl_has_not(work):
    folder, by_kl, expected = work
    board = ppl.leaderboard(folder / "board", rank_by="perplexity")
    order = sorted(expected, key=lambda name: expected[name].nll.mean())
    assert order == [row.model for row in board.rows if row.model in expected]
    assert order != [row.model for row in by_kl.rows if row.model in expected]
    assert len(board.ties) > len(by_kl.ties)


def test_the_smallest_model_within_two_percent_is_named(work):
    _, board, expected = work
    near = [name for name, it in expected.items() if (it.nll - it.base_nll).mean().exp() <= 1.02]
    sizes = {row.model: row.result.model_bytes for row in board.rows if row.result}
    assert f"of the base's perplexity is {min(near, key=sizes.get)}, at" in board.verdict


@pytest.mark.filterwarnings("ignore::ppl.PplWarning")
@pytest.mark.parametrize("stranger", ["tuned", "wider"])
def test_one_model_that_is_no_copy_makes_perplexity_the_measure(work, tmp_path, stranger):
    folder, _, _ = work
    if stranger == "tuned":
        other = write(tmp_path / "other.gguf", llama(1))
    else:
        wider = architectures.build("llama", hidden_size=128, num_attention_heads=8, head_dim=16)
        other = write(tmp_path / "other.gguf", wider, "Q8_0")
    models = [folder / "board/base", folder / "quants/imatrix-Q8_0.gguf", other]
    board = ppl.leaderboard(models, IDS)
    assert (board.failures, board.rank_by) == ({}, "perplexity")


def test_the_noise_floor_is_the_base_in_bfloat16_and_stands_beside_the_ranks(work):
    folder, board, expected = work
    rounded = AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.bfloat16)
    # The plain loop rounds the logits too, which ours does not.
    assert board.noise_floor.kl == pytest.approx(float(plain(llama(), rounded, IDS).kl.mean()), rel=0.25)
    (floor,) = (row for row in board.rows if row.is_noise_floor)
    assert (floor.rank, floor.dtype, len(board.comparisons)) == (None, "bfloat16", len(KINDS) + 1)
    kls = [float(each.kl.mean()) for each in expected.values()]
    assert [each.kl for each in board.comparisons[:-1]] == pytest.approx(kls, rel=1e-3, abs=1e-6)
    assert ("dtype=" in str(board), "bfloat16" in str(board).partition("\n\n")[0]) == (False, True)
    with pytest.raises(ppl.PplError, match="Give the base by its name"):
        ppl.leaderboard([folder / "board/base"], IDS, noise_floor=True)


@pytest.mark.filterwarnings("ignore::ppl.PplWarning")
def test_a_live_base_is_left_in_its_dtype_by_its_noise_floor():
    base = tiny.model()
    board = ppl.leaderboard([base, noisy(0.1)], IDS[:4], noise_floor=True)
    expected = ppl.compare(base, tiny.model().bfloat16(), IDS[:4])
    assert (base.dtype, board.noise_floor.kl) == (torch.float32, pytest.approx(expected.kl))


def test_the_card_says_how_it_was_measured_and_has_no_local_path(work):
    folder, board, _ = work
    card = board.to_markdown()
    assert not [part for part in (folder.name, folder.parent.name, "quants") if part in card]
    for words in (
        "| imatrix-Q4_0.gguf | Q4_0 | float32 |",
        "| base in bfloat16 (noise floor) | – | bfloat16 |",
        "| ids.jsonl | base (base) |",
        "lost.gguf could not be scored.",
        "Warning: The loss is above",
        f"The same holds for {len(KINDS) + 1} more models.",
        f"{63 * len(IDS):,} tokens of ids.jsonl",
        "the sliding protocol",
        f"fused-ppl {ppl.__version__}.",
    ):
        assert words in card


@pytest.mark.filterwarnings("ignore::ppl.PplWarning")
def test_a_later_call_keeps_the_scored_rows_and_deleting_a_rows_folder_drops_it(work, tmp_path):
    folder, first, expected = work
    out = shutil.copytree(folder / "board", tmp_path / "board")
    shutil.rmtree(*out.glob("models/*Q5_1*"))
    models = [folder / "base", write(tmp_path / "new.gguf", kind="Q4_1")]
    with pytest.raises(ppl.PplError, match="has groups by file"):
        ppl.leaderboard(models, IDS, out=out)
    board = ppl.leaderboard(models, ppl.read(folder / "ids.jsonl", group_by="file"), out=out)
    kept = [name for name in expected if "Q5_1" not in name]
    assert [each.other.model for each in board.comparisons] == [str(tmp_path / "new.gguf"), *kept]
    assert (board.noise_floor.kl, board.failures) == (first.noise_floor.kl, {})
    assert all(each.groups for each in board.comparisons)
    assert ppl.leaderboard(out).rows == board.rows


@pytest.mark.filterwarnings("ignore::ppl.PplWarning")
def test_a_board_on_a_reference_elsewhere_finds_it_again_and_without_kl_still_checks_the_ids(work, tmp_path):
    base, text, out = work[0] / "base", "the 42 rivers", tmp_path / "board"
    ppl.perplexity(base, text, out=tmp_path / "reference", save_reference=True)
    ppl.leaderboard([tmp_path / "reference", base], text, out=out, kl=False)
    board = ppl.leaderboard([out, write(tmp_path / "odd.gguf", keys={PRE: "smollm"})], text)
    assert [(it.has_other_ids, it.kl) for it in board.comparisons] == [(True, None), (False, None)]
    assert "too short to tell any models apart" in board.verdict


@pytest.mark.parametrize("is_expanded", [False, True])
def test_a_pattern_leaves_out_what_is_no_language_model(tmp_path, is_expanded):
    model = write(tmp_path / "Q4_0-imatrix.gguf")
    for name, architecture, kind in (("calibration", "", "imatrix"), ("vision", "clip", "clip-vision")):
        writer = gguf.GGUFWriter(tmp_path / f"{name}.gguf", architecture)
        gguf_file.add_keys(writer, {"general.type": kind})
        writer.add_tensor("weight", np.zeros(8, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    for name in ("imatrix.dat", "README.md"):
        (tmp_path / name).write_text("words")
    names = sorted(tmp_path.glob("*.gguf")) if is_expanded else [tmp_path / "*"]
    assert [each.model for each in model_specs(["org/base", *names], Options(), None)] == [
        "org/base",
        str(model),
    ]


def test_a_name_is_the_hubs_only_if_it_has_resolved_there(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (tmp_path / "models--org--m/snapshots").mkdir(parents=True)
    names = ["org/m", "org/m@refs/pr/1", "org/m/q4.gguf", "org/m (2)", "org/other", "./org/m"]
    assert list(filter(is_hub_model, names)) == names[:4]


def test_paths_keep_only_the_folders_that_tell_them_apart():
    cached = "/home/me/.cache/hub/models--org--model/snapshots/12fd"
    assert list(shorten_paths(["/a/x/q4.gguf", "../y/q4.gguf", r"C:\me\q8", "~/awq/", cached]).values()) == [
        *("x/q4.gguf", "y/q4.gguf", "q8", "awq", "org/model")
    ]
    message = 'org/m/q.gguf and ft/a (/me/b, data/c.jsonl, line 3) read "/my files/d" at 3 tokens/s.'
    assert remove_paths(message, {"org/m/q.gguf": "org/m/q.gguf", "ft/a": "a"}) == (
        'org/m/q.gguf and a (b, c.jsonl, line 3) read "d" at 3 tokens/s.'
    )
