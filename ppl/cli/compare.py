"""`ppl compare`."""

from typing import Annotated, Any

from typer import Argument, Option

import ppl
from ppl.cli import summary
from ppl.cli.flags import ByPosition, InputFlags, OutputFlags, ScoringFlags, given, spelled, with_flag_groups
from ppl.cli.gates import GateFlags
from ppl.cli.inputs import source_of
from ppl.cli.messages import reported
from ppl.cli.shared import MODEL_HELP, Files, import_engine, options_of, prints
from ppl.comparison import Comparison
from ppl.errors import PplError, naming_flags
from ppl.storage.manifest import Manifest, is_saved_run, named_folder


@with_flag_groups
def compare(
    base: Annotated[str, Argument(help=f"{MODEL_HELP}, or a saved run or reference.", show_default=False)],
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

    def show(comparison: Comparison) -> None:
        summary.show(comparison, outputs.json)
        gates.enforce([comparison])

    with reported(outputs, show), naming_flags():
        gates.check_limits()
        options = options_of(scoring, outputs)
        if _is_of_saved_runs([base, other], has_text=bool(files or inputs.text or inputs.dataset)):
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
            show(comparison)


def _is_of_saved_runs(names: list[str], has_text: bool) -> bool:
    """Whether only their sums are compared. Beside a model, or with its text, a reference stands for a model."""
    runs = [name for name in names if is_saved_run(name)]
    are_references = all(Manifest.read(named_folder(run)).reference is not None for run in runs)
    return not (has_text and are_references) if len(runs) == 2 else not (has_text or are_references)
