"""The kernels of the backend `tf`."""

from dataclasses import replace

from opspec import Kernel
from opspec.plugin import framework_kernels
from opspec_tf.ops import adamw, attention, gelu, norms, softmax, swiglu

# Only where a graph of the reference would be slower than TensorFlow's own operator.
_NATIVE = (adamw, attention, gelu, norms, softmax, swiglu)


def kernels() -> list[Kernel]:
    found = framework_kernels("tf", [kernel for module in _NATIVE for kernel in module.KERNELS])
    return [replace(kernel, has_run_on=lambda device: device == "cpu") for kernel in found]
