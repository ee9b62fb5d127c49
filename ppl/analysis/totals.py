"""The accumulator that every run has, which adds up each model's loss."""

import hashlib
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ppl.analysis.accumulators import Accumulator
from ppl.analysis.sums import CorpusSums, ModelFacts, Sums
from ppl.errors import warn
from ppl.inputs.chunks import Chunk
from ppl.inputs.corpus import Corpus
from ppl.inputs.ledger import WHOLE, Group, Ledger
from ppl.model.engine import Engine
from ppl.results.corpus import Result
from ppl.scoring.run import Run
from ppl.scoring.token_table import TokenTable
from ppl.scoring.windows import Windows
from ppl.tokenizing.ids import added_tokens, text_prefix

_SUMMED = ("nll", "squares", "kl", "argmax", "tokens", "bytes")


class Totals(CorpusSums, Accumulator):
    """The sums of every model of a run. They give results once `evaluate` has ended."""

    def __init__(self, run: Run, corpus: Corpus) -> None:
        source = corpus.source
        part_of_text = "{}/{}".format(*source.shard) if source.shard and corpus.is_partial else None
        super().__init__(run.rules, corpus.ledger, [], is_part=source.is_part, part_of_text=part_of_text)
        self.run, self.corpus = run, corpus
        self.needs = frozenset({"offset"} if corpus.group_by else ())
        # This process's own sums, with their blocks counted within each file.
        self.unplaced: dict[tuple[Group, int], Sums] = defaultdict(Sums)

    def __getstate__(self) -> dict[str, Any]:
        """Send only the sums to other processes."""
        return {"counts": dict(self.counts), "by_model": dict(self.by_model)}

    def count(self, windows: Windows) -> None:
        """Take in what this process's documents of a chunk hold, scored or not."""
        for group, counts in windows.own_counts.items():
            self.counts[group] += counts

    def update(self, chunk: Chunk, tokens: TokenTable) -> None:
        owners = np.searchsorted(chunk.indices, tokens["document"])
        columns = {name: tokens[name] for name in _SUMMED if name in tokens}
        self._add(
            WHOLE, TokenTable(columns | {"block": tokens["block"], "document": chunk.whole.indices(owners)})
        )
        for grouping in chunk.groupings.values():
            # A group's tokens get the blocks that they would lie in if the group were the whole corpus.
            keys = {"block": grouping.blocks(owners, tokens["offset"]), "document": grouping.indices(owners)}
            for group, rows in grouping.split(owners):
                self._add(group, TokenTable(columns | keys).take(rows))

    def _add(self, group: Group, tokens: TokenTable) -> None:
        for model in range(len(self.run.models)):
            self.unplaced[group, model] += Sums.of(tokens, model)

    def place(self, ledger: Ledger) -> None:
        self.ledger, self.facts = ledger, [_describe(engine) for engine in self.run.engines]
        for (group, model), sums in self.unplaced.items():
            self.by_model[group, model] = sums.placed(ledger, group)

    def merge(self, other: "Totals") -> None:
        for group, counts in other.counts.items():
            self.counts[group] += counts
        for key, sums in other.by_model.items():
            self.by_model[key] += sums

    def warn_of_reading(self) -> None:
        for warning in self.reading_warnings():
            warn(warning)

    def warn(self, not_of_text: Sums | None = None) -> None:
        for warning in self.warnings(not_of_text):
            warn(warning)

    def result_of(self, group: Group, model: int) -> Result:
        self.facts = self._facts_with_tokenizer
        return super().result_of(group, model)

    @cached_property
    def _facts_with_tokenizer(self) -> list[ModelFacts]:
        """Only a signature needs these, and a tokenizer's digest is slow. Token ids need no tokenizer at all."""
        kinds, found = self.ledger.kinds(), dict[str, Any]()
        if "ids" in kinds:
            found["prefix"] = self.run.tokenizer.prefix
        if kinds - {"ids"}:
            tokenizer, rules = self.run.tokenizer.for_text, self.rules
            found["tokenizer"], found["text_prefix"] = tokenizer.digest, text_prefix(tokenizer, rules)
            found["added"] = added_tokens(tokenizer, rules)
        if "chat" in kinds:
            own = self.run.tokenizer
            chats = own.chat_template or own.for_text.hf.chat_template, self.corpus.source.chats.last_turn
            found["chats"] = hashlib.sha256(ascii(chats).encode()).hexdigest()
        return [replace(each, **found) for each in self.facts]


def _describe(engine: Engine) -> ModelFacts:
    info, head = engine.info, engine.head
    about = {"model": info.name, "path": head.name, "backend": engine.backend}
    about |= {name: getattr(info, name) for name in ("model_bytes", "bits_per_weight", "quantization")}
    return ModelFacts(about, info.dtype, head.rounded_logits, head.width, info.context)
