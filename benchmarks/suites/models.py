"""Whole models for the end-to-end suites: one from the hub, and random ones of real shapes that need no network."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.suites.texts import offline_tokenizer
from benchmarks.support import heads


@dataclass(frozen=True)
class Loaded:
    model: Any
    tokenizer: Any


@dataclass(frozen=True)
class Pretrained:
    name: str
    repository: str

    def __str__(self) -> str:
        return self.name

    def build(self, device: torch.device, dtype: torch.dtype) -> Loaded:
        model = AutoModelForCausalLM.from_pretrained(self.repository, dtype=dtype)
        return Loaded(model.to(device), AutoTokenizer.from_pretrained(self.repository))


@dataclass(frozen=True)
class RandomWeights:
    head: heads.Shape
    model_type: str
    body: dict[str, int] = field(hash=False)

    @property
    def name(self) -> str:
        return f"{self.head.name} shape"

    def __str__(self) -> str:
        return self.name

    @property
    def config(self) -> Any:
        sizes = {"hidden_size": self.head.hidden_size, "vocab_size": self.head.vocab_size, **self.body}
        return AutoConfig.for_model(self.model_type, tie_word_embeddings=False, **sizes)

    def build(self, device: torch.device, dtype: torch.dtype) -> Loaded:
        torch.manual_seed(0)
        with device:
            model = AutoModelForCausalLM.from_config(self.config, dtype=dtype).eval()
        # Logits with a deviation of 3. Under flat ones, scoring the wrong tokens would give the right sum.
        torch.nn.init.normal_(model.get_output_embeddings().weight, std=3 / self.head.hidden_size**0.5)
        return Loaded(model, offline_tokenizer(self.head.vocab_size))


Model = Pretrained | RandomWeights


def _body(layers: int, mlp: int, heads: int, key_heads: int, head_dim: int) -> dict[str, int]:
    return {
        "num_hidden_layers": layers,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_dim,
    }


DISTILGPT2 = Pretrained("distilgpt2", "distilbert/distilgpt2")
SMOLLM2 = Pretrained("SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
GEMMA_3_MODEL = RandomWeights(
    heads.GEMMA_3, "gemma3_text", _body(18, 2048, 4, 1, 256) | {"sliding_window": 512}
)
QWEN_3_MODEL = RandomWeights(heads.QWEN_3, "qwen3", _body(28, 3072, 16, 8, 128))
LLAMA_3_MODEL = RandomWeights(heads.LLAMA_3, "llama", _body(32, 14336, 32, 8, 128))
LLAMA_3_1B_MODEL = RandomWeights(
    heads.Shape("Llama 3.2 1B", 2048, 128256), "llama", _body(16, 8192, 32, 8, 64)
)
TINY_MODEL = RandomWeights(heads.TINY, "llama", _body(1, 32, 2, 2, 16))


@functools.lru_cache(maxsize=1)
def load(model: Model, device: torch.device) -> Loaded:
    return model.build(device, heads.benchmark_dtype(device))
