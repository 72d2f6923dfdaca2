"""Running a contract's reference and gradient on the error model."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from opspec._base.formats import ALL_FLOAT_DTYPES, FORMATS
from opspec._base.trees import arrays_of, map_arrays
from opspec._contracts.contract import Contract, name_results, pack_results
from opspec_conformance._oracles.inputs import Inputs, gradient_name
from opspec_conformance._tolerances.formats import Values
from opspec_conformance._tolerances.namespace import TrackingNamespace
from opspec_conformance._tolerances.tracked import CannotFollow, Tracked


class ContractError(ValueError):
    """A mistake in a contract or its cases, which no kernel is to blame for."""

    def __init__(self, contract: Contract, problem: str) -> None:
        super().__init__(f"The contract of {contract.name} is at fault: {problem}")

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args  # From a worker, without the contract.


@np.errstate(all="ignore")
def evaluate(xp: TrackingNamespace, inputs: Inputs) -> dict[str, Any]:
    """The results, and the gradients that `inputs` needs, before they are rounded as outputs."""
    contract = inputs.contract

    def track(_: str, array: Values) -> Any:
        dtype = array.dtype.name
        if dtype not in ALL_FLOAT_DTYPES:
            return array
        values = array.astype(np.float64, order="C")
        tracked = Tracked(xp, values, is_stored=dtype == inputs.storage_dtype)
        tracked.is_fp8 = FORMATS[dtype].width <= 8
        return tracked

    arguments = map_arrays(track, inputs.arguments)
    with blamed_on_contract(contract, contract.reference):
        returned = contract.reference(xp, **arguments)
    names = list(inputs.results)
    if len(names) > 1 and not (isinstance(returned, tuple | list) and len(returned) == len(names)):
        raise ContractError(contract, f"the reference must return a tuple ({', '.join(names)}).")
    outputs = arrays_of(name_results(names, returned))
    if inputs.needs:
        if contract.gradient is None:
            raise ContractError(contract, "it has `differentiable` but no `gradient`. Give it one.")
        cotangents = dict.fromkeys(inputs.results) | map_arrays(track, inputs.cotangents)
        with blamed_on_contract(contract, contract.gradient):
            gradients = contract.gradient(xp, pack_results(cotangents), **arguments)
        for path in inputs.needs:
            if not isinstance(gradients, Mapping) or path not in gradients:
                raise ContractError(contract, f"its gradient must return a dict with {path!r}.")
            outputs[gradient_name(path)] = gradients[path]
    for name, info in inputs.outputs.items():
        if (shape := getattr(outputs.get(name), "shape", None)) != tuple(info.shape):
            got = "no array" if shape is None else f"shape {shape}"
            raise ContractError(contract, f"it gives {got} for {name}, which has {info.shape}.")
    return {name: outputs[name] for name in inputs.outputs}


@contextmanager
def blamed_on_contract(contract: Contract, function: Callable[..., Any]) -> Iterator[None]:
    """Report an exception at the author's own line, and not at one inside the suite."""
    try:
        yield
    except (CannotFollow, MemoryError):
        raise
    except Exception as error:
        file = getattr(getattr(function, "__code__", None), "co_filename", None)
        lines = [
            line for line in traceback.extract_tb(error.__traceback__) if line.filename == file
        ]
        place = getattr(function, "__name__", "it")
        if lines:
            place += f" ({Path(lines[-1].filename).name}:{lines[-1].lineno})"
            place += f", in `{lines[-1].line}`," if lines[-1].line else ""
        said = str(error).replace("TrackingNamespace.", "xp.").rstrip(".")
        if "does not support ufuncs" in said:
            said = "A reference cannot call NumPy. Use the functions of xp"
        elif said.startswith("xp.") and "argument" in said:
            said += ". docs/guides/backends.md lists the signatures"
        raise ContractError(contract, f"{place} raised {type(error).__name__}: {said}.") from None
