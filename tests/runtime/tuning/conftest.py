import pytest


@pytest.fixture(autouse=True)
def _own_store(fresh):
    """Every test here starts with no stored results."""
