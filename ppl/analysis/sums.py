"""Each model's sums, for the corpus and for each group in it, and the results that follow. They need no model."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ppl.core.intervals import LEAST_DOCUMENTS, BlockSums
from ppl.core.protocols import LLAMA_CPP, Rules
from ppl.core.signature import DIGEST_CHARACTERS, Signature
from ppl.errors import PplError, option
from ppl.inputs.ledger import WHOLE, Group, Ledger
from ppl.results.corpus import Result
from ppl.results.values import each_group, exp
from ppl.scoring.counts import Counts
from ppl.scoring.token_table import TokenTable

_ROUNDING = 1e-5
# This many tokens fill enough blocks for an interval, so the sums by document are dropped.
_ENOUGH_TOKENS = 1 << 15


@dataclass
class Sums:
    """One model's sums, in float64. Those of any split of the tokens add up to those of the whole."""

    nll: float = 0.0
    squares: float = 0.0
    kl: float = 0.0
    tokens: int = 0
    bytes: int = 0
    # With two models in a run, the tokens at which the first choice is the base's.
    agreeing: int = 0
    blocks: BlockSums = field(default_factory=BlockSums)
    # The same sums by document, which give an interval where the text is too short for blocks.
    documents: BlockSums = field(default_factory=BlockSums)

    @classmethod
    def of(cls, tokens: TokenTable, model: int) -> "Sums":
        own = tokens.of_model(model)
        nll, squares, kl = (
            float(own[name].sum(dtype=float)) if name in own else 0.0 for name in ("nll", "squares", "kl")
        )
        sums = cls(nll, squares, kl, int(own["tokens"].sum()), int(own["bytes"].sum()))
        if "kl" in own:
            sums.agreeing = int(np.count_nonzero(own["argmax"] == tokens["argmax"][:, 0]))
        for by_key, key in ((sums.blocks, "block"), (sums.documents, "document")):
            by_key.add(own[key], own["nll"], own["tokens"], own["bytes"])
        return sums

    def __iadd__(self, other: "Sums") -> Self:
        for name, theirs in vars(other).items():
            vars(self)[name] += theirs
        if self.tokens > _ENOUGH_TOKENS:
            self.documents = BlockSums()
        return self

    def placed(self, ledger: Ledger, group: Group) -> "Sums":
        blocks, documents = ledger.firsts("blocks", group), ledger.firsts("indices", group)
        return replace(self, blocks=self.blocks.placed(blocks), documents=self.documents.placed(documents))

    def llama_cpp_error(self) -> float | None:
        """One standard error of the perplexity, if tokens were independent."""
        if self.tokens < 2 or not math.isfinite(self.squares):
            return None
        mean = self.nll / self.tokens
        variance = self.squares / self.tokens - mean * mean
        return exp(mean) * math.sqrt(variance / (self.tokens - 1)) if variance > 0 else 0.0


@dataclass(frozen=True)
class ModelFacts:
    """What a result, its signature and its warnings say of a model and its tokenizer."""

    # Fields of `Result`.
    about: dict[str, Any]
    dtype: str
    rounded_logits: str | None
    width: int
    context: int | None
    # The prefix of token ids, if there were any.
    prefix: int | None = None
    # If there was any text: the tokenizer's digest, and the ids that it adds before and after a text.
    tokenizer: str | None = None
    text_prefix: int | None = None
    added: Sequence[list[int]] = ([], [])
    # If there were chats: a digest of the template and of which turns are scored. A signature's text covers both.
    chats: str | None = None


