"""The `ppl` command. torch and transformers are imported only once there is work for them."""

import os

from ppl.cli.commands import app
from ppl.cli.messages import STATUS_OF_INTERRUPT


def main() -> None:
    try:
        app(prog_name="ppl")
    except SystemExit as exit:
        if exit.code == STATUS_OF_INTERRUPT:
            # Every file is closed by now. Do not wait for a thread that is inside a long call to a tokenizer.
            os._exit(STATUS_OF_INTERRUPT)
        raise
