"""An adapter against its own base."""

import peft
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import ppl
from ppl.api.pairs import load_pair
from ppl.api.specs import ModelSpec
from ppl.core.options import Options
from tests import tiny
from tests.analysis.reference import TEXTS, plain
from tests.model import architectures

TOKENIZER = tiny.tokenizer()
FEW = TEXTS[:12]


def adapt(model):
    config = LoraConfig(
        task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return get_peft_model(model, config).eval()


def assert_like_two_copies(found, base, other):
    expected = plain(base, other, TOKENIZER(FEW).input_ids)
    assert expected.kl.mean() > 1e-3
    assert (found.base.nll, found.other.nll, found.kl) == pytest.approx(
        (float(expected.base_nll.sum()), float(expected.nll.sum()), float(expected.kl.mean())), rel=1e-4
    )


def test_a_saved_adapter_and_its_base_share_one_copy_of_the_weights(tmp_path):
    base, adapter = tiny.save(tmp_path / "base"), str(tmp_path / "adapter")
    adapted = adapt(AutoModelForCausalLM.from_pretrained(base))
    adapted.save_pretrained(adapter)
    found = ppl.compare(base, adapter, FEW)
    assert_like_two_copies(found, tiny.model(), adapted)
    sizes = [next((tmp_path / name).glob("*.safetensors")).stat().st_size for name in ("base", "adapter")]
    assert [found.base.model_bytes, found.other.model_bytes] == sizes
    assert found.base.bits_per_weight == 32
    assert_like_two_copies(ppl.compare(adapter, base, FEW), adapted, tiny.model())
    first, second = load_pair(*(ModelSpec(name, None, Options.parse({})) for name in (base, adapter)))
    assert first.engine.module is second.engine.module


def test_a_base_without_a_tokenizer_is_compared_with_its_adapter_on_token_ids(tmp_path):
    tiny.model().save_pretrained(tmp_path / "base")
    adapted = adapt(AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    adapted.save_pretrained(tmp_path / "adapter")
    found = ppl.compare(tmp_path / "base", tmp_path / "adapter", TOKENIZER(FEW).input_ids)
    assert_like_two_copies(found, tiny.model(), adapted)


@pytest.mark.parametrize("kind", ["layer_replication", "kasa_config", "init_lora_weights"])
def test_an_adapter_that_reshapes_its_base_never_stands_for_it(kind, tmp_path):
    if not hasattr(LoraConfig, kind):
        pytest.skip("needs a later peft")
    values = {"layer_replication": [(0, 2), (1, 2)], "init_lora_weights": "pissa"}
    config = LoraConfig(task_type="CAUSAL_LM", **{kind: values.get(kind) or peft.KasaConfig()})
    base, adapter, ids = tmp_path / "base", tmp_path / "adapter", list(range(20, 50))
    model = architectures.build("llama", num_hidden_layers=2)
    model.save_pretrained(base)
    expected = pytest.approx(float(tiny.plain_nll(model, ids).sum()), rel=1e-5)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    adapted.save_pretrained(adapter)
    assert ppl.compare(base, adapter, [ids]).base.nll == expected
    assert ppl.leaderboard([base, adapter, base], [ids]).comparisons[1].other.nll == expected
    with pytest.raises(ppl.PplError, match="cannot be switched off"):
        ppl.compare(adapted.get_base_model(), adapted, [ids])


def test_a_live_adapter_is_switched_off_for_its_base_and_on_again_afterwards():
    adapted = adapt(tiny.model())
    found = ppl.compare(adapted.get_base_model(), adapted, FEW, tokenizer=TOKENIZER)
    assert_like_two_copies(found, tiny.model(), adapted)


def test_a_merged_adapter_is_refused_since_its_base_is_gone():
    adapted = adapt(tiny.model())
    adapted.merge_adapter()
    with pytest.raises(ppl.PplError, match="merged into its base"):
        ppl.compare(adapted.get_base_model(), adapted, FEW, tokenizer=TOKENIZER)
