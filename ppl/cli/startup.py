"""The first steps of every verb that loads a model: check the options, and import torch."""

import atexit
import gc
import logging
import os
import sys
from dataclasses import asdict
from importlib import import_module
from typing import Any

from ppl.cli.flags import RunFlags, ScoringFlags
from ppl.core.options import Options
from ppl.core.processes import is_first_process, is_one_of_many
from ppl.errors import PplError


def check_options(scoring: ScoringFlags, outputs: RunFlags | None = None) -> dict[str, Any]:
    """The keywords of a `Scorer`. They are checked here too, so that a slip is refused before torch is imported."""
    options = asdict(scoring)
    if scoring.distributed is None:
        options["distributed"] = is_one_of_many()
    Options.parse({name: value for name, value in options.items() if name != "tokenizer"})
    if outputs and outputs.save_tokens and outputs.out is None:
        raise PplError("--save-tokens needs a folder to save them in. Give one with --out.")
    _quieten_libraries(scoring.progress and is_printer(options))
    return options


def is_printer(options: dict[str, Any]) -> bool:
    """Whether this is the one process that prints and writes the result."""
    return is_first_process(options["distributed"])


def import_engine() -> None:
    """Import torch and transformers with the collector off, since it wastes seconds on their million objects."""
    if "torch" not in sys.modules:
        gc.disable()
        import_module("ppl.api.scorer")
        gc.freeze()
        gc.enable()
        # Triton's bindings print a page about leaks if their objects are still frozen at the end.
        atexit.register(gc.unfreeze)


def _quieten_libraries(progress: bool) -> None:
    """Turn down the libraries' logs and bars, before they are imported. The user's own settings stand."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not (progress and sys.stderr.isatty()):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # transformers imports torchao wherever it is installed, which then lists the extensions that it lacks.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(lambda record: record.levelno > logging.WARNING)
