import ctypes
import mmap
import sys

import numpy as np
import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def _serial_pytorch():
    """The expected values take many small operations, which threads slow on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def fenced():
    if sys.platform == "win32":
        pytest.skip("needs mprotect")
    return _fenced


def _fenced(array, at_end):
    """Return a read-only copy that touches a page which cannot be read."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, page + (size - array.nbytes) * at_end)
    copy[...] = array
    for offset, length, access in ((0, size + 2 * page, 0), (page, size, mmap.PROT_READ)):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(length), access) == 0
    return copy
