"""Each model's totals, for the corpus and for each group in it, and the results that follow from them."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ppl.analysis.accumulators import Accumulator
from ppl.core.intervals import BLOCK_BYTES, LEAST_DOCUMENTS, BlockSums
from ppl.core.protocols import LLAMA_CPP
from ppl.core.signature import Signature
from ppl.errors import PplError, option, warn
from ppl.inputs.corpus import Chunk, Corpus, Tally
from ppl.inputs.fields import merge_roles
from ppl.model.engine import Engine
from ppl.results.corpus import Result
from ppl.results.values import each_group, exp
from ppl.scoring.run import Run
from ppl.scoring.token_table import TokenTable
from ppl.scoring.window_table import Counts
from ppl.scoring.windows import Windows
from ppl.tokenizing.ids import added_tokens, text_prefix

_ROUNDING = 1e-5
_SUMMED = ("nll", "squares", "kl", "argmax", "tokens", "bytes")


@dataclass(frozen=True)
class Sums:
    """One model's sums, in float64. Those of any split of the tokens add up to those of the whole."""

    nll: float = 0.0
    squares: float = 0.0
    kl: float = 0.0
    tokens: int = 0
    bytes: int = 0
    blocks: BlockSums = field(default_factory=BlockSums)
    # The same sums by document, which give an interval where the text is too short for blocks.
    documents: BlockSums = field(default_factory=BlockSums)
    # With two models in a run, the tokens at which the first choice is the base's.
    agreeing: int = 0

    @classmethod
    def of(cls, tokens: TokenTable, model: int) -> "Sums":
        own, agreeing = tokens.of_model(model), 0
        if "kl" in own:
            agreeing = int(np.count_nonzero(own["argmax"] == tokens["argmax"][:, 0]))
        blocks, documents = BlockSums(), BlockSums()
        for sums, key in ((blocks, "block"), (documents, "document")):
            sums.add(own[key], own["nll"], own["tokens"], own["bytes"])
        nll, squares, kl = (
            float(own[name].sum(dtype=float)) if name in own else 0.0 for name in ("nll", "squares", "kl")
        )
        return cls(
            nll, squares, kl, int(own["tokens"].sum()), int(own["bytes"].sum()), blocks, documents, agreeing
        )

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(
            *(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def llama_cpp_error(self) -> float | None:
        """One standard error of the perplexity, if tokens were independent."""
        if self.tokens < 2 or not math.isfinite(self.squares):
            return None
        mean = self.nll / self.tokens
        variance = self.squares / self.tokens - mean * mean
        return exp(mean) * math.sqrt(variance / (self.tokens - 1)) if variance > 0 else 0.0


class Totals(Accumulator):
    """The sums of every model of a run. A `Tally` names the part of the corpus: all of it, or one group."""

    def __init__(self, run: Run, corpus: Corpus) -> None:
        self.run, self.corpus = run, corpus
        self.needs = frozenset({"offset"} if corpus.group_by else ())
        # By the number of the tally, and of the model.
        self._counts: dict[int, Counts] = defaultdict(Counts)
        self._sums: dict[tuple[int, int], Sums] = defaultdict(Sums)

    def __getstate__(self) -> dict[str, Any]:
        """Send only the sums to other processes."""
        return {"_counts": self._counts, "_sums": self._sums}

    def count(self, windows: Windows) -> None:
        """Take in what a chunk holds, scored or not. Only its owner counts it."""
        if windows.counts and windows.slice.is_owner:
            for number, counts in {self.corpus.number: windows.counts, **windows.group_counts}.items():
                self._counts[number] += counts

    def update(self, chunk: Chunk, tokens: TokenTable) -> None:
        self._add(self.corpus.number, tokens)
        for grouping in chunk.groupings:
            # A group's tokens get the blocks that they would lie in if the group were the whole corpus.
            owners = np.searchsorted([each.index for each in chunk.documents], tokens["document"])
            blocks = (grouping.starts[owners] + tokens["offset"]) // BLOCK_BYTES
            columns = {name: tokens[name] for name in _SUMMED if name in tokens}
            regrouped = TokenTable(columns | {"block": blocks, "document": grouping.indices[owners]})
            for group, rows in grouping.split(owners):
                self._add(group, regrouped.take(rows))

    def _add(self, tally: int, tokens: TokenTable) -> None:
        for model in range(len(self.run.models)):
            self._sums[tally, model] += Sums.of(tokens, model)

    def merge(self, other: "Totals") -> None:
        for number, counts in other._counts.items():
            self._counts[number] += counts
        for key, sums in other._sums.items():
            self._sums[key] += sums

    def sums(self, model: int, tally: Tally | None = None) -> Sums:
        return self._sums[(tally or self.corpus).number, model]

    def groups(self) -> dict[str, dict[str, Tally]] | None:
        """Each group's result, by field and value. A group in which nothing was scored is left out."""
        return {
            name: {value: tally for value, tally in sorted(tallies.items()) if self.sums(0, tally).tokens}
            for name, tallies in self.corpus.groups.items()
        } or None

    def warn_of_reading(self) -> None:
        counts = self._counts[self.corpus.number]
        for engine in self.run.engines if counts.cut_documents else ():
            warn(
                f"{counts.cut_documents:,} of the chats and completions did not fit in one window, so their later "
                f"tokens were scored without their beginning. {_window_advice(counts.window_needed, engine)}"
            )
        if counts.mentioning_documents:
            warn(
                "Texts that spell out special tokens, which are read as ordinary text: "
                f"{counts.mentioning_documents:,}. To read them as tokens, use {option('special_tokens', 'parse')}."
            )

    def warn(self, not_of_text: Sums | None = None) -> None:
        """Warn of scores that are right for what was asked, but probably not what the user meant.

        `not_of_text` has the sums of tokens that were put after the texts.
        """
        self.warn_of_reading()
        for model, engine in enumerate(self.run.engines):
            sums, extra = self.sums(model), not_of_text or Sums()
            if sums.nll - extra.nll > (sums.tokens - extra.tokens) * math.log(engine.head.width) * (
                1 + _ROUNDING
            ):
                warn(
                    f"The loss is above that of a uniform guess among the {engine.head.width:,} tokens of "
                    f"{engine.info.name}. Check that the tokenizer is this model's, "
                    f"and whether it needs {option('bos', 'window')}."
                )

    def result(self, model: int = 0) -> Result:
        whole = self.result_of(self.corpus, model)
        return replace(whole, groups=each_group(lambda tally: self.result_of(tally, model), self.groups()))

    def result_of(self, tally: Tally, model: int) -> Result:
        engine, sums, counts = self.run.engines[model], self.sums(model, tally), self._counts[tally.number]
        if not sums.tokens:
            raise PplError(f"There is nothing to score: {_why_nothing(tally, counts)}")
        all_text = "ids" not in tally.kinds
        return Result(
            nll=sums.nll,
            tokens=sums.tokens,
            signature=str(_signature(self.run, engine, tally, counts)),
            interval=sums.blocks.interval() or sums.documents.interval(LEAST_DOCUMENTS),
            bytes=sums.bytes if all_text else None,
            words=counts.words if all_text and sums.tokens == counts.tokens else None,
            unscored_tokens=counts.tokens - sums.tokens,
            documents=tally.documents,
            skipped_rows=tally.skipped_rows,
            llama_cpp_error=sums.llama_cpp_error() if self.run.rules.protocol is LLAMA_CPP else None,
            model=engine.info.name,
            path=engine.head.name,
            backend=engine.backend,
            model_bytes=engine.info.model_bytes,
            bits_per_weight=engine.info.bits_per_weight,
            quantization=engine.info.quantization,
            cut_documents=counts.cut_documents,
            empty_documents=tally.empty_documents,
            fields=merge_roles(self.corpus.fields),
        )


def _signature(run: Run, engine: Engine, tally: Tally, counts: Counts) -> Signature:
    rules, bos_rules = run.rules, counts.bos_rules
    tokenizer = run.tokenizer.for_text if tally.kinds - {"ids"} else None
    before, after = (
        added_tokens(tokenizer, rules) if tokenizer and tally.kinds & {"text", "completion"} else ([], [])
    )
    prefix = run.tokenizer.prefix if tokenizer is None else text_prefix(tokenizer, rules)
    longest = min(counts.window_needed, rules.for_prompts.window)
    reading = "markup" if counts.markup_documents else rules.changed_reading
    return Signature(
        protocol=rules.protocol.name,
        window=rules.window,
        stride=max(rules.stride_under(rule, 1 + len(before)) for rule in bos_rules),
        longest_window=longest if longest > rules.window else None,
        bos="+".join(bos_rules),
        prefix=None if set(bos_rules) == {"never"} else prefix,
        added=",".join(map(str, before + after)) or None,
        special_tokens=None if tokenizer is None else reading,
        dtype=engine.info.dtype,
        logits=engine.head.rounded_logits,
        tokenizer=None if tokenizer is None else tokenizer.digest,
        text=tally.text_digest,
    )


def _window_advice(needed: int, engine: Engine) -> str:
    if (context := engine.info.context) is not None and needed > context:
        return (
            f"The longest needs {option('window', needed)}, which is above the model's context of {context}."
        )
    return f"Use {option('window', needed)} to hold them."


def _why_nothing(corpus: Tally, counts: Counts) -> str:
    if not counts.tokens:
        skipped = f", apart from {corpus.skipped_rows} bad rows" if corpus.skipped_rows else ""
        return f"the input is empty{skipped}."
    if corpus.kinds == {"text"} or counts.tokens <= corpus.documents:
        return (
            "a document's first token has no context, and no document has a second. "
            f"Give a longer text, or use {option('bos', 'document')}."
        )
    return "no document has a completion, an assistant's turn or a label to predict."
