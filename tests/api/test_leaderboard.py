"""Many models against one base."""

import csv
import json
import math
import re
import shutil
import weakref
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from scipy import stats
from transformers import AutoModelForCausalLM

import ppl
from ppl.api.model_lists import model_specs
from ppl.core.options import Options
from ppl.model import fingerprint, loading
from tests import tiny
from tests.analysis.reference import TEXTS, blunt, noisy, plain

TOKENIZER = tiny.tokenizer()
IDS = TOKENIZER(TEXTS).input_ids
FEW = TEXTS[:12]
MODELS = {"base": tiny.model, "far": lambda: noisy(0.3), "near": lambda: noisy(0.002), "blunt": blunt}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, build in MODELS.items():
        build().save_pretrained(folder / name)
        TOKENIZER.save_pretrained(folder / name)
    tiny.save(folder / "small", vocab_size=300, context=32)
    return folder


@pytest.fixture
def loads(saved, tmp_path, monkeypatch):
    """Works in a copy of the models. Lists those that are loaded, and fails if an earlier one is still in memory."""
    monkeypatch.chdir(shutil.copytree(saved, tmp_path / "work"))
    names, weights, load = [], [], loading._load_weights

    def watched(checkpoint, *arguments):
        with torch.no_grad():
            assert [each() for each in weights] == [None] * len(weights)
        names.append(Path(checkpoint.name).name)
        model = load(checkpoint, *arguments)
        weights.append(weakref.ref(model.transformer.ln_f.weight))
        return model

    monkeypatch.setattr(loading, "_load_weights", watched)
    return names


def assert_plain(comparison, base, other, ids=IDS):
    expected = plain(base, other, ids)
    ratio = math.exp((expected.nll - expected.base_nll).mean())
    assert (comparison.ratio, comparison.kl) == pytest.approx(
        (ratio, float(expected.kl.mean())), rel=1e-4, abs=1e-6
    )


@pytest.mark.filterwarnings("ignore:The loss is above")
def test_models_are_still_in_order_against_a_base_of_infinite_loss():
    blind, ids = tiny.model(), [[5, 6, 7, 8]]
    blind.lm_head = torch.nn.Linear(16, 320)
    blind.lm_head.bias.data[6] = -math.inf
    others = {f"seed {seed}": tiny.model(seed) for seed in (1, 2)}
    best_first = sorted(others, key=lambda name: float(tiny.plain_nll(others[name], ids[0]).sum()))
    board = ppl.leaderboard({"base": blind} | {name: others[name] for name in best_first[::-1]}, ids)
    assert [row.model for row in board.rows] == [*best_first, "base"]


def test_each_model_is_loaded_once_and_alone_and_ranked_by_its_loss(loads):
    board = ppl.leaderboard(list(MODELS), iter(TEXTS))
    assert loads == list(MODELS)
    for name, comparison in zip(list(MODELS)[1:], board.comparisons, strict=True):
        assert comparison.other.model == name
        assert_plain(comparison, tiny.model(), MODELS[name]())
    nll = {name: float(plain(build(), build(), IDS).nll.sum()) for name, build in MODELS.items()}
    assert [(row.rank, row.model) for row in board.rows] == list(enumerate(sorted(nll, key=nll.get), 1))
    size = Path("far/model.safetensors").stat().st_size
    far = board.comparisons[0].other
    assert (far.model_bytes, far.bits_per_weight) == (size, 32)
    assert (board.base.model, board.base.nll) == ("base", pytest.approx(nll["base"]))


def test_without_a_folder_no_weights_are_read_for_a_digest(loads, monkeypatch):
    monkeypatch.delattr(fingerprint, "_weights_digest")
    (comparison,) = ppl.leaderboard(["base", "far"], FEW).comparisons
    assert_plain(comparison, tiny.model(), MODELS["far"](), IDS[:12])


def test_every_pair_is_tied_as_a_paired_t_test_on_the_blocks_has_it(loads):
    # Five blocks of 256 ids, in each of which as many tokens are scored, so the groups are the blocks.
    ids = torch.randint(320, (20, 64), generator=torch.Generator().manual_seed(0)).tolist()
    rows = ppl.leaderboard(list(MODELS), ids).rows
    means = [plain(MODELS[row.model](), MODELS[row.model](), ids).nll.view(5, -1).mean(1) for row in rows]
    ties = [stats.ttest_rel(above, below).pvalue > 0.05 for above, below in pairwise(means)]
    assert [row.tied_with_above for row in rows] == [False, *ties]
    assert set(ties) == {True, False}
    for row, own in zip(rows, means, strict=True):
        others = [(it.rank, theirs) for it, theirs in zip(rows, means, strict=True) if it is not row]
        assert row.tied_with == tuple(rank for rank, it in others if stats.ttest_rel(own, it).pvalue > 0.05)


