"""Whether two tokenizers are the same, or at least share a vocabulary."""

from collections.abc import Iterable

from ppl.core.options import Options
from ppl.core.protocols import LM_EVAL, PROTOCOLS, SLIDING
from ppl.tokenizing.tokenizer import TextTokenizer

# The attributes that decide a text's ids, and how an error describes a difference in each.
_ASPECTS = {
    "digest": "the vocabulary or the rules for splitting differ",
    "added": "the tokens added to each text differ",
    "prefix": "the prefix tokens differ",
}
# Embeddings are often padded, and a tokenizer may have a few tokens more than its model.
_LEAST_OVERLAP, _MOST_OVERLAP = 0.8, 1.05


def tokenizer_difference(
    first: TextTokenizer, second: TextTokenizer, aspects: Iterable[str] = _ASPECTS
) -> str | None:
    """A description of the first of `aspects` in which two tokenizers differ. None if they are the same."""
    for name in aspects:
        if getattr(first, name) != getattr(second, name):
            return f"{_ASPECTS[name]} ({getattr(first, name)} and {getattr(second, name)})"
    return None


def aspects_in_use(first: TextTokenizer, second: TextTokenizer, options: Options) -> list[str]:
    """The aspects in which a difference between these two would change the ids or windows under `options`."""
    aspects = ["digest"]
    if options.bos == "never":
        return aspects
    is_bos_settled = options.bos != "auto" or (
        options.protocol == SLIDING.name
        and all(it.adds_bos or it.has_bos_in_template for it in (first, second))
    )
    same_bos_rule = is_bos_settled or first.adds_bos == second.adds_bos
    same_start = same_bos_rule and first.added[0][1:] == second.added[0][1:]
    if PROTOCOLS[options.protocol].calls_tokenizer or not same_start:
        aspects.append("added")
    if first.adds_bos or second.adds_bos or options.bos != "auto" or options.protocol == LM_EVAL.name:
        aspects.append("prefix")
    return aspects


def have_same_vocabulary(first: TextTokenizer, second: TextTokenizer) -> bool:
    """Whether each id means the same token to both, whatever their rules for splitting a text."""
    # A converter to GGUF pads the vocabulary, and may write the spaces in an added token plainly.
    is_converted = bool(first.gguf_name) != bool(second.gguf_name)

    def entries(tokenizer: TextTokenizer) -> set[tuple[str, int]]:
        left_out = {} if is_converted else tokenizer.special_tokens
        vocabulary = tokenizer.hf.get_vocab()
        return {(token.replace("▁", " "), id) for token, id in vocabulary.items() if id not in left_out}

    fewer, more = sorted((entries(first), entries(second)), key=len)
    return fewer <= more if is_converted else fewer == more


def fits_model(given: TextTokenizer, own: TextTokenizer | None, model_vocabulary: int) -> bool:
    """Whether `given` could be a model's tokenizer. Without the model's `own`, only the sizes are compared."""
    if own is None:
        return _LEAST_OVERLAP * model_vocabulary <= len(given.hf) <= _MOST_OVERLAP * model_vocabulary
    # Not all need agree: a chat variant may rename its base model's reserved tokens.
    shared = given.hf.get_vocab().items() & (own_tokens := own.hf.get_vocab()).items()
    return len(shared) >= _LEAST_OVERLAP * len(own_tokens)
