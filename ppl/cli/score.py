"""`ppl score`."""

from contextlib import suppress
from functools import partial
from typing import Annotated

from rich.console import Console

import ppl
from ppl.cli.flags import Files, InputFlags, Model, RunFlags, ScoringFlags
from ppl.cli.inputs import hold_short_input, read_source
from ppl.cli.messages import report_errors
from ppl.cli.startup import check_options, import_engine, is_printer
from ppl.core.options import output_flag, parse_metric_names, parse_min_k
from ppl.errors import PplError
from ppl.inputs.rows import Source
from ppl.report.outputs import check_outputs, open_standard_output
from ppl.report.text import summary
from ppl.report.text.tokens import ColouredTokens
from ppl.storage.overwriting import run_names


def score(
    model: Model,
    files: Files = None,
    *,
    inputs: InputFlags,
    scoring: ScoringFlags,
    outputs: RunFlags,
    save_reference: Annotated[bool, output_flag("Save in --out what an exact KL from it needs.")] = False,
    show_tokens: Annotated[bool, output_flag("Print a short text, coloured by surprise.")] = False,
    metric: Annotated[
        list[str] | None, output_flag("Save each document's min-k, min-k++ or zlib in --out. Repeatable.")
    ] = None,
    min_k: Annotated[
        float | None, output_flag("The share of tokens in min-k and min-k++. Default: 0.2.")
    ] = None,
) -> None:
    """Measure one model's perplexity on a text.

    Example: ppl score gpt2 corpus.jsonl --out run --html report.html
    """
    show = partial(summary.show, as_json=outputs.json)
    with report_errors(outputs, show):
        options = check_options(scoring, outputs)
        _check_metrics(metric, min_k, outputs)
        source = read_source(files, inputs, options["distributed"], exclude=outputs.paths)
        check_outputs(source, outputs.out, run_names(save_reference, outputs.out), outputs.html)
        source, shown = hold_short_input(source) if show_tokens else (source, [])
        import_engine()
        scorer = ppl.Scorer(model, min_k=min_k, **options)
        result = scorer.score(source, save_reference=save_reference, metrics=metric, **outputs.keywords)
        if is_printer(options):
            is_joined = scorer.run.rules.protocol.text == "joined"
            with open_standard_output() as console:
                documents = [source] if shown and is_joined else shown
                _show_tokens(scorer, documents, Console(stderr=True) if outputs.json else console)
            show(result)


def _check_metrics(metrics: list[str] | None, min_k: float | None, outputs: RunFlags) -> None:
    """Refuse a slip before the model is loaded."""
    names = parse_metric_names(metrics)
    parse_min_k(min_k)
    if min_k is not None and not {"min-k", "min-k++"} & {*names}:
        raise PplError("--min-k needs --metric min-k or --metric min-k++. Add one of them.")
    if names and outputs.out is None:
        raise PplError(
            "--metric gives each document a score, and needs a folder to save them in. Give one with --out."
        )


def _show_tokens(scorer: "ppl.Scorer", documents: list[Source], console: Console) -> None:
    for document in documents:
        # The corpus has been scored already, so the only possible error is a document with nothing to score.
        with suppress(PplError):
            console.print(ColouredTokens(scorer.tokens(document)), "", soft_wrap=not console.is_terminal)
