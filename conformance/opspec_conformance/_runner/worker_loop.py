"""The script of a worker process: it answers pickled calls, from stdin to stdout.

Each message is pickled twice, so that one that cannot be loaded leaves the stream in step.
"""

import faulthandler
import json
import os
import pickle
import sys
import traceback
from contextlib import suppress
from typing import BinaryIO

READY = b"opspec's worker is ready\n"
"""It comes before the first reply, and after whatever Python's start-up has printed."""


def main(path_variable: str) -> None:
    requests, replies = _take_streams()
    sys.path[:] = json.loads(os.environ.pop(path_variable))
    del sys.argv[1:]
    faulthandler.enable(2, all_threads=False)
    replies.write(READY)
    replies.flush()
    pid = os.getpid()
    while requests.peek(1):  # type: ignore[attr-defined]
        _open_output()
        reply = _answer(pickle.load(requests))
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        if os.getpid() != pid:  # The call forked, and returned in the child too.
            return
        pickle.dump(reply, replies)
        replies.flush()


def _take_streams() -> tuple[BinaryIO, BinaryIO]:
    """Move the pipes out of a kernel's way: it reads nothing, and prints to stderr's file."""
    requests, replies = os.dup(0), os.dup(1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout.close()
    return open(requests, "rb"), open(replies, "wb")


def _open_output() -> None:
    """By lines, so that a crash loses little. An earlier call may have closed a stream."""
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        if getattr(getattr(sys, name), "closed", False):
            with suppress(OSError):
                stream = os.fdopen(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False)
                setattr(sys, name, stream)
                setattr(sys, f"__{name}__", stream)


def _answer(request: bytes) -> tuple[bytes, str | None, str]:
    """The result or exception and, for the latter, its summary and its traceback."""
    import cloudpickle  # It may be only on the parent's path.

    try:
        function, args = pickle.loads(request)
        return cloudpickle.dumps(function(*args)), None, ""
    except BaseException as error:
        summary = traceback.format_exception_only(error)[0].strip()
        pickled = b""
        if isinstance(error, Exception):  # The parent would take an exit for its own.
            with suppress(Exception):
                pickled = cloudpickle.dumps(error)
        else:
            summary = repr(error)
        return pickled, summary, traceback.format_exc()


if __name__ == "__main__":
    main(sys.argv[1])
    os._exit(0)  # A kernel's threads must not keep it alive.
