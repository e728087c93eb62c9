import gc
import os

# Set before any library reads them: no test may report home or look for cloud credentials.
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    USE_HUB_KERNELS="NO",
    NO_PROXY="127.0.0.1,localhost",
)
# Tests run side by side, one on each core. Those that are about threads ask for their own.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import transformers.dynamic_module_utils
from hypothesis import HealthCheck, settings

from rollserve.errors import UnsupportedModelError
from tests.support import tiny

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
gc.set_threshold(50_000)


def pytest_collection_finish():
    """Spares every later collection the million objects that the imports have made."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _own_cache_of_remote_code(tmp_path_factory):
    """transformers copies a checkpoint's code before it imports it."""
    os.environ["HF_MODULES_CACHE"] = folder = str(tmp_path_factory.mktemp("modules"))
    transformers.dynamic_module_utils.HF_MODULES_CACHE = folder


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def aws(tmp_path_factory):
    from tests.support.aws import fresh_aws  # moto takes seconds to import

    with fresh_aws(tmp_path_factory.mktemp("downloads")) as aws:
        yield aws


@pytest.fixture
def without_paged(monkeypatch):
    """Has the paged transformers candidate decline every model, so that a later one serves."""

    def decline(proof, *_):
        with proof.step("reference"):
            raise UnsupportedModelError("the test is of another candidate")

    monkeypatch.setattr("rollserve.proof.backends.transformers.prove_paged", decline)
