"""Normalisation by the root mean square."""

from functools import partial

from opspec_cpu.ops import _norms

rms_norm = partial(_norms.forward, centred=False)
rms_norm_backward = partial(_norms.backward, centred=False)
