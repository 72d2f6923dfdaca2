import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def _serial_pytorch():
    """The expected values take many small operations, which threads slow on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
