"""The line of the user's code at which an exception was raised."""

import sys
import traceback
from pathlib import Path

_LIBRARIES = {"torch", "numpy", "opspec", "opspec_conformance", "opspec_torch"}
_LIBRARIES |= sys.stdlib_module_names


def users_line(error: BaseException) -> str:
    """As in " at model.py:12 (`y = x.numpy()`)". Empty if only PyTorch's own code was running."""
    frames = traceback.walk_tb(error.__traceback__)
    own = [
        (frame, line)
        for frame, line in frames
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ]
    if not own:
        return ""
    (found,) = traceback.StackSummary.extract(own[-1:])
    code = f" (`{found.line}`)" if found.line else ""
    return f" at {Path(found.filename).name}:{found.lineno}{code}"
