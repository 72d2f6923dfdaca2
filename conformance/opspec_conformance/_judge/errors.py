"""What can stop a kernel from giving an answer: its own exceptions, and its device's."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from opspec import Framework
from opspec_conformance._results import Finding, Rule


class KernelError(Exception):
    """A kernel did something that leaves no values to judge."""

    def __init__(self, rule: Rule, message: str, output: str | None = None) -> None:
        super().__init__(message)
        self.finding = Finding(rule, message, output)


class InputRefused(KernelError):
    """The kernel raised, or asserted on its device. Some inputs may be answered so."""


class Declined(Exception):
    """The kernel takes the call eagerly, but not in a graph."""


@contextmanager
def blamed_on_kernel(part: str = "") -> Iterator[None]:
    try:
        yield
    except (KernelError, Declined):
        raise
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        message = f"{part}raised {type(error).__name__} at {place}: {error}"
        raise InputRefused(Rule.RAISED, message) from error


def late_error(framework: Framework, device: str) -> Exception | None:
    """Wait for the device, and return its error. Some errors persist until the process ends."""
    if device != "cpu":
        try:
            framework.synchronize(device)
        except Exception as error:
            return error
    return None


def synchronize(framework: Framework, device: str) -> None:
    """Wait for the device, so that its errors are charged to the case that queued the work."""
    if (error := late_error(framework, device)) is not None:
        raise _device_failure(framework, device, error) from error


@contextmanager
def watching_device(framework: Framework, device: str) -> Iterator[None]:
    """Report a failed device, or a lack of memory, in place of the exception that it caused."""
    try:
        yield
    except Exception as error:
        late = late_error(framework, device)
        cause = error.__cause__ if isinstance(error, KernelError) else error
        if isinstance(cause, Exception) and framework.is_out_of_memory(cause):
            raise _device_failure(framework, device, cause) from cause
        if late is not None:
            raise _device_failure(framework, device, late) from late
        raise


def _device_failure(framework: Framework, device: str, error: Exception) -> KernelError:
    first_line = str(error).strip().partition("\n")[0]
    said = f"{type(error).__name__}: {first_line}"
    if framework.is_out_of_memory(error):
        return KernelError(
            Rule.OUT_OF_MEMORY, f"memory ran out, so its answer was not judged: {said}"
        )
    kind = InputRefused if "assert" in said else KernelError  # Only the vendor's message tells.
    return kind(Rule.DEVICE_ERROR, f"the {device} device failed while running it: {said}")
