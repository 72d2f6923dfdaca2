"""The fused norms against onnxruntime's, which must be installed.

python -m benchmarks.oracles.gates
"""

import numpy as np

import opspec
from benchmarks.audit import ort_contrib

from . import relative_error


def main() -> None:
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in [(64, 4096)] * 2 + [(4096,)]]
    add, gate = (opspec.get(op, backend="reference") for op in ("add_rms_norm", "gated_rms_norm"))
    theirs = ort_contrib.skip_simplified_layer_normalization(*arrays)
    print("SkipSimplifiedLayerNormalization:", *map(relative_error, add(*arrays), theirs))
    print("GatedRMSNorm:", relative_error(gate(*arrays), ort_contrib.gated_rms_norm(*arrays)))


if __name__ == "__main__":
    main()
