import pytest

from ppl.errors import naming_flags


@pytest.fixture(autouse=True)
def messages_name_flags(request):
    """These tests read messages as the command line words them, unless they ask for Python's."""
    if "python_messages" in request.fixturenames:
        yield
    else:
        with naming_flags():
            yield


@pytest.fixture
def python_messages():
    """Leaves messages as a caller of `ppl.read` gets them."""


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    library = pytest.importorskip("datasets")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    return library
