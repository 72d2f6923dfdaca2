"""What can go wrong with a device, as opposed to a kernel's answer."""

from collections.abc import Iterator
from contextlib import contextmanager

from opspec import Framework
from opspec_conformance._findings import DEVICE_ERROR, OUT_OF_MEMORY, Misbehaved


def late_error(framework: Framework, device: str) -> Exception | None:
    """Wait for the device. After some errors, it gives them again until the process ends."""
    if device != "cpu":
        try:
            framework.synchronize(device)
        except Exception as error:
            return error
    return None


def settle(framework: Framework, device: str) -> None:
    """Wait for the device, so that its errors are charged to the case that queued the work."""
    if (error := late_error(framework, device)) is not None:
        raise _loss(framework, device, error) from error


@contextmanager
def watched(framework: Framework, device: str) -> Iterator[None]:
    """Tell a failed device, or a lack of memory, from whatever exception it caused."""
    try:
        yield
    except Exception as error:
        late = late_error(framework, device)
        cause = error.__cause__ if isinstance(error, Misbehaved) else error
        if isinstance(cause, Exception) and framework.is_out_of_memory(cause):
            raise _loss(framework, device, cause) from cause
        if late is not None:
            raise _loss(framework, device, late) from late
        raise


def _loss(framework: Framework, device: str, error: Exception) -> Misbehaved:
    first_line = str(error).strip().partition("\n")[0]
    said = f"{type(error).__name__}: {first_line}"
    if framework.is_out_of_memory(error):
        return Misbehaved(OUT_OF_MEMORY, f"memory ran out, so its answer was not judged: {said}")
    return Misbehaved(DEVICE_ERROR, f"the {device} device failed while running it: {said}")
