"""The fault of operators that take a scalar either as a number or as a 0-d array."""

import numpy as np

from opspec._base.trees import Arguments
from opspec_conformance._test_kernels.kernel import Fault


def narrowed_as_array(name: str, dtype: str = "bfloat16") -> Fault:
    def narrow(a: Arguments) -> Arguments:
        x = a[name]
        return a | {name: x.astype(dtype).astype(x.dtype)} if isinstance(x, np.ndarray) else a

    return Fault(
        "path-divergence",
        f"`{name}` loses bits when it is an array, and not when it is a number. Keep its dtype.",
        arguments=narrow,
    )
