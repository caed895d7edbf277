import pytest

from tests.checkpoint import fake_store


@pytest.fixture
def store():
    with fake_store.empty() as store:
        yield store
