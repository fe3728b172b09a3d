import pytest
from support.decoders import write_decoder
from support.needs import package


@pytest.fixture(params=["gqa", "plain"])
def folder(request, tmp_path):
    """A tiny decoder of each family."""
    return write_decoder(tmp_path / "model", request.param)


@pytest.fixture
def endless(tmp_path):
    """A tiny decoder whose streams outlast any test."""
    return write_decoder(tmp_path / "model", context=1 << 20)


@pytest.fixture
def one_torch_thread():
    """PyTorch's threads spin, which takes minutes while other tests are using the cores."""
    torch = package("torch")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
