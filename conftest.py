import os

import pytest

# Test processes share the cores, and a thread pool that spins would starve the others.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture
def empty_dispatch_caches():
    """For a test that counts on a shortcut: a cache that other tests have filled puts it off."""
    from opspec._dispatch import operators, registry

    for name in registry.contracts():
        operators._cache(name, None, "strict").__init__(None, "strict")
