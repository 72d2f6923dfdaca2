"""Layer normalisation."""

from functools import partial

from opspec_cpu.ops import _norms

layer_norm = partial(_norms.forward, centred=True)
layer_norm_backward = partial(_norms.backward, centred=True)
