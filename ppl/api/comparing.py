"""Compare two models in one pass over the text."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ppl.analysis.agreement import Agreement
from ppl.analysis.gaps import DocumentGaps, TokenGaps
from ppl.api.flow import UnitSums
from ppl.api.loading import Side, load_pair
from ppl.api.running import Conclusion, Location, Run
from ppl.api.scorer import planner_for
from ppl.comparison import Comparison
from ppl.core.options import Options
from ppl.core.protocols import LM_EVAL, PROTOCOLS, SLIDING
from ppl.errors import PplError, PplWarning
from ppl.model.causal import CausalModel
from ppl.results import Result
from ppl.scoring.loop import Loop
from ppl.scoring.track import Track
from ppl.tokenizing.chat import ChatTemplate

_EVERY_BYTE = "The models' tokenizers differ, so both must score every byte of the text"


def compare(
    base: Any,
    other: Any,
    texts: Any,
    *,
    tokenizer: Any = None,
    other_tokenizer: Any = None,
    other_dtype: Any = None,
    other_revision: str | None = None,
    out: Location | None = None,
    save_tokens: bool = False,
    html: Location | None = None,
    **options: Any,
) -> Comparison:
    """Score `texts` with both models. `revision` is the base's alone; `dtype` is the other's too by default."""
    settings = Options.parse(options)
    others = Options.parse(
        options | {"dtype": other_dtype or options.get("dtype"), "revision": other_revision}
    )
    models = load_pair(Side(base, tokenizer, settings), Side(other, other_tokenizer, others))
    conclusion = _ByToken(*models, settings) if _read_alike(*models, settings) else _ByByte(*models, settings)
    run = Run(texts, conclusion.tracks, settings, conclusion.chat)
    if html is None:
        return run.complete(conclusion, out, save_tokens)
    from ppl.report.page import Page

    page = Page(html, conclusion.tracks, out)
    comparison = run.complete(conclusion, out, save_tokens)
    if run.leads:
        page.write_comparison(comparison)
    return comparison


def _read_alike(base: CausalModel, other: CausalModel, options: Options) -> bool:
    """Whether the two would make the same tokens and windows of a text."""
    first, second = base.encoder_if_any(), other.encoder_if_any()
    if first is None or second is None:
        return True
    uses_prefix = first.adds_bos or options.bos != "auto" or options.protocol == LM_EVAL.name
    same_start = first.adds_bos == second.adds_bos or options.bos != "auto"
    same_prefix = first.prefix == second.prefix or not uses_prefix
    return first.digest == second.digest and (options.bos == "never" or (same_start and same_prefix))


class _Comparing(Conclusion[Comparison]):
    tracks: list[Track]

    def __init__(self) -> None:
        self._documents = DocumentGaps()

    def chat(self) -> ChatTemplate:
        raise NotImplementedError

    def add(self, done: UnitSums) -> None:
        documents = done.unit.documents
        base_nll, nll = done.sums.reshape(2, -1)
        self._documents.watch(base_nll, nll, lambda row: (documents[row].index, documents[row].id))

    def restore(self, figures: Mapping[str, Any]) -> Comparison:
        return Comparison.from_dict(figures)


class _ByToken(_Comparing):
    """Both models see the same windows, and one kernel walks both heads."""

    columns = ("base_nll", "nll")

    def __init__(self, base: CausalModel, other: CausalModel, options: Options) -> None:
        super().__init__()
        self._models = base, other
        context = min(filter(None, (base.context, other.context)), default=None)
        self.tracks = [Track(planner_for(base, options, context), Loop(other, options.batch_tokens, base))]
        self.tracks[0].totals.watchers += [Agreement(), TokenGaps()]

    def chat(self) -> ChatTemplate:
        base, other = (model.encoder for model in self._models)
        if base.tokenizer.chat_template != other.tokenizer.chat_template:
            raise PplError(
                "The models' chat templates differ, so they would not score the same text. "
                "Choose one template for both with --tokenizer."
            )
        return base.chat

    def draw(self, results: list[Result]) -> Comparison:
        base, other = results
        totals = self.tracks[0].totals
        agreement, tokens = totals.watchers[:2]
        assert isinstance(agreement, Agreement)
        assert isinstance(tokens, TokenGaps)
        sign = np.sign(other.nll - base.nll)
        return Comparison(
            base,
            other,
            totals.tally.blocks.ratio_interval(totals.base_tally.blocks, "tokens"),
            kl=agreement.kl,
            kl_percentiles=agreement.kl_percentiles,
            top1_agreement=agreement.top1,
            top_tokens=tokens.top(sign),
            top_documents=self._documents.top(sign),
        )


class _ByByte(_Comparing):
    """Each model has its own tokens and windows."""

    columns = ("nll",)

    def __init__(self, base: CausalModel, other: CausalModel, options: Options) -> None:
        super().__init__()
        if PROTOCOLS[options.protocol] not in (SLIDING, LM_EVAL):
            raise PplError(
                f"{_EVERY_BYTE}, which the {options.protocol} protocol does not. Use sliding or lm-eval."
            )
        self.tracks = [_whole_text_track(model, options) for model in (base, other)]

    def chat(self) -> ChatTemplate:
        raise PplError(f"{_EVERY_BYTE}, but each writes a chat in its own way. Use prompts and completions.")

    def add(self, done: UnitSums) -> None:
        if any(document.ids is not None for document in done.unit.documents):
            raise PplError(f"{_EVERY_BYTE}, and token ids mean different things to them. Give text.")
        super().add(done)

    def draw(self, results: list[Result]) -> Comparison:
        base, other = results
        if base.bytes != other.bytes:
            warnings.warn(
                f"The models scored different bytes ({base.bytes} and {other.bytes}), which skews the ratio: "
                "a token across the end of a prompt is scored whole. Move a prompt's last space or "
                "part of a word to its completion.",
                PplWarning,
                stacklevel=4,
            )
        base_blocks, blocks = (track.totals.tally.blocks for track in self.tracks)
        top_documents = self._documents.top(np.sign(other.nll - base.nll))
        return Comparison(
            base, other, blocks.ratio_interval(base_blocks, "bytes"), "byte", top_documents=top_documents
        )


def _whole_text_track(model: CausalModel, options: Options) -> Track:
    planner = planner_for(model, options, model.context)
    rules = planner.rules
    if rules.protocol is SLIDING:
        skips_tokens = rules.stride == rules.window
        if rules.bos == "never" or (rules.bos == "document" and skips_tokens):
            raise PplError(
                f'{_EVERY_BYTE}, which bos "{rules.bos}" with this stride does not. Leave bos out.'
            )
        if rules.bos == "auto":
            bos = "window" if model.encoder.adds_bos or skips_tokens else "document"
            planner = replace(planner, rules=replace(rules, bos=bos))
    return Track(planner, Loop(model, options.batch_tokens))