@dataclass(eq=False)
class CorpusSums:
    """All that a run's results follow from. A `Group` names the part of the corpus: all of it, or one group."""

    rules: Rules
    ledger: Ledger
    facts: Sequence[ModelFacts]
    counts: dict[Group, Counts] = field(default_factory=lambda: defaultdict(Counts))
    # By the group and the model's number, with their blocks placed.
    by_model: dict[tuple[Group, int], Sums] = field(default_factory=lambda: defaultdict(Sums))
    # Whether the run is to be merged with others, and so may have nothing to score.
    is_part: bool = False
    # As "3/8", if the run scored only some documents of a file. Its signature must then not be that of the file.
    part_of_text: str | None = None

    @cached_property
    def _fields(self) -> dict[str, str]:
        return self.ledger.fields()

    def sums(self, model: int, group: Group | None = None) -> Sums:
        return self.by_model[group or WHOLE, model]

    def groups(self) -> dict[str, dict[str, Group]] | None:
        """Each group, by field and value. A group in which nothing was scored is left out."""
        return {
            name: {value: (name, value) for value in sorted(values) if self.sums(0, (name, value)).tokens}
            for name, values in self.ledger.values.items()
        } or None

    def reading_warnings(self) -> Iterator[str]:
        counts = self.counts[WHOLE]
        yield from self.ledger.warnings()
        for facts in self.facts if counts.cut_documents else ():
            yield (
                f"{counts.cut_documents:,} of the chats and completions did not fit in one window, so their later "
                f"tokens were scored without their beginning. {_window_advice(counts.window_needed, facts.context)}"
            )
        if counts.mentioning_documents:
            yield (
                "Texts that spell out special tokens, which are read as ordinary text: "
                f"{counts.mentioning_documents:,}. To read them as tokens, use {option('special_tokens', 'parse')}."
            )

    def warnings(self, not_of_text: Sums | None = None) -> Iterator[str]:
        """Warnings of scores that are right for what was asked, but probably not what the user meant.

        `not_of_text` has the sums of tokens that were put after the texts.
        """
        yield from self.reading_warnings()
        for model, facts in enumerate(self.facts):
            sums, extra = self.sums(model), not_of_text or Sums()
            if sums.nll - extra.nll > (sums.tokens - extra.tokens) * math.log(facts.width) * (1 + _ROUNDING):
                yield (
                    f"The loss is above that of a uniform guess among the {facts.width:,} tokens of "
                    f"{facts.about['model']}. Check that the tokenizer is this model's, "
                    f"and whether it needs {option('bos', 'window')}."
                )

    def result(self, model: int = 0) -> Result:
        whole = self.result_of(WHOLE, model)
        return replace(whole, groups=each_group(lambda group: self.result_of(group, model), self.groups()))

    def result_of(self, group: Group, model: int) -> Result:
        sums, counts, kinds = self.sums(model, group), self.counts[group], self.ledger.kinds(group)
        skipped_rows = self.ledger.count("skipped_rows", group)
        if not (sums.tokens or self.is_part):
            raise PplError(f"There is nothing to score: {_why_nothing(kinds, counts, skipped_rows)}")
        return Result(
            nll=sums.nll,
            tokens=sums.tokens,
            signature=str(self._signature(self.facts[model], group)),
            interval=sums.blocks.interval() or sums.documents.interval(LEAST_DOCUMENTS),
            bytes=None if "ids" in kinds else sums.bytes,
            words=counts.words if "ids" not in kinds and sums.tokens == counts.tokens else None,
            # A job may score the end of a long document that another job counts.
            unscored_tokens=max(counts.tokens - sums.tokens, 0),
            documents=counts.documents,
            skipped_rows=skipped_rows,
            llama_cpp_error=sums.llama_cpp_error() if self.rules.protocol is LLAMA_CPP else None,
            cut_documents=counts.cut_documents,
            empty_documents=counts.empty_documents,
            fields=self._fields,
            **self.facts[model].about,
        )

    def _signature(self, facts: ModelFacts, group: Group) -> Signature:
        rules, counts, kinds = self.rules, self.counts[group], self.ledger.kinds(group)
        has_text, bos_rules = bool(kinds - {"ids"}), counts.bos_rules
        before, after = facts.added if kinds & {"text", "completion"} else ([], [])
        prefix = facts.text_prefix if has_text else facts.prefix
        longest = min(counts.window_needed, rules.for_prompts.window)
        reading = "markup" if counts.markup_documents else rules.changed_reading
        text = self.ledger.text_digest(group)
        if self.part_of_text:
            text = hashlib.sha256(f"{text} {self.part_of_text}".encode()).hexdigest()[:DIGEST_CHARACTERS]
        return Signature(
            protocol=rules.protocol.name,
            window=rules.window,
            stride=max((rules.stride_under(rule, 1 + len(before)) for rule in bos_rules), default=None),
            longest_window=longest if longest > rules.window else None,
            bos="+".join(bos_rules) or None,
            prefix=None if set(bos_rules) <= {"never"} else prefix,
            added=",".join(map(str, before + after)) or None,
            special_tokens=reading if has_text else None,
            dtype=facts.dtype,
            logits=facts.rounded_logits,
            tokenizer=facts.tokenizer if has_text else None,
            text=text,
        )


def _window_advice(needed: int, context: int | None) -> str:
    if context is not None and needed > context:
        return (
            f"The longest needs {option('window', needed)}, which is above the model's context of {context}."
        )
    return f"Use {option('window', needed)} to hold them."


def _why_nothing(kinds: set[str], counts: Counts, skipped_rows: int) -> str:
    if not counts.tokens:
        skipped = f", apart from {skipped_rows} bad rows" if skipped_rows else ""
        return f"the input is empty{skipped}."
    if kinds == {"text"} or counts.tokens <= counts.documents:
        return (
            "a document's first token has no context, and no document has a second. "
            f"Give a longer text, or use {option('bos', 'document')}."
        )
    return "no document has a completion, an assistant's turn or a label to predict."