def test_a_later_call_loads_only_what_is_new_or_has_changed(loads):
    first = ppl.leaderboard(["base", "far", "near"], FEW, out="out", window=32)
    for gone in ("base", "far"):
        shutil.rmtree(gone)
    noisy(0.1).save_pretrained("near")
    second = ppl.leaderboard(["base", "far", "near", "blunt"], FEW, out="out")
    assert loads == ["base", "far", "near", "near", "blunt"]
    assert second.comparisons[0] == first.comparisons[0]
    assert second.comparisons[1].kl > 10 * first.comparisons[1].kl
    assert "window=32" in second.comparisons[2].other.signature
    third = ppl.leaderboard(["out/base", "blunt"], FEW, out="out")
    assert (len(loads), third.base.model, third.kept) == (5, "base", 2)
    assert third.comparisons == second.comparisons[2:] + second.comparisons[:2]


@pytest.mark.parametrize(
    ("base", "texts", "options", "words"),
    [
        ("near", FEW, {}, "another model"),
        ("base", FEW[1:], {}, "another text"),
        ("base", FEW, {"stride": 8}, "another protocol"),
    ],
)
def test_a_folder_takes_only_its_own_base_text_and_protocol(loads, base, texts, options, words):
    ppl.leaderboard(["base", "far"], FEW, out="out")
    with pytest.raises(ppl.PplError, match=words):
        ppl.leaderboard([base, "far"], texts, out="out", **options)


def test_a_model_that_fails_has_its_error_in_its_row_and_the_rest_go_on(loads):
    Path("far/model.safetensors").write_bytes(b"cut short")
    broken = tiny.model()
    broken.transformer.ln_f.weight.data[0] = math.nan
    broken.save_pretrained("near")
    with pytest.warns(ppl.PplWarning, match="left unranked"):
        board = ppl.leaderboard(["base", "far", "./none", "near", "blunt"], FEW)
    assert board.comparisons[:3] == [None] * 3
    assert_plain(board.comparisons[3], tiny.model(), blunt(), IDS[:12])
    assert [(row.model, row.rank) for row in board.rows[2:]] == [
        ("far", None),
        ("./none", None),
        ("near", None),
    ]
    assert "no such folder" in board.failures["./none"]
    assert "NaN" in board.failures["near"]


def test_adapters_share_their_bases_weights_and_leave_them_as_they_were(loads):
    kinds = {"a": {}, "b": {"modules_to_save": ["ln_f"]}, "c": {}, "biased": {"bias": "all"}, "d": {}}
    adapted = {}
    for seed, (name, settings) in enumerate(kinds.items()):
        torch.manual_seed(seed)
        config = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True, **settings)
        adapted[name] = get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config).eval()
        for parameter in (each for each in adapted[name].parameters() if each.requires_grad):
            parameter.data = parameter.data + 0.2 * torch.randn_like(parameter)
        adapted[name].save_pretrained(name)
    board = ppl.leaderboard(["base", *kinds], FEW)
    # Only the one that trains the base's biases needs a base of its own, which the next cannot use.
    assert loads == ["base"] * 3
    for comparison, model in zip(board.comparisons, adapted.values(), strict=True):
        assert_plain(comparison, tiny.model(), model, IDS[:12])
        assert comparison.other.bits_per_weight is None
    live = ppl.leaderboard(
        {"plain": adapted["a"].get_base_model(), "tuned": adapted["a"]}, FEW, tokenizer=TOKENIZER
    )
    assert_plain(live.comparisons[0], tiny.model(), adapted["a"], IDS[:12])
    assert {row.model for row in live.rows} == {"plain", "tuned"}


def test_a_live_model_is_known_by_its_weights(loads):
    model = noisy(0.002)
    ppl.leaderboard([tiny.model(), model], FEW, tokenizer=TOKENIZER, out="out")
    model.load_state_dict(noisy(0.3).state_dict())
    board = ppl.leaderboard([tiny.model(), model], FEW, tokenizer=TOKENIZER, out="out")
    assert_plain(board.comparisons[0], tiny.model(), model, IDS[:12])
    assert_plain(board.comparisons[1], tiny.model(), noisy(0.002), IDS[:12])
    assert [each.other.model for each in board.comparisons] == ["GPT2LMHeadModel (3)", "GPT2LMHeadModel (2)"]
    assert ppl.leaderboard([tiny.model(), model], FEW, tokenizer=TOKENIZER, out="out").rows == board.rows


def test_another_model_under_the_same_name_is_kept_beside_it_and_the_same_model_is_not(loads, monkeypatch):
    work = Path.cwd()
    for run, name in (("a", "far"), ("b", "near")):
        shutil.copytree(name, f"{run}/final")
    for run, dtype in (("a", None), ("b", None), ("b", "float32"), ("a", None)):
        monkeypatch.chdir(work / run)
        board = ppl.leaderboard([work / "base", "final"], FEW, out=work / "out", dtype=dtype)
    assert [each.other.model for each in board.comparisons] == ["final", "b/final"]
    for comparison, name in zip(board.comparisons, ("far", "near"), strict=True):
        assert_plain(comparison, tiny.model(), MODELS[name](), IDS[:12])


