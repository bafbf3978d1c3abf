from contextlib import ExitStack, closing

import pytest
from loopback import TOKEN, Served


@pytest.fixture(scope="session", autouse=True)
def fuses(tmp_path_factory):
    """The folder in which a file tells a server to kill itself, and at which call."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SERVER_TOKEN", TOKEN)
        patch.setenv("SERVER_FOLDER", str(folder := tmp_path_factory.mktemp("fuses")))
        yield folder


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda kind, **variables: stack.enter_context(closing(Served(kind, **variables)))
