"""`ppl score`."""

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Argument

import ppl
from ppl.cli import summary
from ppl.cli.flags import ByPosition, InputFlags, OutputFlags, ScoringFlags, output_flag, with_flag_groups
from ppl.cli.inputs import short, source_of
from ppl.cli.messages import reported
from ppl.cli.shared import MODEL_HELP, Files, import_engine, options_of, prints
from ppl.errors import PplError, naming_flags
from ppl.inputs.rows import Source
from ppl.report.outputs import check_outputs
from ppl.report.standard_output import standard_output
from ppl.report.terminal import ColouredTokens
from ppl.storage.overwriting import run_names

if TYPE_CHECKING:
    from ppl.api.scorer import Scorer


@with_flag_groups
def score(
    model: Annotated[str, Argument(help=f"{MODEL_HELP}.", show_default=False)],
    files: Files = None,
    *,
    inputs: InputFlags,
    scoring: ScoringFlags,
    outputs: OutputFlags,
    by_position: ByPosition = False,
    save_reference: Annotated[
        bool, output_flag("--save-reference", help="Save in --out what an exact KL from this model needs.")
    ] = False,
    show_tokens: Annotated[
        bool, output_flag("--show-tokens", help="Print a short text, coloured by surprise.")
    ] = False,
) -> None:
    """Measure one model's perplexity on a text."""
    show = partial(summary.show, as_json=outputs.json)
    with reported(outputs, show), naming_flags():
        options = options_of(scoring, outputs)
        source = source_of(files or [], inputs, outputs, options["distributed"])
        check_outputs(source, outputs.out, run_names(save_reference, outputs.out), outputs.html)
        source, shown = short(source) if show_tokens else (source, [])
        import_engine()
        scorer = ppl.Scorer(model, scoring.tokenizer, **options)
        result = scorer.score(
            source,
            out=outputs.out,
            save_tokens=outputs.save_tokens,
            html=outputs.html,
            by_position=by_position,
            save_reference=save_reference,
        )
        if prints(options):
            is_joined = scorer.run.rules.protocol.text == "joined"
            with standard_output() as console:
                documents = [source] if shown and is_joined else shown
                _show_tokens(scorer, documents, Console(stderr=True) if outputs.json else console)
            show(result)


def _show_tokens(scorer: "Scorer", documents: list[Source], console: Console) -> None:
    for document in documents:
        # The corpus has been scored already, so the only possible error is a document with nothing to score.
        with suppress(PplError):
            console.print(ColouredTokens(scorer.tokens(document)), "", soft_wrap=not console.is_terminal)
