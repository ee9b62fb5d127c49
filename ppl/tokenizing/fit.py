"""Warn where a tokenizer that the user named is probably not the model's."""

from ppl.errors import option, warn
from ppl.tokenizing.tokenizer import TextTokenizer

# Embeddings are often padded, and a tokenizer may have a few tokens more than its model.
_LEAST_SHARE, _MOST_SHARE = 0.8, 1.05


def warn_of_another_vocabulary(
    given: TextTokenizer, own: TextTokenizer | None, model_size: int, model_name: str
) -> None:
    """`own` is the model's own tokenizer, if that is at hand. Without it, only the sizes can be compared."""
    if own is None:
        fits = _LEAST_SHARE * model_size <= len(given.hf) <= _MOST_SHARE * model_size
    else:
        # Not all need agree: a chat variant may rename its base model's reserved tokens.
        tokens, own_tokens = (each.hf.get_vocab() for each in (given, own))
        fits = sum(own_tokens.get(token) == id for token, id in tokens.items()) >= _LEAST_SHARE * len(
            own_tokens
        )
    if not fits:
        warn(
            f"The tokenizer has another vocabulary than {model_name}, so its ids may mean other tokens to the "
            f"model. Check {option('tokenizer')}."
        )
