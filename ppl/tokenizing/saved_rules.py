"""Make a tokenizer follow its tokenizer.json, which holds the rules that its model was trained with.

Most classes of transformers take only the vocabulary from that file, and put their own rules around it.
"""

import json
from typing import Any

from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ppl.checkpoints.locating import Checkpoint
from ppl.tokenizing.gguf import TEKKEN_PATTERN, put_bos_first
from ppl.tokenizing.tokenizer import FastTokenizer, TextTokenizer

_MISTRAL_FAMILIES = ("mistral", "ministral", "pixtral", "voxtral")
_LEAST_TEKKEN_VOCABULARY = 100_000


def with_saved_rules(rebuilt: TextTokenizer, checkpoint: Checkpoint) -> TextTokenizer:
    """The tokenizer with its saved rules. That is `rebuilt` if it has them, which keeps its digest when passed live."""
    # A class that comes with the model is its publisher's word too.
    is_own_code = type(rebuilt.hf).__module__.startswith("transformers_modules.")
    if is_own_code or (file := checkpoint.file("tokenizer.json")) is None:
        return rebuilt
    tokenizer, saved = rebuilt.hf, Tokenizer.from_file(str(file))
    _correct_mistral_pattern(saved, _read_setting(checkpoint, "config.json", "model_type") or "")
    if isinstance(saved.model, models.BPE):
        # Dropout is for training, and would give other ids at each call.
        saved.model.dropout = None
    # tokenizer_config.json may add tokens that the file lacks.
    saved.add_tokens([token for _, token in sorted(tokenizer.added_tokens_decoder.items())])
    # DeepSeek leaves the BOS to this setting, which transformers ignores beside a tokenizer.json since version 5.
    wants_bos = _read_setting(checkpoint, "tokenizer_config.json", "add_bos_token")
    if wants_bos and tokenizer.bos_token_id is not None and not saved.num_special_tokens_to_add(False):
        put_bos_first(saved, tokenizer.bos_token_id)
    if isinstance(rebuilt, FastTokenizer) and _have_same_rules(saved, tokenizer.backend_tokenizer):
        return rebuilt
    roles = {name: token for name, token in tokenizer.special_tokens_map.items() if name.endswith("_token")}
    corrected = TextTokenizer.of(
        PreTrainedTokenizerFast(tokenizer_object=saved, chat_template=tokenizer.chat_template, **roles)
    )
    corrected.rebuilt = rebuilt
    return corrected


def _read_setting(checkpoint: Checkpoint, file: str, name: str) -> Any:
    path = checkpoint.file(file)
    return None if path is None else json.loads(path.read_bytes()).get(name)


def _correct_mistral_pattern(tokenizer: Tokenizer, model_type: str) -> None:
    """Mistral published some Tekken tokenizers with Llama 3's pattern.

    The vocabulary gives them away: that pattern groups digits, and Tekken has no token of two digits.
    """
    is_mistral = model_type.startswith(_MISTRAL_FAMILIES) or tokenizer.token_to_id("<SPECIAL_999>") == 999
    steps: Any = tokenizer.pre_tokenizer
    if (
        is_mistral
        and isinstance(steps, pre_tokenizers.Sequence)
        and rb"\\p{N}{1,3}" in steps.__getstate__()
        and tokenizer.token_to_id("10") is None
        and tokenizer.get_vocab_size() > _LEAST_TEKKEN_VOCABULARY
    ):
        tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex(TEKKEN_PATTERN), "isolated")


def _have_same_rules(first: Tokenizer, second: Tokenizer) -> bool:
    def rules(tokenizer: Tokenizer) -> list[Any]:
        parts = json.loads(tokenizer.to_str())
        return [
            [_without_form(parts[name]) for name in ("normalizer", "pre_tokenizer")],
            {name: value for name, value in parts["model"].items() if value},
            [(token["id"], token["content"]) for token in parts["added_tokens"]],
            tokenizer.num_special_tokens_to_add(False) and tokenizer.encode("").ids,
        ]

    return rules(first) == rules(second)


def _without_form(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer or a pre-tokenizer as a flat list of steps, without the setting that changes only offsets."""
    if step is None:
        return []
    if step["type"] == "Sequence":
        inner = step.get("normalizers") or step.get("pretokenizers") or []
        return [each for part in inner for each in _without_form(part)]
    return [{name: value for name, value in step.items() if name != "trim_offsets"}]
