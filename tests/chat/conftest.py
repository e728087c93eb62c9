import pytest

from tests.support.scripted import Scripted


@pytest.fixture(scope="session")
def model():
    scripted = Scripted()
    yield scripted
    scripted.engine.close()
