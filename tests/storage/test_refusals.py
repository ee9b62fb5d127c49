"""A folder takes no other run than its own, and a refusal touches nothing."""

import json
import shutil
from functools import partial

import pytest

import ppl
from tests import tiny
from tests.storage.corpus import TEXTS, Batches, assert_whole, contents, interrupted, scorer


@pytest.fixture(scope="module", params=["unfinished", "complete"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    run = partial(scorer(batch_tokens=500).score, TEXTS, out=folder)
    run() if request.param == "complete" else interrupted(run, 14)
    return folder


def with_epsilon(epsilon):
    model = tiny.model()
    model.config.layer_norm_epsilon = epsilon
    return model


@pytest.mark.parametrize(
    ("other", "texts", "message"),
    [
        (lambda: scorer(tiny.model(seed=1)), TEXTS, "another model .its weights differ"),
        (lambda: scorer(with_epsilon(0.1)), TEXTS, 'config differs in "layer_norm_epsilon"'),
        (lambda: scorer(tiny.model().bfloat16()), TEXTS, "another dtype .float32, not bfloat16"),
        (lambda: ppl.Scorer(tiny.model(), tiny.tokenizer(300)), TEXTS, "another tokenizer"),
        (lambda: scorer(stride=16), TEXTS, "stride 32, not 16"),
        (lambda: scorer(protocol="lm-eval"), TEXTS, "protocol sliding, not lm-eval"),
        (lambda: scorer(special_tokens="parse"), TEXTS, "special_tokens unset, not parse"),
        (scorer, ["changed", *TEXTS[1:]], "another text"),
        (scorer, [*TEXTS[:70], TEXTS[70].upper(), *TEXTS[71:]], "another text"),
        (scorer, TEXTS[:64], "another text"),
        (scorer, [], "another text"),
    ],
)
def test_another_run_is_refused(folder, other, texts, message):
    before = contents(folder)
    with pytest.raises(ppl.PplError, match=message):
        other().score(texts, out=folder)
    assert contents(folder) == before


def test_tokens_cannot_be_saved_where_the_run_did_not_keep_them(folder):
    before = contents(folder)
    with pytest.raises(ppl.PplError, match=r"no saved tokens|neither `save_tokens`"):
        scorer().score(TEXTS, out=folder, save_tokens=True)
    assert contents(folder) == before


def test_a_later_format_asks_for_an_upgrade(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    manifest = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(manifest | {"format": 99, "new": True}))
    with pytest.raises(ppl.PplError, match=r"format 99.*Upgrade"):
        scorer().score(TEXTS, out=tmp_path)


def test_another_adapter_of_the_same_model_is_refused(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    model = peft.get_peft_model(tiny.model(), config)
    model.add_adapter("second", config)
    scorer(model).score(TEXTS[:5], out=tmp_path)
    model.set_adapter("second")
    with pytest.raises(ppl.PplError, match="other adapters are in use"):
        scorer(model).score(TEXTS[:5], out=tmp_path)


def test_a_second_run_is_refused_while_the_first_is_alive(tmp_path):
    first, second, refusals = scorer(), scorer(), []

    def intrude(done):
        if done == 2:
            before = contents(tmp_path)
            with pytest.raises(ppl.PplError, match=r"Another run is using.*delete .*\.lock"):
                second.score(TEXTS, out=tmp_path)
            refusals.append(contents(tmp_path) == before)

    with Batches(intrude):
        assert_whole(tmp_path, first.score(TEXTS, out=tmp_path).to_dict())
    assert refusals == [True]


def test_someone_elses_files_are_not_overwritten(tmp_path):
    (tmp_path / "result.json").write_text("mine")
    with pytest.raises(ppl.PplError, match=r"result\.json.*overwritten"):
        scorer().score(TEXTS, out=tmp_path)
    with pytest.raises(ppl.PplError, match="folder that you can write in"):
        scorer().score(TEXTS, out=tmp_path / "result.json")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("result.json", "mine")]


def test_a_url_is_not_taken_for_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ppl.PplError, match="`out` is a URL"):
        scorer().score(TEXTS, out="memory://bucket/run")
    assert not list(tmp_path.iterdir())


def test_a_run_that_fails_before_it_scores_leaves_the_folder_free(tmp_path):
    with pytest.raises(ppl.PplError, match="needs 128 tokens"):
        scorer(protocol="llama.cpp").score("too short", out=tmp_path)
    assert_whole(tmp_path, scorer().score(TEXTS, out=tmp_path).to_dict())
