"""Where PyTorch's devices differ, for the kernels that run on any of them."""

import torch

from opspec import Call

FP8_OPERATORS = ("quantize_fp8", "fp8_linear")
_BLOCKS_FP8 = {"mxfp8_e4m3": "float8_e4m3fn", "mxfp8_e5m2": "float8_e5m2", "nvfp4": "float8_e4m3fn"}


def is_cpu_or_nvidia(device: str) -> bool:
    """AMD's GPUs go by "cuda" too."""
    return device == "cpu" or (device.startswith("cuda") and torch.version.cuda is not None)


def fp8_dtypes(call: Call) -> set[str]:
    """Those of the call's inputs, and of the codes or scales that `quantize_blocks` makes."""
    made = _BLOCKS_FP8.get(call["format"], "") if call.op == "quantize_blocks" else ""
    dtypes = (made, *(info.dtype for info in call.arrays.values()))
    return {dtype for dtype in dtypes if dtype.startswith("float8")}


def device_declines(call: Call, is_native: bool) -> str | None:
    """Why the call's device would not give what PyTorch's dtypes and operators promise."""
    if call.device == "mps" and (call.op in FP8_OPERATORS or fp8_dtypes(call)):
        return "Apple's GPUs have no fp8"
    if call.device == "mps" and call.op == "update_fp8_scale":
        return "it divides in float64, which Apple's GPUs lack"
    if call.device != "hpu":
        return None
    if call.dtype == "float64":
        return "a Gaudi computes float64 as float32"
    if call.op in FP8_OPERATORS or fp8_dtypes(call):
        return "fp8 differs from one Gaudi to another, so it is left to the plugin opspec-hpu"
    if is_native and call.op == "gelu" and not call["approximate"]:
        return "on a Gaudi, PyTorch's gelu takes the tanh form by default"
    return None
