"""The commands."""

import gc
import io
import os
import sys
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Console
from typer import Argument, Context, Exit, Option, Typer

import ppl
from ppl.cli import summary
from ppl.cli.flags import InputFlags, OutputFlags, ScoringFlags, given, spelled, with_flag_groups
from ppl.cli.inputs import short, source_of
from ppl.cli.messages import is_one_of_many, quieten_libraries, reported
from ppl.core.options import Options
from ppl.errors import PplError, naming_flags
from ppl.inputs.rows import Source
from ppl.report.terminal import ColouredTokens
from ppl.storage.manifest import is_saved_run

if TYPE_CHECKING:
    from ppl.api.scorer import Scorer

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_MODEL = "A hub name, a folder, a PEFT adapter or a GGUF file"
Files = Annotated[
    list[str] | None, Argument(help="Files, folders or patterns; - is standard input.", show_default=False)
]


@app.callback(invoke_without_command=True)
def about(version: Annotated[bool, Option("--version", help="Show the version and exit.")] = False) -> None:
    """Measure a language model's perplexity, without a tokens × vocabulary matrix."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Its encoding may lack a character of the text, as that of a redirect on Windows does.
        sys.stdout.reconfigure(errors="backslashreplace")
    if version:
        print(f"fused-ppl {ppl.__version__}")
        raise Exit


@app.command()
@with_flag_groups
def score(
    model: Annotated[str, Argument(help=f"{_MODEL}.", show_default=False)],
    files: Files = None,
    *,
    inputs: InputFlags,
    scoring: ScoringFlags,
    outputs: OutputFlags,
    show_tokens: Annotated[
        bool,
        Option("--show-tokens", help="Print a short text, coloured by surprise.", rich_help_panel="Output"),
    ] = False,
) -> None:
    """Measure one model's perplexity on a text."""
    with reported(outputs.out, outputs.json), naming_flags():
        options = _options(scoring, outputs)
        source = source_of(files or [], inputs, outputs, options["distributed"])
        source, shown = short(source) if show_tokens else (source, [])
        _import_engine()
        scorer = ppl.Scorer(model, scoring.tokenizer, **options)
        result = scorer.score(source, out=outputs.out, save_tokens=outputs.save_tokens, html=outputs.html)
        if _prints(options):
            is_joined = scorer.track.rules.protocol.text == "joined"
            _show_tokens(scorer, [source] if shown and is_joined else shown, Console(stderr=outputs.json))
            summary.show(result, outputs.json)


@app.command()
@with_flag_groups
def compare(
    base: Annotated[str, Argument(help=f"{_MODEL}, or a saved run.", show_default=False)],
    other: Annotated[str, Argument(help="The one to compare with it.", show_default=False)],
    files: Files = None,
    *,
    inputs: InputFlags,
    scoring: ScoringFlags,
    outputs: OutputFlags,
    other_tokenizer: Annotated[str | None, Option(help="The other model's tokenizer.")] = None,
    other_revision: Annotated[str | None, Option(help="The other model's revision.")] = None,
    other_dtype: Annotated[str | None, Option(help="The other model's dtype. Default: --dtype.")] = None,
) -> None:
    """Compare two models on the same text, or two saved runs."""
    others: dict[str, Any] = {
        "other_tokenizer": other_tokenizer,
        "other_revision": other_revision,
        "other_dtype": other_dtype,
    }
    with reported(outputs.out, outputs.json), naming_flags():
        options = _options(scoring, outputs)
        if is_saved_run(base) or is_saved_run(other):
            flags = (
                given(inputs) | given(scoring) | given(outputs) | {name: 1 for name in others if others[name]}
            )
            unused = ["A file"] * bool(files) + sorted(
                map(spelled, flags.keys() - {"json", "html", "progress"})
            )
            if unused:
                raise PplError(
                    f"{unused[0]} does not apply to saved runs, which are already scored. Leave it out."
                )
            comparison = ppl.compare_runs(base, other, html=outputs.html)
        else:
            source = source_of(files or [], inputs, outputs, options["distributed"])
            written: dict[str, Any] = {
                "out": outputs.out,
                "save_tokens": outputs.save_tokens,
                "html": outputs.html,
            }
            _import_engine()
            comparison = ppl.compare(
                base, other, source, tokenizer=scoring.tokenizer, **(others | written | options)
            )
        if _prints(options):
            summary.show(comparison, outputs.json)


@app.command(
    "lm-eval",
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def lm_eval(context: Context) -> None:
    """Run lm-eval's own command line, with the model `fused` registered."""
    with reported():
        try:
            from ppl.compat.lm_eval import main
        except ImportError as error:
            raise PplError(str(error)) from error
        main(context.args)


def _options(scoring: ScoringFlags, outputs: OutputFlags) -> dict[str, Any]:
    """Checked here as well, so that a slip is refused before torch is imported."""
    options = {name: value for name, value in asdict(scoring).items() if name != "tokenizer"}
    if scoring.distributed is None:
        options["distributed"] = is_one_of_many()
    Options.parse(options)
    if outputs.save_tokens and outputs.out is None:
        raise PplError("--save-tokens needs a folder to save them in. Give one with --out.")
    quieten_libraries(scoring.progress and _prints(options))
    return options


def _import_engine() -> None:
    """torch and transformers make a million objects that live for ever. Collecting among them wastes seconds."""
    if "torch" not in sys.modules:
        gc.disable()
        import_module("ppl.api.scorer")
        gc.freeze()
        gc.enable()


def _prints(options: dict[str, Any]) -> bool:
    return not options["distributed"] or int(os.environ.get("RANK", 0)) == 0


def _show_tokens(scorer: "Scorer", documents: list[Source], console: Console) -> None:
    for document in documents:
        # The corpus has been scored already, so the only possible error is a document with nothing to score.
        with suppress(PplError):
            console.print(ColouredTokens(scorer.tokens(document)), "", soft_wrap=not console.is_terminal)
