import pytest

from graftlm.core.cells import Origin


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAFTLM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def origin(tmp_path):
    return Origin(tmp_path)


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """Gives the folder of a family's tiny model."""
    from tiny_encoders import save_tiny

    root = tmp_path_factory.mktemp("encoders")
    return lambda family: str(root / family if (root / family).exists() else save_tiny(family, root / family))
