"""Keep a tokenizer in a folder, so that it reads the same after its model is gone."""

import json
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from ppl.checkpoints.locating import Checkpoint
from ppl.tokenizing.loading import load_tokenizer
from ppl.tokenizing.tokenizer import FastTokenizer, TextTokenizer

_DEFINITION = "tokenizer.json"
_SETTINGS = "settings.json"


def save_tokenizer(text_tokenizer: TextTokenizer, folder: Path) -> None:
    """A fast tokenizer is saved without its class, which would build it anew and might be the model's own code."""
    tokenizer = text_tokenizer.hf
    if not isinstance(text_tokenizer, FastTokenizer):
        tokenizer.save_pretrained(folder)
        return
    tokenizer.backend_tokenizer.save(str(folder / _DEFINITION), pretty=False)
    settings = tokenizer.special_tokens_map | {"chat_template": tokenizer.chat_template}
    (folder / _SETTINGS).write_text(json.dumps(settings))


def read_tokenizer(folder: Path, trust_remote_code: bool) -> TextTokenizer:
    if not (folder / _SETTINGS).exists():
        return load_tokenizer(Checkpoint(str(folder.absolute()), None, trust_remote_code))
    settings = json.loads((folder / _SETTINGS).read_bytes())
    # Only these: transformers takes other keywords for files to read.
    known = {name: value for name, value in settings.items() if name.endswith(("_token", "chat_template"))}
    return TextTokenizer.of(PreTrainedTokenizerFast(tokenizer_file=str(folder / _DEFINITION), **known))
