"""What a worker has printed."""

import os
import tempfile

_MOST_BYTES = 2**16  # Enough for the deepest stack that `faulthandler` writes.
_MOST_LINES = 8
_MOST_COLUMNS = 400


class Printed:
    """A file without a name, which no end of the run can leave behind.

    Workers inherit it, and so share its position.
    """

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def clear(self) -> None:
        self.file.seek(0)
        self.file.truncate(0)

    def end(self) -> str:
        """The last lines, with the innermost frames if the worker crashed."""
        self.file.seek(max(self.file.seek(0, os.SEEK_END) - _MOST_BYTES, 0))
        text = self.file.read(_MOST_BYTES).decode(errors="replace")
        before, fatal, stack = text.rpartition("Fatal Python error")
        lines = (before if fatal else text).splitlines()[-_MOST_LINES:]
        if fatal:
            lines += [line.strip() for line in stack.splitlines() if line.startswith("  File")][:2]
        return "\n".join(map(_cut, lines))


def _cut(line: str) -> str:
    half = _MOST_COLUMNS // 2
    return line if len(line) <= _MOST_COLUMNS else f"{line[:half]} ... {line[-half:]}"
