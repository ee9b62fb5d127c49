"""`ppl compare`."""

from typing import Annotated, Any

from typer import Argument, Option

import ppl
from ppl.cli import summary
from ppl.cli.breakdowns import ByPosition
from ppl.cli.flags import InputFlags, OutputFlags, ScoringFlags, given, spelled, with_flag_groups
from ppl.cli.gates import GateFlags
from ppl.cli.inputs import source_of
from ppl.cli.messages import reported
from ppl.cli.shared import MODEL_HELP, Files, import_engine, options_of, prints
from ppl.errors import PplError, naming_flags
from ppl.storage.manifest import is_saved_run


@with_flag_groups
def compare(
    base: Annotated[str, Argument(help=f"{MODEL_HELP}, or a saved run.", show_default=False)],
    other: Annotated[str, Argument(help="The one to compare with it.", show_default=False)],
    files: Files = None,
    *,
    inputs: InputFlags,
    scoring: ScoringFlags,
    outputs: OutputFlags,
    gates: GateFlags,
    by_position: ByPosition = False,
    other_tokenizer: Annotated[str | None, Option(help="The other model's tokenizer.")] = None,
    other_revision: Annotated[str | None, Option(help="The other model's revision.")] = None,
    other_dtype: Annotated[str | None, Option(help="The other model's dtype. Default: --dtype.")] = None,
) -> None:
    """Compare two models on the same text, or two saved runs."""
    others: dict[str, Any] = {
        "other_tokenizer": other_tokenizer,
        "other_revision": other_revision,
        "other_dtype": other_dtype,
        "by_position": by_position,
    }
    with reported(outputs.out, outputs.json), naming_flags():
        gates.check_limits()
        options = options_of(scoring, outputs)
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
            import_engine()
            comparison = ppl.compare(
                base, other, source, tokenizer=scoring.tokenizer, **(others | written | options)
            )
        if prints(options):
            summary.show(comparison, outputs.json)
            gates.enforce([comparison])
