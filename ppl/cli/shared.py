"""What every command that loads a model does first."""

import atexit
import gc
import sys
from dataclasses import asdict
from importlib import import_module
from typing import Annotated, Any

from typer import Argument

from ppl.cli.flags import OutputFlags, ScoringFlags
from ppl.cli.messages import quieten_libraries
from ppl.core.options import Options
from ppl.core.processes import is_first_process, is_one_of_many
from ppl.errors import PplError

MODEL_HELP = "A hub name, a folder, a PEFT adapter or a GGUF file"
Files = Annotated[
    list[str] | None, Argument(help="Files, folders or patterns; - is standard input.", show_default=False)
]


def options_of(scoring: ScoringFlags, outputs: OutputFlags | None = None) -> dict[str, Any]:
    """Checked here as well, so that a slip is refused before torch is imported."""
    options = {name: value for name, value in asdict(scoring).items() if name != "tokenizer"}
    if scoring.distributed is None:
        options["distributed"] = is_one_of_many()
    Options.parse(options)
    if outputs and outputs.save_tokens and outputs.out is None:
        raise PplError("--save-tokens needs a folder to save them in. Give one with --out.")
    quieten_libraries(scoring.progress and prints(options))
    return options


def import_engine() -> None:
    """torch and transformers make a million objects that live for ever. Collecting among them wastes seconds."""
    if "torch" not in sys.modules:
        gc.disable()
        import_module("ppl.api.scorer")
        gc.freeze()
        gc.enable()
        # Triton's bindings print a page about leaks if their objects are still frozen at the end.
        atexit.register(gc.unfreeze)


def prints(options: dict[str, Any]) -> bool:
    return is_first_process(options["distributed"])
