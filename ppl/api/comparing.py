"""Compare two models in one pass over the text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from ppl.api.pairs import load_pair
from ppl.api.references import read_against
from ppl.api.running import Location, Outputs, score_corpus
from ppl.api.specs import ModelSpec
from ppl.checkpoints.locating import is_name
from ppl.core.options import Options
from ppl.core.protocols import SLIDING
from ppl.errors import PplError, option, recording_warnings
from ppl.inputs.rows import Source, hold_rows, refuse_shard
from ppl.report.outputs import check_outputs
from ppl.results.comparison import Comparison
from ppl.scoring.run import LoadedModel, Run
from ppl.storage.manifest import is_saved_run
from ppl.storage.overwriting import COMPARISON
from ppl.storage.reference import Reference
from ppl.tokenizing.ids import takes_bos
from ppl.tokenizing.matching import aspects_in_use, tokenizer_difference
from ppl.tokenizing.tokenizer import TextTokenizer

_EVERY_BYTE = "The models' tokenizers differ, so both must score every byte of the text"
EVERY_BYTE_REFUSALS = {
    "chat": f"{_EVERY_BYTE}, but each writes a chat in its own way. Use prompts and completions.",
    "ids": f"{_EVERY_BYTE}, and token ids mean different things to them. Give text.",
}


@recording_warnings()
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
    by_position: bool = False,
    **options: Any,
) -> Comparison:
    """Score `texts` with both models, either of which may be the folder of a saved reference.

    `revision` is the base's alone; `dtype` is the other's too, unless `other_dtype` is given.
    """
    refuse_shard(texts)
    outputs = Outputs(check_outputs(texts, out, COMPARISON, html), save_tokens, html, by_position)
    trusts = Options.parse(options).trust_remote_code
    references = [_reference(model, trusts) for model in (base, other)]
    for saved in references:
        if saved is not None:
            options, texts = saved.completed(options), hold_rows(texts)
    settings = Options.parse(options)
    others = Options.parse(
        options | {"dtype": other_dtype or options.get("dtype"), "revision": other_revision}
    )
    specs = [ModelSpec(base, tokenizer, settings), ModelSpec(other, other_tokenizer, others)]
    for at, saved in enumerate(references):
        if saved is not None:
            specs[at] = _with_reference(specs[at], saved, texts, options)
    pair = load_pair(*specs)
    reference = references[0] or references[1]
    if reference and not read_alike(pair, settings):
        raise _another_tokenizer(reference, pair)
    return compare_loaded(pair, texts, settings, outputs)


def compare_loaded(
    pair: Sequence[LoadedModel],
    texts: Any,
    options: Options,
    outputs: Outputs,
    other_options: Options | None = None,
) -> Comparison:
    """Compare two loaded models. With different tokenizers each gets a run, and the second takes `other_options`."""
    if read_alike(pair, options):
        run, refusals = shared_run(pair, options)
        runs = [run]
    else:
        runs = [run_of_every_byte(pair[0], options), run_of_every_byte(pair[1], other_options or options)]
        refusals = EVERY_BYTE_REFUSALS
    return cast(Comparison, score_corpus(runs[0].corpus(texts, refusals=refusals), runs, options, outputs))


def shared_run(pair: Sequence[LoadedModel], options: Options) -> tuple[Run, dict[str, str]]:
    """The run of two models with the same tokenizer, and the message for each kind of document that it refuses."""
    base, other = pair
    tokenizers = _tokenizers(pair)
    # A GGUF file stands for its source, whose template a converter may leave out or rewrite.
    if other.own_tokenizer and bool(other.own_tokenizer.gguf_name) == bool(tokenizers[0].gguf_name):
        tokenizers.append(other.own_tokenizer)
    templates = [tokenizer.hf.chat_template for tokenizer in tokenizers]
    if (
        templates
        and not (templates[0] or base.rules or options.chat_template)
        and isinstance(templates[-1], str)
    ):
        # The base has no template by which to know a text that the other's wrote.
        base = replace(base, tokenizer=replace(base.tokenizer, chat_template=templates[-1]))
    run, refusals = Run.of([base, other], options), {}
    if len(set(map(str, templates))) > 1 and options.chat_template is None:
        refusals["chat"] = (
            "The models' chat templates differ, so they would not score the same text. "
            f"Choose one template for both with {option('chat_template')} or {option('tokenizer')}."
        )
    return run, refusals


def _reference(model: Any, trust_remote_code: bool) -> Reference | None:
    return Reference(model, trust_remote_code) if is_name(model) and is_saved_run(model) else None


def _with_reference(
    spec: ModelSpec, reference: Reference, texts: Source, options: dict[str, Any]
) -> ModelSpec:
    if spec.options.revision is not None:
        raise PplError(
            f'"{reference.folder}" is a saved reference, which has no revisions. Leave the revision out.'
        )
    read_against(reference, texts, spec.tokenizer, options)
    return replace(spec, model=None, reference=reference)


def _another_tokenizer(reference: Reference, pair: Sequence[LoadedModel]) -> PplError:
    first, second = _tokenizers(pair)
    return PplError(
        f'The reference in "{reference.folder}" was saved with another tokenizer: '
        f"{tokenizer_difference(first, second)}. KL needs the same tokens. To rank {pair[1].engine.info.name} "
        "by bits per byte, use `leaderboard`."
    )


def _tokenizers(pair: Sequence[LoadedModel]) -> list[TextTokenizer]:
    return [tokenizer for each in pair if (tokenizer := each.tokenizer.for_text_if_any)]


def read_alike(pair: Sequence[LoadedModel], options: Options) -> bool:
    """Whether the two would make the same tokens and windows of a text."""
    if len(tokenizers := _tokenizers(pair)) < 2:
        return True
    first, second = tokenizers
    return not tokenizer_difference(first, second, aspects_in_use(first, second, options))


def run_of_every_byte(loaded: LoadedModel, options: Options) -> Run:
    """A model's run with its own tokens and windows, and a prefix token, so that the first token is scored too."""
    run = Run.of([loaded], options)
    rules = run.rules
    rules.check_scores_all(_EVERY_BYTE)
    if rules.protocol is not SLIDING or rules.bos != "auto":
        return run
    bos = "document" if rules.overlaps and not takes_bos(run.tokenizer.for_text, rules) else "window"
    return replace(run, rules=replace(rules, bos=bos))
