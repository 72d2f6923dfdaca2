"""All that the judge is handed besides the kernel."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from opspec._base.trees import Arguments
from opspec_conformance._oracles.evaluation import blamed_on_contract
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._oracles.oracle import BoundedOracle
from opspec_conformance._results import Finding
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, Values
from opspec_conformance._tolerances.mask_statistics import Mask

Probe = Callable[[Arguments], Values]
"""Runs the kernel on other values of the same shapes, and gives its first result."""


class Violation(NamedTuple):
    """A property that a kernel's output lacks, such as that its rows sum to 1."""

    output: str
    message: str
    ratio: float | None = None
    """How many times its tolerance the error is."""


Outputs = Mapping[str, Values]
GradientCheck = Callable[[Inputs, str, Values | None, tuple[int, ...] | None], Finding | None]


@dataclass(frozen=True)
class InputKind:
    """A kind of input that a kernel may leave open."""

    name: str
    meaning: str
    occurs: Callable[[Inputs], bool] = lambda inputs: True
    """False if the call has no such input."""
    decides: Callable[[Inputs], Outputs] | None = None
    """Marks the elements of each output that it decides. Without this it decides the whole call,
    which is then not made."""


@dataclass(frozen=True, kw_only=True)
class OperatorChecks:
    """The part of `Cases` that the judge needs."""

    invariants: Callable[[Arguments, Outputs, Outputs], Iterable[Violation]] | None = None
    may_raise: Callable[[Arguments], bool] | None = None
    dropout_mask: Callable[[Probe, Arguments], Mask | Values] | None = None
    open_axes: Mapping[str, slice] | None = None
    choices: Callable[[Arguments, Outputs], Outputs] | None = None


@dataclass(frozen=True)
class PreparedCase:
    """One call and the source of its expected values. Kernels judged on it share its oracles."""

    id: str
    inputs: Inputs
    make_oracle: Callable[[Inputs, str, Values | None], BoundedOracle]
    """From the inputs, a precision class, and the elements that the kernel's dropout kept."""
    checks: OperatorChecks
    check_gradient: GradientCheck | None = None
    input_kinds: Mapping[str, InputKind] = field(default_factory=dict)
    is_repeated: bool = True
    """Whether a second call must give the same bits."""
    _oracles: dict[tuple[str, bytes], BoundedOracle] = field(default_factory=dict, init=False)

    def oracle(self, precision: str, kept: Values | None) -> BoundedOracle:
        key = (precision, b"" if kept is None else kept.tobytes())
        if key not in self._oracles:
            if len(self._oracles) > 2:  # Each kernel may bring a dropout mask of its own.
                self._oracles.clear()
            self._oracles[key] = self.make_oracle(self.inputs, precision, kept)
        return self._oracles[key]

    def with_result_dtypes(self, declared: Mapping[str, str]) -> Self:
        """The case for a kernel with these dtypes, each a dtype's name or an input's."""
        inputs, arrays = self.inputs, self.inputs.call.arrays
        named = {name: arrays[to].dtype if to in arrays else to for name, to in declared.items()}
        dtypes = {
            name: to for name, to in named.items() if name in inputs.outputs and to in FLOAT_FORMATS
        }
        dtypes = {name: to for name, to in dtypes.items() if to != inputs.outputs[name].dtype}
        if not dtypes:
            return self
        cotangents = {
            n: x.astype(dtypes.get(n, x.dtype), copy=False) for n, x in inputs.cotangents.items()
        }
        # A wider result may still be rounded as the contract allows.
        narrower = {
            name: to
            for name, to in dtypes.items()
            if FLOAT_FORMATS[to].bits < FLOAT_FORMATS[inputs.outputs[name].dtype].bits
        }
        judged = replace(inputs, cotangents=cotangents, result_dtypes=narrower)
        return replace(
            self,
            inputs=replace(judged, result_dtypes=dtypes),
            make_oracle=lambda own, *setting: self.make_oracle(
                replace(judged, choices=own.choices), *setting
            ),
        )

    def with_choices_in(self, outputs: Outputs) -> Self:
        """The case for the kernel that gave `outputs`, whose own choices decide what is right."""
        if self.checks.choices is None:
            return self
        with (
            np.errstate(all="ignore"),
            blamed_on_contract(self.inputs.contract, self.checks.choices),
        ):
            choices = self.checks.choices(self.inputs.arguments, outputs)
        return replace(self, inputs=replace(self.inputs, choices=choices))

    def gradient_mistake(
        self, path: str, kept: Values | None, suspect: tuple[int, ...] | None = None
    ) -> Finding | None:
        """Evidence that the expected gradient of `path` is itself wrong."""
        if self.check_gradient is None:
            return None
        return self.check_gradient(self.inputs, path, kept, suspect)
