"""The tokenizer of a GGUF file, built to give the ids that llama.cpp gives."""

from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from ppl.checkpoints.gguf_file import GgufFile
from ppl.errors import PplError, option

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_SPACE = "▁"

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_SIGNS, _SIGNS_OR_SLASH = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
# The letters that have a case, as DeepSeek's tokenizer lists them.
_DEEPSEEK_LETTERS = (
    "A-Za-zµÀ-ÖØ-öø-ƺƼ-ƿǄ-ʓʕ-ʯͰ-ͳͶͷͻ-ͽͿΆΈ-ΊΌΎ-ΡΣ-ϵϷ-ҁҊ-ԯԱ-ՖႠ-ჅᎠ-Ᏽᏸ-ᏽᲐ-ᲺᲽ-Ჿᴀ-ᴫᵫ-ᵷᵹ-ᶚḀ-ἕἘ-Ἕἠ-"
    "ὅὈ-Ὅὐ-ὗὙὛὝὟ-\u1f7dᾀ-ᾴᾶ-ᾼ\u1fbeῂ-ῄῆ-ῌῐ-\u1fd3ῖ-\u1fdbῠ-Ῥῲ-ῴῶ-ῼℂℇℊ-ℓℕℙ-ℝℤ\u2126ℨ\u212a-ℭ"
    "ℯ-ℴℹℼ-ℿⅅ-ⅉⅎↃↄⰀ-ⱻⱾ-ⳤⳫ-ⳮⳲⳳꙀ-ꙭꚀ-ꚛꜢ-ꝯꝱ-ꞇꞋ-ꞎꭰ-ꮿﬀ-ﬆﬓ-ﬗＡ-Ｚａ-ｚ𐐀-𐑏𐒰-𐓓𐓘-𐓻\U00010c80-\U00010cb2\U00010cc0"
    "-\U00010cf2𑢠-𑣟\U0001e900-\U0001e943"
)
_CJK = "[一-龥ࠀ-一가-퟿]+"


