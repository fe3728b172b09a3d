import pytest
from support.decoders import write_decoder


@pytest.fixture(params=["gqa", "plain"])
def folder(request, tmp_path):
    """A tiny decoder of each family."""
    return write_decoder(tmp_path / "model", request.param)


@pytest.fixture
def endless(tmp_path):
    """A tiny decoder whose streams outlast any test."""
    return write_decoder(tmp_path / "model", context=1 << 20)
