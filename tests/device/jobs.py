"""Every verb as a job on tiny checkpoints. A job takes their folder and some options, and gives its numbers.

A feature that touches the device adds its job to `JOBS`, and then runs on every placement.
"""

import tempfile
from pathlib import Path

import torch

import ppl
from benchmarks.suites import gguf_file
from tests import tiny
from tests.chats import TEMPLATE
from tests.model import architectures

_SHAPE = {"max_position_embeddings": 512, "num_key_value_heads": 2}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}


def save_models(folder):
    """`base`, `other` and `sliding` are in float32, and the models that are named for a dtype are `base` in that."""
    import peft

    tokenizer, base = tiny.tokenizer(), architectures.build("llama", **_SHAPE)
    tokenizer.chat_template = TEMPLATE
    models = {
        "base": base,
        "other": architectures.build("llama", 1, **_SHAPE),
        "sliding": architectures.build("gemma3_text", **_SHAPE, **_SLIDING),
        "bfloat16": architectures.build("llama", **_SHAPE).bfloat16(),
        "float16": architectures.build("llama", **_SHAPE).half(),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    gguf_file.write(folder / "base.gguf", architectures.build("llama", **_SHAPE), tokenizer, "Q8_0")
    base.name_or_path = str(folder / "base")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        peft.get_peft_model(base, lora).save_pretrained(folder / "adapter")
    return folder


def texts(count):
    return [tiny.prose(12, seed) for seed in range(count)]


def items(count, header=60):
    return [
        {
            "prompt": f"{tiny.prose(header)} {tiny.prose(12, seed + 1)}",
            "choices": [f" {tiny.prose(3, 100 + 3 * seed + at)}" for at in range(3)],
        }
        for seed in range(count)
    ]


def score(folder, count, **options):
    return [ppl.perplexity(folder / "base", texts(count), **options).nll]


def long_text(folder, count, **options):
    return [ppl.perplexity(folder / "sliding", tiny.prose(12 * count), window=32, **options).nll]


def gguf(folder, count, **options):
    return [ppl.perplexity(folder / "base.gguf", texts(count), **options).nll]


def chats(folder, count, **options):
    rows = [[{"role": "user", "content": "and"}, {"role": "assistant", "content": it}] for it in texts(count)]
    return [ppl.perplexity(folder / "base", [{"messages": row} for row in rows], **options).nll]


def tokens(folder, count, **options):
    scores = ppl.Scorer(folder / "base", window=32, **options).tokens(tiny.prose(12 * count))
    return [number for token in list(scores)[1:] for number in (token.logprob, token.entropy)]


def metrics(folder, count, **options):
    documents = ppl.Scorer(folder / "base", **options).documents(texts(count), metrics="min-k++")
    return [document.metrics["min-k++"] for document in documents]


def words(folder, count, **options):
    scorer = ppl.Scorer(folder / "base", **options)
    return [word.logprob for word in scorer.words(texts(count), bow_correction=True)]


def choose(folder, count, **options):
    return _choices(folder / "base", count, options)


def choose_past_a_sliding_window(folder, count, **options):
    return _choices(folder / "sliding", count, options)


def _choices(model, count, options):
    found = ppl.Scorer(model, **options).choose(items(count))
    return [logprob for item in found.items for logprob in item.logprobs]


def compare(folder, count, **options):
    return _numbers(ppl.compare(folder / "base", folder / "other", texts(count), **options))


def adapter(folder, count, **options):
    return _numbers(ppl.compare(folder / "base", folder / "adapter", texts(count), **options))


def reference(folder, count, **options):
    with tempfile.TemporaryDirectory() as out:
        ppl.perplexity(folder / "base", texts(count), out=out, save_reference=True, **options)
        return _numbers(ppl.compare(Path(out), folder / "other", texts(count), **options))


def leaderboard(folder, count, **options):
    board = ppl.leaderboard(
        [folder / name for name in ("base", "other", "base.gguf")], texts(count), **options
    )
    return [number for comparison in board.comparisons for number in _numbers(comparison)]


def leaderboard_without_kl(folder, count, **options):
    board = ppl.leaderboard([folder / "base", folder / "other"], texts(count), kl=False, **options)
    return [result.nll for result in board.comparisons[0].results]


def _numbers(comparison):
    return [comparison.base.nll, comparison.other.nll, comparison.kl]


JOBS = {
    job.__name__: job
    for job in (
        score,
        long_text,
        gguf,
        chats,
        tokens,
        metrics,
        words,
        choose,
        choose_past_a_sliding_window,
        compare,
        adapter,
        reference,
        leaderboard,
        leaderboard_without_kl,
    )
}
