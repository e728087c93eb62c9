import pytest

from tests.support.proving import engine_for
from tests.support.sabotage import chatty_folder


@pytest.fixture(scope="session")
def started(tiny_llama, tmp_path_factory):
    with engine_for(chatty_folder(tiny_llama, tmp_path_factory.mktemp("chatty"))) as (started, _):
        yield started
