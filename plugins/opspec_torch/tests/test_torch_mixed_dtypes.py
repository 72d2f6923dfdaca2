"""Each array beside a call's first may have any dtype that the contract takes."""

import numpy as np
import pytest
import torch

import opspec
from opspec._base.formats import FLOAT_DTYPES
from opspec._base.trees import arrays_of, map_arrays, with_arrays
from opspec._dispatch import registry
from opspec_conformance._cases.generation import generate
from opspec_cpu.catalogue import OPERATORS
from opspec_torch.memory import from_numpy, to_numpy

INTEGERS = "int64", "int32", "int16", "int8", "uint8"
OF_ONE_ARRAY = {"dropout", "gelu"}


def recast(contract):
    """For each later array and each other dtype that holds its values, a call that has it so."""
    seen = set()
    for case in generate(contract, "float32", "quick"):
        arguments = case.prepared().inputs.arguments
        for path, x in list(arrays_of(arguments).items())[1:]:
            for dtype in INTEGERS if x.dtype.kind in "iu" else FLOAT_DTYPES:
                fits = dtype in FLOAT_DTYPES or np.array_equal(x.astype(dtype), x)
                if x.size and fits and (path, dtype) not in seen:
                    seen.add((path, dtype))
                    yield f"{path} in {dtype}", with_arrays(arguments, {path: x.astype(dtype)})


def after(op, arguments, convert, **options):
    """The results of a call, and then its arrays, which it may have updated."""
    arguments = map_arrays(lambda _, x: convert(x.copy()), arguments)
    found = opspec.get(op, **options)(**arguments)
    return arrays_of({"results": found, "arguments": arguments})


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("op", sorted(OPERATORS.keys() - OF_ONE_ARRAY))
def test_a_simd_kernel_reads_each_as_the_reference_does(op):
    taken = []
    for what, arguments in recast(registry.contract(op)):
        try:
            expected = after(op, arguments, np.asarray, backend="reference")
        except TypeError:  # The contract refuses this dtype.
            continue
        taken.append(what)
        # A call's second time may take a shorter path.
        for convert, back in ((np.asarray, np.asarray), *[(from_numpy, to_numpy)] * 2):
            for path, got in after(op, arguments, convert).items():
                values, right = back(got).astype(float), expected[path].astype(float)
                np.testing.assert_allclose(values, right, 1e-3, 1e-3, err_msg=f"{path}, {what}")
    assert taken


def test_float64_scales_and_zeros_give_a_gradient():
    x = torch.ones(1, 64, requires_grad=True)
    codes = torch.full((32, 8), 0x99, dtype=torch.uint8)
    scales, zeros = (torch.full((2, 8), value, dtype=torch.float64) for value in (0.5, 8))
    y = opspec.get("quantized_linear")(x, codes, scales, zeros, group_size=32)
    y.sum().backward()
    assert y.tolist() == [[32.0] * 8]
    assert x.grad.tolist() == [[4.0] * 64]
