"""A tiny Llama that does something of our choice after its head."""

import torch
from transformers import LlamaForCausalLM

from tests.model import architectures


class Tailed(LlamaForCausalLM):
    def forward(self, input_ids, **_):
        hidden = self.model(input_ids=input_ids, use_cache=False).last_hidden_state
        return _Output(logits=self.tail(self.lm_head(hidden), hidden, input_ids))


class _Output(dict):
    __getattr__ = dict.get


def with_tail(tail, dtype=torch.float32):
    """`tail(head outputs, hidden states, token ids)` gives the logits."""
    model = architectures.build("llama").to(dtype)
    model.__class__ = Tailed
    model.tail = tail
    return model
