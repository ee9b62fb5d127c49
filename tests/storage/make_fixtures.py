"""Write the run folders of format-N/ with the release that introduced that format.

    git worktree add ../release COMMIT
    PYTHONPATH=../release:../release/kernels python tests/storage/make_fixtures.py tests/storage/format-N

It uses the public interface alone, and leaves folders that exist as they are. The model is format-1/model,
and the text is format-1/rows.json.
"""

import contextlib
import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ppl

INPUTS = Path(__file__).with_name("format-1")
# Each run's name, the tokenizer of its second model if it has one, and its further keywords.
RUNS = {
    "": (None, {}),
    "tokens-": (None, {"save_tokens": True}),
    "pair-": ("same", {}),
    "pair-tokens-": ("same", {"save_tokens": True}),
    "two-tokenizers-": ("another", {}),
}


def model_and_tokenizer():
    model, tokenizer = (
        kind.from_pretrained(INPUTS / "model") for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    # The result would otherwise name the folder of this checkout.
    model.name_or_path = "model"
    return model, tokenizer


def other_model(which_tokenizer):
    """The first model with its last norm doubled, which is exact in any version of torch."""
    model, tokenizer = model_and_tokenizer()
    with torch.no_grad():
        model.transformer.ln_f.weight *= 2
    if which_tokenizer == "another":
        tokenizer.backend_tokenizer.pre_tokenizer.use_regex = False
    return model, tokenizer


def run(name, folder, rows):
    which_tokenizer, keywords = RUNS[name]
    model, tokenizer = model_and_tokenizer()
    if which_tokenizer is None:
        return ppl.perplexity(model, rows, tokenizer=tokenizer, out=folder, **keywords)
    other, other_tokenizer = other_model(which_tokenizer)
    return ppl.compare(
        model, other, rows, tokenizer=tokenizer, other_tokenizer=other_tokenizer, out=folder, **keywords
    )


if __name__ == "__main__":
    rows = json.loads((INPUTS / "rows.json").read_bytes())
    for name in RUNS:
        complete, unfinished = (Path(sys.argv[1], name + state) for state in ("complete", "unfinished"))
        if not complete.exists():
            run(name, complete, rows)
        if not unfinished.exists():
            # A bad row stops the run, after the first chunk of 64 documents has been saved.
            with contextlib.suppress(ppl.PplError):
                run(name, unfinished, [*rows[:70], 0.5])
        for folder in (complete, unfinished):
            (folder / ".lock").unlink(missing_ok=True)
