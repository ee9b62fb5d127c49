"""`ppl compare`."""

from dataclasses import asdict, dataclass
from typing import Annotated

from typer import Argument

import ppl
from ppl.cli.flags import MODEL_HELP, Files, InputFlags, RunFlags, ScoringFlags, get_given
from ppl.cli.gates import GateFlags
from ppl.cli.inputs import read_source
from ppl.cli.messages import report_errors
from ppl.cli.startup import check_options, import_engine, is_printer
from ppl.core.options import model_flag
from ppl.errors import PplError, option
from ppl.inputs.rows import refuse_shard
from ppl.report.text import summary
from ppl.storage.manifest import Manifest, is_saved_run, named_folder


@dataclass(frozen=True)
class OtherFlags:
    """The flags that apply to the other model alone."""

    other_tokenizer: Annotated[str | None, model_flag("The other model's tokenizer.")] = None
    other_revision: Annotated[str | None, model_flag("The other model's revision.")] = None
    other_dtype: Annotated[str | None, model_flag("The other model's dtype. Default: --dtype.")] = None


def compare(
    base: Annotated[str, Argument(help=f"{MODEL_HELP}, or a saved run or reference.")],
    other: Annotated[str, Argument(help="The one to compare with it.")],
    files: Files = None,
    *,
    inputs: InputFlags,
    scoring: ScoringFlags,
    others: OtherFlags,
    outputs: RunFlags,
    gates: GateFlags,
) -> None:
    """Compare two models on the same text, or two saved runs.

    Example: ppl compare gpt2 distilgpt2 corpus.jsonl --html report.html
    """

    def show(comparison: ppl.Comparison) -> None:
        summary.show(comparison, outputs.json)
        gates.enforce([comparison])

    with report_errors(outputs, show):
        gates.check_limits()
        options = check_options(scoring, outputs)
        if _are_saved_runs([base, other], has_text=bool(files or inputs.text or inputs.dataset)):
            given = {name for flags in (inputs, scoring, others, outputs) for name in get_given(flags)}
            unused = ["A file"] if files else sorted(map(option, given - {"json", "html", "progress"}))
            if unused:
                raise PplError(
                    f"{unused[0]} does not apply to saved runs, which are already scored. Leave it out."
                )
            comparison = ppl.compare_runs(base, other, html=outputs.html)
        else:
            source = read_source(files, inputs, options["distributed"], exclude=outputs.paths)
            refuse_shard(source)
            import_engine()
            comparison = ppl.compare(base, other, source, **asdict(others), **outputs.keywords, **options)
        if is_printer(options):
            show(comparison)


def _are_saved_runs(names: list[str], has_text: bool) -> bool:
    """Whether only their sums are compared. Beside a model, or with its text, a reference stands for a model."""
    runs = [name for name in names if is_saved_run(name)]
    are_references = all(Manifest.read(named_folder(run)).reference is not None for run in runs)
    return not (has_text and are_references) if len(runs) == 2 else not (has_text or are_references)
