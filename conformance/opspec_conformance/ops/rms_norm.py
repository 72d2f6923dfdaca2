from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.rms_norm import CONTRACT
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, option
from opspec_conformance._test_kernels.correct import PLAIN_LOOPS, ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _norms


def build(c: Choice, draw: Draw) -> Arguments:
    x, weight = _norms.data(c, draw), _norms.vector(c["weight"], c, draw)
    return {"x": x, "weight": weight, "eps": c["eps"], "offset": c["offset"]}


def by_length(xp: Any, x: Values, weight: Any, eps: float, offset: float) -> Values:
    """From the row's Euclidean length, with the gain applied first."""
    width = x.shape[-1]
    length = np.hypot(np.sqrt(np.vecdot(x, x))[..., None], np.float32((eps * width) ** 0.5))
    return x * (1 if weight is None else weight + offset) * (np.float32(width**0.5) / length)


def centred(a: Arguments) -> Arguments:
    x = a["x"].astype(np.float32)
    return a | {"x": x - x.mean(-1, keepdims=True)} if x.size else a


CORRECT = [ROUNDS_EVERY_STORE, PLAIN_LOOPS, TestKernel("by-length", forward=by_length)]
CASES = _norms.cases(
    CONTRACT,
    {"offset": option(0.0, 1.0, alone=(-0.5, 1))},
    build,
    faults=[
        *_norms.shared_faults(CONTRACT),
        Fault(
            "variant-swapped", "The mean is subtracted: this is a layer norm.", arguments=centred
        ),
        Fault(
            "option-dropped:offset-in-backward",
            "The backward pass ignores `offset`.",
            backward_arguments=lambda a: a | {"offset": 0.0},
        ),
    ],
)