@pytest.mark.filterwarnings("ignore::ppl.PplWarning")
def test_the_card_has_no_folder_from_an_error_or_a_warning(loads):
    shutil.copytree("far", "alice secret/my model")
    Path("bob private").mkdir()
    Path("bob private/d.csv").write_text("My title\n\nid,text\n" + "1,the cold river\n" * 3)
    config = LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    adapter = get_peft_model(tiny.model(), config)
    adapter.peft_config["default"].base_model_name_or_path = "./carol/sft run"
    adapter.save_pretrained("adapter")
    models = ["base", "alice secret/my model", "adapter", "dave's/x/gone.gguf"]
    ppl.leaderboard(models, ppl.read("bob private/d.csv", field="text"), out="out")
    card = ppl.leaderboard("out").to_markdown()
    assert not re.findall("alice|secret|bob|private|carol|dave", card)
    for words in (
        "| failed | gone.gguf |",
        "\ngone.gguf could not be scored.\n",
        "Warning: d.csv: the header",
    ):
        assert words in card
    moved = ppl.read(shutil.copy("bob private/d.csv", "e.csv"), field="text")
    assert "bob" not in ppl.leaderboard(["out/base", "far"], moved).to_markdown()


@pytest.mark.filterwarnings("ignore::ppl.PplWarning")
def test_the_words_agree_with_the_rows_and_say_what_was_scored(loads):
    turns = [{"role": role, "content": "the river"} for role in ("user", "assistant") * 2]
    Path("chats.jsonl").write_text(json.dumps({"messages": turns}) + "\n{bad\n")
    source = ppl.read("chats.jsonl", last_turn=True, chat=True, skip_bad_rows=True)
    template = "{% for it in messages %}{{ it.role }}: {{ it.content }}\n{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    board = ppl.leaderboard(
        {"base": "base", "Iter3": "far", "Iter3-Q8": "near"}, source, chat_template=template
    )
    for form in (str(board), board.to_markdown()):
        assert "in the last assistant turn of 1 document, with 1 bad row skipped" in form
        assert "Step" not in form
    header, *rows = csv.reader(board.to_csv().splitlines())
    assert (header[-1], {"messages" in row[-1] for row in rows}) == ("fields", {True})


@pytest.mark.filterwarnings("ignore::ppl.PplWarning")
def test_a_model_without_a_size_is_not_overlooked_among_those_near_the_base(loads):
    noisy(2).save_pretrained("far")
    noisy(2).half().save_pretrained("near")
    verdict = ppl.leaderboard(["base", "far", "near", tiny.model()], IDS[:12]).verdict
    assert "equal to the base's. Of the models that can be compared by size, none is within 2%" in verdict


def test_another_tokenizer_is_ranked_by_the_byte_against_the_base_on_every_byte(loads):
    texts = [text[:20] for text in TEXTS[:40]]
    board = ppl.leaderboard(["base", "small", "blunt"], texts, out="out")
    by_byte, by_token = board.comparisons
    small = tiny.model(vocab_size=300, context=32), tiny.tokenizer(300)
    nll = [
        sum(float(tiny.plain_nll(model, [0, *ids]).sum()) for ids in tokenizer(texts).input_ids)
        for model, tokenizer in ((tiny.model(), TOKENIZER), small)
    ]
    size = len("".join(texts).encode())
    assert (by_byte.per, by_byte.kl, by_byte.ratio) == (
        "byte",
        None,
        pytest.approx(math.exp((nll[1] - nll[0]) / size)),
    )
    gaps = {
        "base": 0,
        "small": (nll[1] - nll[0]) / size,
        "blunt": (by_token.other.nll - board.base.nll) / board.base.bytes,
    }
    assert [row.model for row in board.rows] == sorted(gaps, key=gaps.get)
    assert ("Bits/byte" in str(board), "interval of the perplexity" in board.verdict) == (True, False)
    with pytest.warns(ppl.PplWarning, match='save it with `bos="document"`'):
        ppl.leaderboard(["out/base", "small"], texts)
    assert ppl.leaderboard(["out/base-every-byte", "small"], texts).comparisons[0].ratio == pytest.approx(
        by_byte.ratio
    )


