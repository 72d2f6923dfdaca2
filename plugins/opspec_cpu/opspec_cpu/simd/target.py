"""The processor that Numba compiles for, and the vector sizes that follow from it."""

import platform

import numba
from llvmlite import binding

from opspec_cpu.private_api import host_cpu_features

_OVERRIDE = numba.config.CPU_FEATURES
FEATURES: str = host_cpu_features() if _OVERRIDE is None else _OVERRIDE
NAME = f"{platform.machine()} {numba.config.CPU_NAME} {FEATURES}"

_ENABLED = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}
_ARM = platform.machine().lower() in ("aarch64", "arm64")

AVX512 = {"avx512f", "avx512bw"} <= _ENABLED
LANES = 16 if AVX512 else 8 if "avx2" in _ENABLED else 4
REGISTERS = 32 if AVX512 or _ARM else 16
# Without the instructions, LLVM calls conversion routines that Numba does not link.
CONVERTS_FLOAT16 = _ARM or "f16c" in _ENABLED
# AMD's Zen keeps a line that is prefetched as non-temporal out of its last cache, at no cost in
# bandwidth. Intel's processors may drop such a line before it is read.
PREFETCHES_PAST_CACHE = (numba.config.CPU_NAME or binding.get_host_cpu_name()).startswith("znver")
