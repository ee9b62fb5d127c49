"""What has no perplexity gets a reason, not a figure."""

import pytest
import torch
import transformers

import ppl
from tests import tiny
from tests.model import architectures

SIZES = {"vocab_size": 320, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}
NOT_CAUSAL = {
    "BERT": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, intermediate_size=16)),
    "BERT without a head": lambda: transformers.BertModel(
        transformers.BertConfig(**SIZES, intermediate_size=16)
    ),
    "DistilBERT": lambda: transformers.DistilBertForMaskedLM(transformers.DistilBertConfig(**SIZES)),
    "T5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=320, d_model=16, d_ff=16, num_layers=1, num_heads=2)
    ),
    "a bidirectional Gemma": lambda: architectures.build("gemma3_text", use_bidirectional_attention=True),
    "a Llama without a head": lambda: architectures.build("llama").model,
    "a Llama that classifies": lambda: transformers.LlamaForTokenClassification(
        architectures.build("llama").config
    ),
}


@pytest.mark.parametrize("from_disk", [False, True])
@pytest.mark.parametrize("name", NOT_CAUSAL)
def test_perplexity_needs_a_causal_model(name, from_disk, tmp_path):
    torch.manual_seed(0)
    model = NOT_CAUSAL[name]()
    if from_disk:
        model.save_pretrained(tmp_path)
    with pytest.raises(ppl.PplError, match="Perplexity needs a causal language model"):
        ppl.Scorer(tmp_path if from_disk else model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_model_that_sees_one_token_ahead_is_refused(dtype):
    model = tiny.model().to(dtype)
    model.transformer.wte.register_forward_hook(lambda _, __, vectors: vectors + vectors.roll(-1, 1) / 4)
    with pytest.raises(ppl.PplError, match="each token sees later ones"):
        ppl.Scorer(model)


def test_rounding_that_depends_on_the_place_in_a_batch_is_no_leak():
    model = tiny.model()
    model.transformer.ln_f.register_forward_hook(
        lambda _, __, hidden: hidden * (1 + 1e-3 * (torch.arange(len(hidden)) >= 2)[:, None, None])
    )
    assert ppl.Scorer(model).engine.head.name == "fused"


def test_a_model_without_weights_is_refused():
    with pytest.raises(ppl.PplError, match="meta device"):
        ppl.Scorer(tiny.model().to("meta"))


def test_what_is_no_model_is_refused():
    with pytest.raises(ppl.PplError, match="hub name, a folder or a torch module, not int"):
        ppl.Scorer(3)


def test_text_needs_a_tokenizer():
    with pytest.raises(ppl.PplError, match="Pass `tokenizer`"):
        ppl.perplexity(tiny.model(), "a penguin")
