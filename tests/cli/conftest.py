import pytest
from transformers.utils import logging
from typer.testing import CliRunner

from ppl.cli.commands import app
from tests import tiny


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def ppl_command(tmp_path, monkeypatch):
    """Runs the command in an empty folder. Its environment is put back, since the command adds to it."""
    monkeypatch.chdir(tmp_path)
    unset = dict.fromkeys(["TRANSFORMERS_VERBOSITY", "HF_HUB_DISABLE_PROGRESS_BARS"])

    def run(*arguments, input=None, charset="utf-8", **environment):
        words = list(map(str, arguments))
        return CliRunner(charset).invoke(app, words, input, unset | environment, catch_exceptions=False)

    # In a process of its own, the command does this before transformers is imported.
    logging.disable_progress_bar()
    yield run
    logging.enable_progress_bar()
