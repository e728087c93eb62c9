import shutil

import pytest

from tests.support import tiny
from tests.support.server import Server, model_folder


@pytest.fixture(scope="package")
def oracle(folder):
    return tiny.Oracle(folder)


@pytest.fixture(scope="package")
def folder(tiny_llama, tmp_path_factory):
    """Its generation config has a second EOS: the fifth token of the reply to "Ends early"."""
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("served") / "tiny-llama")
    second = tiny.Oracle(folder).tokens("Ends early", 5)[-1]
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[tiny.EOS, second])
    return model_folder(folder, "option.max_rolling_batch_prefill_tokens=48")


@pytest.fixture(scope="package")
def server(folder):
    with Server(folder) as server:
        yield server
