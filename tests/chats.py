"""Chats, a template that writes every part of them, and a way to see which text is scored."""

from itertools import groupby

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import ppl
from tests import tiny

MODEL = tiny.model(context=1024, width=8)
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
CUE = "{% if add_generation_prompt %}<open>assistant:{% endif %}"
TURN = "<open>{{ m.role }}:{{ m.content }}" + CALLS + "<close>"
TEMPLATE = "{{ tools | tojson if tools }}{% for m in messages %}" + TURN + "{% endfor %}" + CUE


def tokenizer_with(template=TEMPLATE):
    """One token for each byte, and one for each piece of markup."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: id for id, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.add_tokens(["<open>", "<close>", "<call>", "<think>", "</think>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def scorer_with(template=TEMPLATE, **options):
    return ppl.Scorer(MODEL, tokenizer_with(template), **options)


def shown(scorer, document):
    """The document as the model reads it, with its scored tokens between « and »."""
    runs = groupby(scorer.tokens(document), lambda token: token.logprob is not None)
    return "".join(("«{}»" if scored else "{}").format("".join(t.text for t in run)) for scored, run in runs)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}
