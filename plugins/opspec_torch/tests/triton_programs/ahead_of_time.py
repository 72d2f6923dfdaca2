"""Compile, for a GPU that is not there, every kernel that a model's calls would launch.

The calls are real, on tensors that hold no memory, so Triton specialises each kernel as it would
on the GPU. Usage: `python ahead_of_time.py CAPABILITY [CALL ...]`. It prints JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from opspec_torch.triton import cross_entropy, quantize_fp8, rms_norm, rotary, softmax, swiglu


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def call_softmax(x, mask, bias):
    options = {"mask": mask, "bias": bias, "scale": 0.5, "axis": -1}
    softmax.backward(x, softmax.softmax(x, **options), needs=("x", "bias"), **options)


def call_rms_norm(x, weight):
    options = {"eps": 1e-6, "offset": 0.0}
    y = rms_norm.rms_norm(x, weight, **options)
    rms_norm.backward(y, x, weight, needs=("x", "weight"), **options)


def call_swiglu(gate, up):
    swiglu.backward(swiglu.swiglu(gate, up), gate, up, needs=("gate", "up"))


def call_cross_entropy(logits, smoothing):
    labels = empty(len(logits), dtype=torch.int64)
    options = {"ignore_index": -100, "label_smoothing": smoothing, "reduction": "mean"}
    loss = cross_entropy.cross_entropy(logits, labels, **options)
    cross_entropy.backward(loss, logits, labels, **options)


half, single = partial(empty, dtype=torch.float16), partial(empty, dtype=torch.float32)
heads, angles = empty(8, 4096, 32, 128).transpose(1, 2), single(4096, 64)
CALLS = {
    "softmax": lambda: call_softmax(
        empty(8, 16, 512, 512), empty(8, 1, 1, 512, dtype=torch.bool), empty(16, 512, 512)
    ),
    "wide softmax": lambda: call_softmax(single(64, 2**17), single(2**17), single(64, 2**17)),
    "rms_norm": lambda: call_rms_norm(empty(8192, 8192), single(8192)),
    "wide rms_norm": lambda: call_rms_norm(half(8192, 20480), half(20480)),
    "swiglu": lambda: call_swiglu(*empty(2**18, 2 * 14336).chunk(2, -1)),
    "rotary": lambda: rotary.rotary(heads, angles, angles, interleaved=False),
    "partial rotary": lambda: rotary.rotary(heads, *[half(4096, 32)] * 2, interleaved=True),
    "cross_entropy": lambda: call_cross_entropy(single(8192, 1024), 0.1),
    "wide cross_entropy": lambda: call_cross_entropy(empty(2**15, 128256), 0.0),
    "e4m3": lambda: quantize_fp8.quantize_fp8(empty(2**16, 2**16), single(), format="e4m3"),
    "e5m2": lambda: quantize_fp8.quantize_fp8(single(4096, 4096), 2.0, format="e5m2"),
}


def facts_of(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = compiled.asm["ptx"]
    return {
        "kernel": compiled.name,
        "target": re.search(r"\.target (\w+)", ptx)[1],
        "warps": compiled.metadata.num_warps,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": compiled.metadata.shared,
        "instructions": sorted(set(re.findall(r"\b(?:ld|st|atom|red|cp|cvt)\.[\w.:]+", ptx))),
    }


def compile_calls(capability, calls):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    run, facts = triton.JITFunction.run, []

    def compile_only(kernel, *args, warmup, **kwargs):
        facts.append({"call": name} | facts_of(run(kernel, *args, warmup=True, **kwargs)))

    triton.JITFunction.run = compile_only
    for name in calls:
        calls[name]()
    return facts


if __name__ == "__main__":
    chosen = {name: CALLS[name] for name in sys.argv[2:] or CALLS}
    print(json.dumps(compile_calls(int(sys.argv[1]), chosen)))
