"""The `ppl` command. torch and transformers are imported only once there is work for them."""

from ppl.cli.commands import app


def main() -> None:
    app(prog_name="ppl")
