import pytest

import ckw


@pytest.fixture
def fresh(tmp_path):
    """A context that has built nothing and has no stored results."""
    with ckw.Context(cache_dir=tmp_path / "cache") as made:
        yield made


@pytest.fixture(params=["in place", "mapped", "copied"])
def memory(request, _memory_contexts):
    """Each way in which a device may reach NumPy's memory."""
    with _memory_contexts[request.param] as made:
        yield made


@pytest.fixture(scope="session")
def _memory_contexts():
    contexts = {name: ckw.Context() for name in ("in place", "mapped", "copied")}
    for name in ("mapped", "copied"):
        contexts[name].uses_host_memory = contexts[name].takes_addresses = False
    contexts["copied"].shares_host_memory = False
    return contexts