def _or_spaces(*patterns: str) -> str:
    return "|".join([*patterns, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


@dataclass(frozen=True)
class _Family:
    """How a byte-level vocabulary cuts text into words. The file gives only a name for it."""

    names: str
    # Each cuts the pieces of the one before. None at all stands for GPT-2's own.
    patterns: tuple[str, ...]
    # Whether a word that is in the vocabulary skips the merges.
    skips_merges: bool = False
    # Whether a BOS is added unless the file forbids it.
    adds_bos: bool = False


_LLAMA3 = _or_spaces(_ENDINGS, _LEAD + r"\p{L}+", _THREE_DIGITS, _SIGNS)
TEKKEN_PATTERN = _or_spaces(*_CASED_WORDS, _DIGIT, _SIGNS_OR_SLASH)
_FAMILIES = (
    _Family("gpt-2 phi-2 mpt olmo jais trillion exaone4 gigachat a.x-4.0 mellum granite-docling", ()),
    _Family("smollm starcoder refact command-r codeshell exaone minerva-7b", (_DIGIT, _GPT2)),
    _Family(
        "llama3 llama-v3 llama-bpe falcon3 falcon-h1 pixtral midm-2.0 lfm2",
        (_LLAMA3,),
        skips_merges=True,
        adds_bos=True,
    ),
    _Family("dbrx smaug-bpe chatglm-bpe", (_LLAMA3,)),
    _Family("glm4 glm5", (_LLAMA3,), skips_merges=True),
    _Family(
        "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 hunyuan solar-open",
        (_or_spaces(_ENDINGS, _LEAD + r"\p{L}+", _DIGIT, _SIGNS),),
    ),
    _Family(
        "qwen35",
        (_or_spaces(_ENDINGS, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),),
    ),
    _Family("tekken", (TEKKEN_PATTERN,), skips_merges=True, adds_bos=True),
    _Family(
        "gpt-4o llama4 kanana2 talkie minimax-m2",
        (_or_spaces(*(f"{word}{_ENDINGS}?" for word in _CASED_WORDS), _THREE_DIGITS, _SIGNS_OR_SLASH),),
    ),
    _Family("deepseek-coder", (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    _Family(
        "deepseek-llm",
        (
            r"[\r\n]",
            rf"\s?[{_DEEPSEEK_LETTERS}]+",
            "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+",
            r"\s+$",
            _CJK,
            r"\p{N}+",
        ),
    ),
    _Family(
        "deepseek-v3",
        (
            _THREE_DIGITS,
            "[一-龥\u3040-ゟ゠-ヿ]+",
            _or_spaces(
                r"[!-/:-@\[-`{-~][A-Za-z]+",
                r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
                r" ?[\p{P}\p{S}]+[\r\n]*",
            ),
        ),
    ),
    _Family(
        "kimi-k2",
        (_or_spaces(r"\p{Han}+", _LEAD + r"[\p{L}&&[^\p{Han}]]+" + _ENDINGS + "?", _THREE_DIGITS, _SIGNS),),
    ),
    _Family("bloom poro-chat gpt3-finnish", (r" ?[^(\s|.,!?…。，、।۔،)]+",)),
    _Family("falcon", (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    _Family("default", (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
)


def tokenizer_of(file: GgufFile) -> PreTrainedTokenizerFast:
    keys = {name.removeprefix("tokenizer.ggml."): value for name, value in file.keys.items()}
    kind = keys.get("model")
    if kind == "gpt2":
        family = _family(file.name, keys.get("pre") or "default")
        backend, adds_bos = _byte_level(keys, family), keys.get("add_bos_token", family.adds_bos)
    elif kind == "llama":
        keys = {"bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0, "add_space_prefix": True} | keys
        backend, adds_bos = _sentencepiece(keys), keys.get("add_bos_token", True)
    elif kind == "gemma4":
        # llama.cpp overrides the key here, since the first files of Gemma 4 had it wrong.
        backend, adds_bos = _sentencepiece(keys), True
    else:
        raise _unknown(file.name, f'a tokenizer of the kind "{kind}"')
    tokens = keys["tokens"]
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=token_type != _USER_DEFINED)
            for token, token_type in zip(tokens, keys.get("token_type", ()), strict=False)
            if token_type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    ids = {name: keys.get(f"{name}_id") for name in ("bos_token", "eos_token")}
    if adds_bos and (bos := ids["bos_token"]) is not None:
        put_bos_first(backend, bos)
    named = {name: tokens[id] for name, id in ids.items() if id is not None}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=keys.get("tokenizer.chat_template"), **named
    )


def put_bos_first(backend: Tokenizer, bos: int) -> None:
    template = {"id": "bos", "ids": [bos], "tokens": [backend.id_to_token(bos)]}
    backend.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[template])


def lacks_pre_tokenizer(file: GgufFile) -> bool:
    """Whether the file leaves llama.cpp to guess how its text is cut into words."""
    is_byte_level = file.keys.get("tokenizer.ggml.model") == "gpt2"
    return is_byte_level and (file.keys.get("tokenizer.ggml.pre") or "default") == "default"


def _family(file: str, name: str) -> _Family:
    for family in _FAMILIES:
        if name in family.names.split():
            return family
    raise _unknown(file, f'the pre-tokenizer "{name}"')


def _unknown(file: str, what: str) -> PplError:
    return PplError(
        f'"{file}" has {what}, which cannot be rebuilt from a GGUF file. '
        f"Name the original model's tokenizer with {option('tokenizer')}."
    )


def _byte_level(keys: dict[str, Any], family: _Family) -> Tokenizer:
    backend = Tokenizer(
        models.BPE(_vocabulary(keys), _listed_merges(keys), ignore_merges=family.skips_merges)
    )
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in family.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splits)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes]) if splits else to_bytes
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(keys: dict[str, Any]) -> Tokenizer:
    vocabulary, unknown = _vocabulary(keys), keys.get("unknown_token_id")
    merges = (
        _listed_merges(keys) if keys["model"] == "gemma4" else _scored_merges(vocabulary, keys.get("scores"))
    )
    unknown_token = None if unknown is None else keys["tokens"][unknown]
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown_token, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.get("add_space_prefix"):
        encoding.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return backend


def _vocabulary(keys: dict[str, Any]) -> dict[str, int]:
    return {token: id for id, token in enumerate(keys["tokens"])}


def _listed_merges(keys: dict[str, Any]) -> list[tuple[str, str]]:
    cuts = ((merge, merge.index(" ", 1)) for merge in keys["merges"])
    return [(merge[:at], merge[at + 1 :]) for merge, at in cuts]


def _scored_merges(vocabulary: dict[str, int], scores: list[float] | None) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that make a token, the token with the best score first."""
    best_first = sorted(vocabulary, key=lambda token: -scores[vocabulary[token]] if scores else 0)
    cuts = ((token[:at], token[at:]) for token in best_first for at in range(len(token) - 1, 0, -1))
    return [(left, right) for left, right in cuts if left in vocabulary and right in vocabulary]
