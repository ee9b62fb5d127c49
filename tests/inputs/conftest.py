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
