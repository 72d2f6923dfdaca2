"""What can stop a kernel from giving an answer: its own exceptions, and its device's."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import opspec
from opspec import Framework
from opspec_conformance._results import Finding, Rule

_OWN_FOLDERS = (Path(opspec.__file__).parent, Path(__file__).parents[1])
_LONGEST_MESSAGE = 2_000
_LONGEST_TRACEBACK = 8_000


class KernelError(Exception):
    """A kernel did something that leaves no values to judge."""

    def __init__(self, rule: Rule, message: str, output: str | None = None) -> None:
        super().__init__(message)
        self.finding = Finding(rule, message, output)

    def with_its_traceback(self) -> Finding:
        """The finding for a replay, with the traceback from the kernel's own first frame."""
        if self.__cause__ is None:
            return self.finding
        error = traceback.TracebackException.from_exception(self.__cause__)
        error.stack[:] = outside_frames(self.__cause__)
        return replace(self.finding, traceback=cut("".join(error.format()), _LONGEST_TRACEBACK))


class InputRefused(KernelError):
    """The kernel raised, or asserted on its device. Some inputs may be answered so."""


class WrongDtype(KernelError):
    def __init__(self, output: str, dtype: str, expected: str) -> None:
        super().__init__(Rule.DTYPE, f"its dtype is {dtype}, expected {expected}", output)
        self.dtypes = {output: dtype}


class Declined(Exception):
    """The kernel turns out not to take the call."""


class Unaffordable(NotImplementedError):
    """The suite has stopped a kernel that it cannot afford to run, which is no decline."""


def cut(text: str, length: int = _LONGEST_MESSAGE) -> str:
    """`text` without its middle, if it is too long."""
    half = length // 2
    return text.rstrip() if len(text) <= length else f"{text[:half]} [...] {text[-half:]}".rstrip()


def outside_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The frames of `error` that are not opspec's or the import system's."""
    return [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith("<frozen importlib")
        if not any(map(Path(frame.filename).is_relative_to, _OWN_FOLDERS))
    ]


@contextmanager
def blamed_on_kernel(part: str = "") -> Iterator[None]:
    try:
        yield
    except (KernelError, Declined, Unaffordable):
        raise
    except (Exception, SystemExit) as error:
        frame = (outside_frames(error) or traceback.extract_tb(error.__traceback__))[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        message = f"{part}raised {type(error).__name__} at {place}: {cut(str(error))}"
        raise InputRefused(Rule.RAISED, message) from error


@contextmanager
def declining() -> Iterator[None]:
    """Take a kernel's `NotImplementedError` for a decline."""
    try:
        yield
    except InputRefused as error:
        if not isinstance(cause := error.__cause__, NotImplementedError):
            raise
        said = cut(str(cause).strip().partition("\n")[0], 200)
        raise Declined(f"NotImplementedError: {said}" if said else "NotImplementedError") from None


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
