"""A case's arrays, for stepping through a kernel by hand."""

import io
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from opspec import Contract, Framework
from opspec._base.trees import arrays_of, map_arrays
from opspec._dispatch import registry
from opspec._kernels.kernel import Precision, check_precision
from opspec_conformance._cases.case import Case
from opspec_conformance._judge.memory import GuardedCopy
from opspec_conformance._results import AGAINST
from opspec_conformance._self_check import reference_mask
from opspec_conformance._tolerances.formats import Values
from opspec_conformance._tolerances.rules import MARGIN


@dataclass(frozen=True)
class CaseData:
    """What a kernel is given in one case, and what it must give back.

    Attributes:
        arguments: Every argument by the contract's name, with the case's strides.
        cotangents: By the result's name. Empty if the case has no gradients.
        expected: NumPy arrays by the result's name, or as "d(x)". Floats are in float64.
        tolerances: How far each element may be from `expected`.
    """

    id: str
    arguments: dict[str, Any]
    cotangents: dict[str, Any]
    expected: dict[str, Values]
    tolerances: dict[str, Values]


def load_case(
    case: str,
    *,
    framework: str = "numpy",
    device: str = "cpu",
    precision: Precision = "strict",
    contract: Contract | None = None,
) -> CaseData:
    """The arrays of the case with this id, with its inputs in `framework` and on `device`.

    With dropout, the expected values are for the reference's mask. `contract` is one that is not
    installed.
    """
    check_precision(precision)
    if case.startswith(AGAINST):
        raise ValueError(f"{case} varies an example of yours, so the id alone has no arrays.")
    found, adapter = Case.parse(case, contract), registry.framework(framework)
    if found.is_huge:
        raise ValueError(f"{case} is a few rows, repeated to gigabytes. Leave out `repeats`.")
    prepared = found.prepared()
    inputs, oracle = prepared.inputs, prepared.oracle(precision, reference_mask(found))
    if oracle.why_unjudged:
        raise ValueError(f"{case} has no expected values: {oracle.why_unjudged}.")
    expected, tolerances = {}, {}
    for name in inputs.outputs:
        if (exact := oracle.exact(name)) is not None:
            expected[name], tolerances[name] = exact.copy(), np.zeros(exact.shape)
        else:
            bounded = oracle.expected(name)
            expected[name], tolerances[name] = bounded.value.copy(), MARGIN * bounded.bound
    arguments, cotangents = (
        _copies(arrays, adapter, device) for arrays in (inputs.arguments, inputs.cotangents)
    )
    return CaseData(found.id, arguments, cotangents, expected, tolerances)


def _copies(arrays: dict[str, Any], adapter: Framework, device: str) -> dict[str, Any]:
    return map_arrays(
        lambda _, x: adapter.to_device(adapter.from_numpy(GuardedCopy(x).array), device), arrays
    )


def arrays_by_key(data: CaseData) -> dict[str, Values]:
    """The NumPy arrays of `data`, by their keys in a file."""
    parts = {"cotangent": data.cotangents, "expected": data.expected, "tolerance": data.tolerances}
    named = {f"{part}/{name}": x for part, arrays in parts.items() for name, x in arrays.items()}
    return arrays_of(data.arguments) | named


def options_of(data: CaseData) -> dict[str, Any]:
    return {name: value for name, value in data.arguments.items() if not arrays_of({name: value})}


def as_npz(data: CaseData) -> bytes:
    """NumPy's format has no bfloat16, fp8 or strides, so the key "case" records them as JSON."""
    arrays = arrays_by_key(data)
    described = {
        "id": data.id,
        "options": options_of(data),
        "dtypes": {key: x.dtype.name for key, x in arrays.items()},
        "strides": {key: [s // x.itemsize for s in x.strides] for key, x in arrays.items()},
    }
    portable: dict[str, Any] = {
        key: x if x.dtype.isbuiltin == 1 else x.astype(np.float32) for key, x in arrays.items()
    }
    file = io.BytesIO()
    np.savez(file, case=json.dumps(described, default=repr), **portable)
    return file.getvalue()
