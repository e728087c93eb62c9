import pytest


@pytest.fixture
def cli(aws, caplog):
    from tests.sagemaker.deploying import Cli  # moto takes seconds to import

    return Cli(aws, caplog)
