import pytest

from tests import tiny


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny model with a context of 64 tokens, and its tokenizer."""
    return tiny.save(tmp_path_factory.mktemp("model"))
