"""What the suite can find wrong with one call."""

from dataclasses import dataclass

VALUE_RULES = ("element", "special", "rms", "gain", "bits", "invariant")
UNJUDGED_RULES = ("error", "new decline", "gone")
"""Failures that say nothing of the kernel's answer."""
DEVICE_ERROR, OUT_OF_MEMORY = "device error", "out of memory"
LOSSES = (DEVICE_ERROR, OUT_OF_MEMORY)
"""They count as crashes: there is no answer, and the process is not to be trusted again."""


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    got: float
    expected: float
    pass_mark: float
    """The largest error that would have passed."""


@dataclass(frozen=True)
class Finding:
    rule: str
    """The check that failed, such as "element", "dtype" or "input changed"."""
    message: str
    output: str | None = None
    """The result, or "d(x)" for the gradient of x."""
    ratio: float | None = None
    """How many times its pass mark the error is."""
    worst: Element | None = None
    step: int | None = None
    """In a scenario, the step at which two runs diverge."""


class Misbehaved(Exception):
    """A kernel did something that leaves no values to judge."""

    def __init__(self, rule: str, message: str, output: str | None = None) -> None:
        super().__init__(message)
        self.finding = Finding(rule, message, output)
