import shutil

import pytest

from tests.support import tiny
from tests.support.openapi import OpenApi
from tests.support.proving import engine_for
from tests.support.server import Server, model_folder


@pytest.fixture(scope="session")
def oracle(folder):
    return tiny.Oracle(folder)


@pytest.fixture(scope="session")
def folder(tiny_llama, tmp_path_factory):
    """Its generation config has a second EOS: the fifth token of the reply to "Ends early"."""
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("served") / "tiny-llama")
    second = tiny.Oracle(folder).tokens("Ends early", 5)[-1]
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[tiny.EOS, second])
    (folder / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
    return model_folder(folder, "option.max_rolling_batch_prefill_tokens=48")


@pytest.fixture(scope="session")
def server(folder):
    """Each reply that a test gets from it is also held to its OpenAPI document."""
    with Server(folder) as server:
        server.http.event_hooks["response"] = [OpenApi(server).check]
        yield server


@pytest.fixture(scope="session")
def started(folder):
    with engine_for(folder) as (started, _):
        yield started
