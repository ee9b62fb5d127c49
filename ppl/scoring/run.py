"""Which models score a corpus, and under which rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ppl.core.options import Options
from ppl.core.protocols import Rules
from ppl.errors import option
from ppl.inputs.corpus import Corpus
from ppl.model.causal import CausalModel
from ppl.model.stored import Model
from ppl.scoring.batching import BatchBudget, default_batch_tokens
from ppl.tokenizing.loading import ModelTokenizer
from ppl.tokenizing.tokenizer import TextTokenizer


@dataclass(frozen=True)
class LoadedModel:
    """A model together with its tokenizer."""

    model: Model
    tokenizer: ModelTokenizer
    # A reference's states fit only the rules that it was saved under.
    rules: Rules | None = None
    # The model's own tokenizer, if it reads with another model's that has other rules.
    own_tokenizer: TextTokenizer | None = None


@dataclass(frozen=True)
class Run:
    """Models that read the same token ids in the same windows. Models with other tokenizers need other runs."""

    loaded: Sequence[LoadedModel]
    rules: Rules
    budget: BatchBudget
    # Whether each token also gets its entropy, rank and first choice.
    statistics: bool = False
    # Whether tokens with which several windows begin are read once.
    shares_prefixes: bool = True
    # Which of the head's columns start a word. If given, each token also gets their summed probability.
    word_starts: np.ndarray | None = None

    @classmethod
    def of(cls, loaded: Sequence[LoadedModel], options: Options) -> "Run":
        """With the windows of the smallest context."""
        context = min(filter(None, (each.model.context for each in loaded)), default=None)
        rules = next((each.rules for each in loaded if each.rules), None) or Rules.settle(
            options.protocol, options.window, options.stride, options.bos, context, options.special_tokens
        )
        budget = BatchBudget(options.batch_tokens or default_batch_tokens(loaded[-1].model.device))
        run = cls(loaded, rules, budget, shares_prefixes=options.share_prefixes)
        for model in run.running:
            model.check_length(rules.window, f"The window ({rules.window})", option("window"))
        return run

    def corpus(self, texts: Any, **settings: Any) -> Corpus:
        """The texts, read as this run needs them. `settings` are those of `Corpus`."""
        vocabulary = min(min(model.input_vocabulary, model.path.width) for model in self.models)
        return Corpus(texts, self.rules.protocol, self.tokenizer.chat_document, vocabulary, **settings)

    @property
    def models(self) -> list[Model]:
        return [each.model for each in self.loaded]

    @property
    def running(self) -> list[CausalModel]:
        """The models whose bodies run. The others' hidden states come from a reference."""
        return [model for model in self.models if isinstance(model, CausalModel)]

    @property
    def tokenizer(self) -> ModelTokenizer:
        return self.loaded[0].tokenizer

    @property
    def any_tokenizer(self) -> TextTokenizer | None:
        """For showing token ids as text, which any of the models' tokenizers can do."""
        return next(filter(None, (each.tokenizer.loaded_if_any for each in self.loaded)), None)


def model_numbers(runs: Sequence[Run]) -> list[range]:
    """The models of all runs are numbered in order. These are each run's numbers."""
    stops = list(accumulate(len(run.loaded) for run in runs))
    return [range(start, stop) for start, stop in pairwise([0, *stops])]
