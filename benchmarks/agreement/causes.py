"""Why a recording missed a fault that the contract's cases catch."""

from collections.abc import Iterator, Sequence

from opspec import Contract
from opspec._dispatch import registry
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.generation import generate
from opspec_conformance._judge.judge import judge
from opspec_conformance._tolerances.formats import TESTED_DTYPES

from .trials import Trial

CAUSES = {
    "empty": "An empty array, which no case has",
    "non-finite": "A NaN or an infinity, which only the `full` level draws",
    "option": "An option that no example used",
    "dtype": "A dtype, or a mix of dtypes, that no example had",
    "calling": "A layout, cotangent or order of calls that no case had",
    "size": "Another size that no case reached",
    "values": "Other values that no draw reached",
    "tolerance": "The contract rejects it on the very same inputs",
}
"""A case that differs from the examples in several ways counts for the first."""
_OF_VALUES = ("values", "hides", "labels", "stray", "angles", "overflow", "place")
_OF_CALLING = ("layout", "upstream", "gradients", "calls")


def explained(
    contract: Contract, examples: Sequence[Case], misses: Sequence[Trial]
) -> Iterator[tuple[Trial, str, str]]:
    """Each with its cause, from the contract's failing case that is nearest to the examples."""
    kernels = {id(miss): registry.bind(miss.kernel.kernel(contract), "test") for miss in misses}
    left = []
    for miss in misses:
        verdicts = (judge(kernels[id(miss)], case, only_once=True) for case in miss.shown_on)
        if failed := next((verdict for verdict in verdicts if verdict.findings), None):
            yield miss, "tolerance", f"{failed.case.id}: {failed.findings[0].message}"
        else:
            left.append(miss)
    cases = [case for dtype in TESTED_DTYPES for case in generate(contract, dtype, "standard")]
    new = {case: list(_new_in(case, examples)) for case in cases}
    for case in sorted(
        cases, key=lambda case: (len(new[case]), case.dtype != "float32", case.cost)
    ):
        for miss in list(left):
            if judge(kernels[id(miss)], case.prepared(), only_once=True).findings:
                left.remove(miss)
                yield miss, min(new[case], key=list(CAUSES).index, default="values"), case.id
    assert not left, "The contract misses a fault too."


def _new_in(case: Case, examples: Sequence[Case]) -> Iterator[str]:
    """A cause for each thing that the case has, and no example."""
    if all(example.dtype != case.dtype for example in examples):
        yield "dtype"
    for name, value in case.choice.items():
        if any(example.choice[name] == value for example in examples):
            continue
        if case.space.factors[name].is_size:
            yield "size" if value else "empty"
        elif value in ("nan", "inf", "-inf"):
            yield "option" if name == "mask" else "non-finite"
        elif name in _OF_VALUES or name in _OF_CALLING:
            yield "values" if name in _OF_VALUES else "calling"
        else:
            yield "dtype" if value in ("float32", "mixed") else "option"
