"""The engines, the tokenizer and the rules with which one pass over a corpus is scored."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ppl.core.options import Options
from ppl.core.protocols import Rules
from ppl.errors import option
from ppl.inputs.corpus import Corpus
from ppl.model.batches import default_batch_tokens
from ppl.model.engine import Engine
from ppl.scoring.batching import BatchBudget
from ppl.tokenizing.loading import ModelTokenizer
from ppl.tokenizing.tokenizer import TextTokenizer


@dataclass(frozen=True)
class LoadedModel:
    """An engine with its tokenizer."""

    engine: Engine
    tokenizer: ModelTokenizer
    # A reference's hidden states fit only the rules and the shards that it was saved with.
    rules: Rules | None = None
    shards: Sequence[int] | None = None
    # The model's own tokenizer, if it reads with another model's that has other rules.
    own_tokenizer: TextTokenizer | None = None


@dataclass(frozen=True, eq=False)
class Run:
    """One or two models that read the same token ids in the same windows. Two tokenizers need two runs."""

    models: Sequence[LoadedModel]
    rules: Rules
    budget: BatchBudget
    # Whether tokens with which several windows begin are read once.
    shares_prefixes: bool = True

    @classmethod
    def of(cls, models: Sequence[LoadedModel], options: Options) -> "Run":
        """The run of these models. By default, the window fits the smallest context."""
        engines = [model.engine for model in models]
        context = min(filter(None, (engine.info.context for engine in engines)), default=None)
        rules = next((model.rules for model in models if model.rules), None) or Rules.settle(
            options.protocol, options.window, options.stride, options.bos, context, options.special_tokens
        )
        for engine in engines:
            engine.check_length(rules.window, f"The window ({rules.window})", option("window"))
        budget = BatchBudget(options.batch_tokens or default_batch_tokens(engines[-1].device))
        return cls(models, rules, budget, options.share_prefixes)

    def corpus(self, texts: Any, **settings: Any) -> Corpus:
        """The texts, read as this run needs them. `settings` are those of `Corpus`."""
        vocabulary = min(min(engine.info.input_vocabulary, engine.head.width) for engine in self.engines)
        shards = next((model.shards for model in self.models if model.shards), None)
        return Corpus(
            texts, self.rules.protocol, self.tokenizer.chat_document, vocabulary, shards, **settings
        )

    @property
    def engines(self) -> list[Engine]:
        return [model.engine for model in self.models]

    @property
    def tokenizer(self) -> ModelTokenizer:
        return self.models[0].tokenizer

    @property
    def any_tokenizer(self) -> TextTokenizer | None:
        """A tokenizer that can show token ids as text. That of either model will do."""
        return next(filter(None, (model.tokenizer.for_text_if_any for model in self.models)), None)

    @cached_property
    def word_starts(self) -> np.ndarray:
        """For each column of the head, whether its token starts a word."""
        return np.isin(np.arange(self.engines[0].head.width), self.tokenizer.for_text.word_starts)
