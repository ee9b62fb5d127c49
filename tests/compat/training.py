"""A real Trainer for a tiny model with dropout, and what it logs."""

import math

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments, default_data_collator

from tests import tiny

TEXTS = [tiny.prose(words, seed=words) for words in (60, 8, 30)]
ROWS = [
    {"input_ids": ids, "labels": ids}
    for ids in torch.randint(320, (16, 12), generator=torch.Generator().manual_seed(0))
]


class Reporter(TrainerCallback):
    """Stands where TensorBoard and its kin do: before the user's callbacks."""

    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **_):
        self.logs.append(logs | {"step": state.global_step})


def trainer(folder, callbacks, model=None, **settings):
    defaults = {
        "max_steps": 5,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.03,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return Trainer(
        model or tiny.model(),
        TrainingArguments(str(folder), **defaults | settings),
        default_data_collator,
        train_dataset=ROWS,
        eval_dataset=ROWS[:2],
        processing_class=tiny.tokenizer(),
        callbacks=callbacks,
    )


def trained(*arguments, **settings):
    result = trainer(*arguments, **settings)
    result.train()
    return result


def logged(logs, key="eval_perplexity"):
    return [(entry["step"], entry[key]) for entry in logs if key in entry]


def plain_perplexity(model, window=64, stride=32):
    rows = tiny.tokenizer()(TEXTS)["input_ids"]
    nlls, counts = zip(*(tiny.plain_sliding(model.eval(), ids, window, stride) for ids in rows), strict=True)
    return math.exp(sum(nlls) / sum(counts))
