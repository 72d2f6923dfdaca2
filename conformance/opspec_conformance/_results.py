"""The outcome of one kernel on one case."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from opspec_conformance._findings import Finding

Status: TypeAlias = Literal["passed", "failed", "crashed", "timeout", "declined", "expected"]

GRADIENTS_DECLINED = "gradients declined: "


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
    """Why it was declined, or what part of it was not judged."""
    share: float | None = None
    """The worst element's error over its pass mark."""
    gradients: bool = False
    """Whether any gradient was judged."""
    printed: str = ""
    """The end of what the kernel printed, if it did not pass."""

    @property
    def is_failure(self) -> bool:
        return self.status in ("failed", "crashed", "timeout")

    @property
    def rules(self) -> set[str]:
        """The checks that failed."""
        return {finding.rule for finding in self.findings}

    @property
    def is_partial(self) -> bool:
        """Whether it passed, but with its gradients declined or its values not judged."""
        return self.status == "passed" and self.note is not None

    @property
    def subject(self) -> tuple[str, str, str, str]:
        """What was tested: the operator, the backend, the kernel and the device."""
        return self.op, self.backend, self.kernel, self.device