def test_each_group_has_each_models_figures_even_if_the_folder_had_no_groups(loads):
    rows = [{"text": text, "lang": "ab"[at % 2]} for at, text in enumerate(FEW)]
    Path("rows.json").write_text(json.dumps(rows))
    ppl.leaderboard(["base", "far", "near"], ppl.read("rows.json"), out="out")
    board = ppl.leaderboard(["base", "far"], ppl.read("rows.json", group_by=["lang"]), out="out")
    groups = board.comparisons[0].groups["lang"]
    assert_plain(groups["b"], tiny.model(), noisy(0.3), IDS[1:12:2])
    assert board.base.groups["lang"].keys() == {"a", "b"}
    assert "The groups by lang leave out what was scored without them: near." in str(board)
    lines = [line.split() for line in str(board).partition("By lang")[2].splitlines()]
    cells = {" ".join(line[:3]): line for line in lines}
    assert cells[f"b far {groups['b'].other.tokens}"][5] == f"{groups['b'].ratio:.4f}"
    base = plain(tiny.model(), tiny.model(), IDS[1:12:2]).nll.mean().exp()
    assert float(cells["b base (base)"][4]) == pytest.approx(float(base), rel=1e-5)
    average = np.mean([each.other.perplexity for each in groups.values()])
    assert cells["Macro average far"][3] == f"{average:.4f}"
    in_groups = [row for row in csv.DictReader(board.to_csv().splitlines()) if row["group"] == "b"]
    assert {row["model"]: float(row["perplexity"]) for row in in_groups} == pytest.approx(
        {"base": float(base), "far": groups["b"].other.perplexity}, rel=1e-5
    )


def test_without_kl_each_model_is_scored_alone_and_nothing_of_the_base_is_stored(loads):
    rows = [{"text": text[:20], "lang": "ab"[at % 2]} for at, text in enumerate(TEXTS[:40])]
    Path("rows.json").write_text(json.dumps(rows))
    source, ids = ppl.read("rows.json", group_by="lang"), TOKENIZER([row["text"] for row in rows]).input_ids
    # As a trainer saves a checkpoint: without a tokenizer.
    noisy(0.1).save_pretrained("checkpoint-20")
    with pytest.warns(ppl.PplWarning, match="no tokenizer of its own"):
        first = ppl.leaderboard(["base", "checkpoint-20", "small"], source, out="out", kl=False)
    shutil.rmtree("base")
    board = ppl.leaderboard(["out", "far"], source)
    assert board.failures == {}
    assert (loads[-1], list(Path("out").rglob("*.safetensors"))) == ("far", [])
    assert board.comparisons[1:] == first.comparisons
    for comparison, model in zip(board.comparisons, (noisy(0.3), noisy(0.1)), strict=False):
        for found, part in ((comparison, ids), (comparison.groups["lang"]["b"], ids[1::2])):
            expected = plain(tiny.model(), model, part)
            assert (found.kl, found.log_ratio) == (
                None,
                pytest.approx(float((expected.nll - expected.base_nll).mean()), rel=1e-4),
            )
    small = tiny.model(vocab_size=300, context=32), tiny.tokenizer(300)
    nll = [
        sum(float(tiny.plain_nll(model, [0, *tokenizer(row["text"]).input_ids]).sum()) for row in rows)
        for model, tokenizer in ((tiny.model(), TOKENIZER), small)
    ]
    assert (board.comparisons[2].per, *(it.nll for it in board.comparisons[2].results)) == (
        "byte",
        *map(pytest.approx, nll),
    )
    (line,) = (line.split() for line in str(board).partition("\n\n")[0].splitlines() if "checkpoint" in line)
    assert float(line[5]) == pytest.approx(float(plain(model, model, ids).nll.mean()), abs=1e-4)
    for texts, options, words in (
        (source, {"kl": True}, "saved without KL"),
        (source, {"rank_by": "kl"}, "needs the KL"),
        (source, {"stride": 8}, "another protocol"),
        (FEW, {}, "another text"),
        (ppl.read("rows.json", group_by="file"), {}, "without these groups"),
    ):
        with pytest.raises(ppl.PplError, match=words):
            ppl.leaderboard(["out", "near"], texts, **options)


def test_patterns_are_in_natural_order_and_a_revision_follows_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("ft/checkpoint-1000", "ft/checkpoint-20", "ft/checkpoint-500", "ft/out", "a@b", "c[1]"):
        Path(name).mkdir(parents=True)
    found = model_specs(
        ["ft/checkpoint-500", "ft/*", "org/model@refs/pr/1", "a@b", "c[1]"], Options(), "ft/out"
    )
    assert [(each.model, each.options.revision) for each in found] == [
        *((f"ft/checkpoint-{step}", None) for step in (500, 20, 1000)),
        *(("org/model", "refs/pr/1"), ("a@b", None), ("c[1]", None)),
    ]
    with pytest.raises(ppl.PplError, match="No file or folder matches"):
        model_specs(["a@b", "fit/*"], Options(), None)
    with pytest.raises(ppl.PplError, match="at least one model"):
        model_specs("a@b", Options(), None)
