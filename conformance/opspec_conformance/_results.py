"""The outcome of one kernel on one case."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, TypeAlias

Status: TypeAlias = Literal[
    "passed", "failed", "crashed", "timeout", "declined", "expected", "unjudged"
]

AGAINST = "against/"
"""How the id of a case starts, if its reference is the user's own and not a contract."""
FROM_PYTHON = "check"
"""The backend of a result of `check` or `check_against`, which know a kernel's name but no file."""


class Rule(StrEnum):
    """What a kernel can fail. Stored reports hold these values, so they never change."""

    ELEMENT, SPECIAL, RMS, BIAS, BITS = "element", "special", "rms", "gain", "bits"
    INVARIANT, DIVERGENCE, NO_GRADIENT = "invariant", "divergence", "no gradient"
    TYPE, SHAPE, DTYPE, DEVICE = "type", "shape", "dtype", "device"
    INPUT_CHANGED, STRAY_WRITE = "input changed", "stray write"
    SHARED_BUFFER, UNREPEATABLE, STALE = "shared buffer", "unrepeatable", "stale"
    DROPOUT_RATE, DROPOUT_REPEATS = "dropout rate", "dropout repeats"
    DROPOUT_CORRELATED = "dropout correlated"
    RAISED, CRASHED, TIMEOUT, NOT_RUN = "raised", "crashed", "timeout", "not run"
    DEVICE_ERROR, OUT_OF_MEMORY = "device error", "out of memory"
    SUITE_ERROR, NEW_DECLINE, NOW_PASSES = "error", "new decline", "gone"
    CONTRACT = "contract"

    __repr__ = str.__repr__  # To users, a rule is a string.


VALUE_RULES = {Rule.ELEMENT, Rule.SPECIAL, Rule.RMS, Rule.BIAS, Rule.BITS, Rule.INVARIANT}
DROPOUT_RULES = {Rule.DROPOUT_RATE, Rule.DROPOUT_REPEATS, Rule.DROPOUT_CORRELATED}
UNJUDGED_RULES = {Rule.SUITE_ERROR, Rule.NEW_DECLINE, Rule.NOW_PASSES, Rule.CONTRACT}
"""Failures that say nothing of the kernel's answer."""
DEVICE_FAILURES = {Rule.DEVICE_ERROR, Rule.OUT_OF_MEMORY}
"""They count as crashes: there is no answer, and the process is not to be trusted again."""
LOST: dict[Rule, Status] = {
    **dict.fromkeys((*DEVICE_FAILURES, Rule.CRASHED), "crashed"),
    Rule.TIMEOUT: "timeout",
}
"""The status of a case in which the kernel gave no answer."""


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    got: float
    expected: float
    pass_mark: float
    """The largest error that would have passed."""


@dataclass(frozen=True)
class Finding:
    rule: Rule
    message: str
    output: str | None = None
    """The result, or "d(x)" for the gradient of x."""
    ratio: float | None = None
    """How many times its tolerance the error is."""
    worst: Element | None = None
    step: int | None = None
    """In a scenario, the step at which two runs diverge."""
    traceback: str = ""
    """Of the kernel's exception, in a replay."""


@dataclass(frozen=True, kw_only=True)
class Result:
    backend: str
    kernel: str
    op: str
    case: str
    """The id, from which the case can be rebuilt."""
    dtype: str
    device: str
    status: Status
    findings: tuple[Finding, ...] = ()
    note: str | None = None
    """Why it was declined or unjudged, or why its gradients were declined."""
    gaps: tuple[str, ...] = ()
    """The elements and the rules that were left out of its verdict."""
    share: float | None = None
    """The worst element's error over its tolerance."""
    gradients: bool = False
    """Whether any gradient was judged."""
    is_trivial: bool = False
    """Whether it passed with nothing to compute: on an empty input, or by refusing a bad one."""
    printed: str = ""
    """The end of what the kernel printed, if it did not pass."""
    resolutions: dict[str, float] = field(default_factory=dict, hash=False)
    """Against the user's reference: the smallest relative error that each output's check sees."""

    @property
    def is_failure(self) -> bool:
        return self.status in ("failed", "crashed", "timeout")

    @property
    def rules(self) -> set[str]:
        """The checks that failed."""
        return {finding.rule for finding in self.findings}

    @property
    def is_partial(self) -> bool:
        """Whether it passed, but with its gradients declined."""
        return self.status == "passed" and self.note is not None

    @property
    def subject(self) -> tuple[str, str, str, str]:
        """What was tested: the operator, the backend, the kernel and the device."""
        return self.op, self.backend, self.kernel, self.device


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The median time of a forward pass on the example, for a kernel and for its reference."""

    op: str
    backend: str
    dtype: str
    kernel_ms: float
    reference_ms: float


def by_subject(results: Iterable[Result]) -> dict[tuple[str, str, str, str], list[Result]]:
    groups: dict[tuple[str, str, str, str], list[Result]] = {}
    for result in results:
        groups.setdefault(result.subject, []).append(result)
    return groups
