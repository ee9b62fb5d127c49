"""Every format scores the same with its layers streamed as held whole, where it is held against its own tool."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import ppl
from tests.model import reference

HERE = Path(__file__).parent
TEXTS = reference.documents(vocabulary=32)


@pytest.mark.parametrize("folder", sorted(HERE.glob("*/*/config.json")), ids=lambda it: it.parent.name)
def test_a_format_streams(folder):
    whole, streamed = (
        ppl.Scorer(folder.parent, device="cpu", bos="never", stream_layers=it) for it in (False, True)
    )
    assert reference.our_nll(streamed, TEXTS) == pytest.approx(reference.our_nll(whole, TEXTS), abs=1e-4)
    assert streamed.engine.info == whole.engine.info
    assert streamed.engine.fingerprint() == whole.engine.fingerprint()


@pytest.mark.parametrize("name", ["integer_fixtures/gptq-desc-act", "floats/ct-fp8-blocks"])
def test_an_adapter_applies_to_a_quantized_base(name, tmp_path):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        plain = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(HERE / name))
        lora = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
        peft.get_peft_model(plain, lora).save_pretrained(tmp_path)
    by_hand = ppl.Scorer(HERE / name, device="cpu").engine.module
    expected = reference.own_nll(peft.PeftModel.from_pretrained(by_hand, tmp_path), TEXTS).sum()
    for streams in (False, True):
        options = {"device": "cpu", "bos": "never", "base_model": HERE / name, "stream_layers": streams}
        assert ppl.perplexity(tmp_path, TEXTS, **options).nll == pytest.approx(expected, rel=1e-5)


def test_a_leaderboard_scores_a_quantized_row_again_without_its_activations(tmp_path):
    base, other = (shutil.copytree(HERE / "floats/ct-fp8-kv", tmp_path / name) for name in ("base", "other"))
    reference_folder = tmp_path / "reference"
    ppl.perplexity(base, TEXTS, bos="never", device="cpu", out=reference_folder, save_reference=True)
    first, second = (
        ppl.leaderboard(
            [reference_folder, other], TEXTS, out=tmp_path / "board", device="cpu", quantize_activations=it
        )
        for it in (True, False)
    )
    assert first.comparisons[0].kl == pytest.approx(0, abs=1e-6)
    alone = ppl.perplexity(other, TEXTS, bos="never", device="cpu", quantize_activations=False)
    assert second.comparisons[0].other.nll == pytest.approx(alone.nll, rel=1e-6)
    assert second.comparisons[0].kl > 1e-5
