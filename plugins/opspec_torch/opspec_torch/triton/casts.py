"""Conversions between float32 and the storage dtypes, rounded to nearest even.

Triton's interpreter truncates to bfloat16, rounds fp8's ties away from zero and does not saturate,
and GPUs before sm_89 cannot convert to e4m3. Those conversions are done on the bits.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def widened(x):
    if INTERPRETED and x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def narrowed(x, dtype: tl.constexpr):
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        narrow = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        narrow = x.to(dtype)
    return narrow


@triton.jit
def fp8_codes(x, E4M3: tl.constexpr):
    """The uint8 codes of `x` in e4m3 or e5m2. They saturate, and keep NaN."""
    if not INTERPRETED and tl.target_info.cuda_capability_geq(9, 0):
        codes = x.to(tl.float8e4nv if E4M3 else tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        DROPPED: tl.constexpr = 20 if E4M3 else 21  # Bits of float32's significand.
        LEAST_NORMAL: tl.constexpr = (127 - (6 if E4M3 else 14)) << 23
        size = tl.minimum(tl.abs(x), 448.0 if E4M3 else 57344.0)
        binade = tl.maximum(size.to(tl.int32, bitcast=True) & 0x7F800000, LEAST_NORMAL)
        # The last place of `anchor` is that of the result, so the addition does the rounding.
        anchor = binade + (DROPPED << 23)
        steps = (size + anchor.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - anchor
        unsigned = tl.where(x == x, ((binade - LEAST_NORMAL) >> DROPPED) + steps, 0x7F)
        codes = (unsigned | (x.to(tl.int32, bitcast=True) >> 24 & 0x80)).to(tl.uint8)
    return codes
