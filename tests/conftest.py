import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep compiled models out of the user's home, in this process and in those that it starts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EMDSL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
