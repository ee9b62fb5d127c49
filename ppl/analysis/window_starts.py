"""A token just after a window's start can cost much only because the model was not shown what came before."""

import numpy as np

from ppl.scoring.token_table import TokenTable

# A token with more context than this no longer counts as at the start.
MOST_CONTEXT = 8


def short_contexts(scores: TokenTable) -> np.ndarray:
    """The tokens of context that each row had, if a window's start left it only a few, and otherwise 0."""
    is_short = (window_offsets(scores) > 0) & (scores["context"] <= MOST_CONTEXT)
    return np.where(is_short, scores["context"], 0)


def window_offsets(scores: TokenTable) -> np.ndarray:
    """All 0 for figures that were saved in format 1, which does not say where its windows begin."""
    return scores["window_offset"] if "window_offset" in scores else np.zeros(len(scores), int)
