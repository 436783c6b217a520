import pytest

from tests.serving.checkpoints import Reference, save_tiny

pytest.register_assert_rewrite("tests.serving.api_suite")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """One KV head, so that only DCP can split the cache."""
    return save_tiny(tmp_path_factory.mktemp("tiny"), num_key_value_heads=1)


@pytest.fixture(scope="session")
def reference(smollm):
    return Reference(smollm)


@pytest.fixture
def anyio_backend():
    return "asyncio"
