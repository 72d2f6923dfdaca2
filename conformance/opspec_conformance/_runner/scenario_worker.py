"""What runs in a scenario's worker process, which serves one backend."""

import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from opspec._dispatch import registry
from opspec._dispatch.registry import Unavailable
from opspec._training.engine import Engine, Training
from opspec_conformance._runs.record import Run
from opspec_conformance.scenarios._script import Recorder, Script

_T = TypeVar("_T")

_engine: Engine


class EngineInfo(NamedTuple):
    framework: str
    strategies: Mapping[str, str]
    launched_rank: int | None


class EngineError(Exception):
    """Stands for a framework's exception, which the parent could not read without importing it."""


def with_plain_errors(function: Callable[..., _T], *args: Any) -> _T:
    try:
        return function(*args)
    except Unavailable:
        raise
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        summary = " ".join(str(error).split())
        if len(summary) > 400:  # Some messages have a whole traceback in the middle.
            summary = f"{summary[:150]} ... {summary[-250:]}"
        raise EngineError(f"{type(error).__name__}: {summary}") from None


def load(backend: str) -> EngineInfo:
    """Start the engine, with the backend's kernels ahead of the framework's other ones."""
    global _engine
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # The models are tiny, and the cores are shared.
    name = registry.backends()[backend].framework or _cpu_framework(backend)
    framework = registry.framework(name)
    if not framework.provides("engine"):
        raise Unavailable(f"its arrays are {name}'s, which have no training engine.")
    _cpu_framework(backend)  # Raises if the backend cannot run here.
    own = [name] if name in registry.backends() else []
    os.environ["OPSPEC_BACKENDS"] = ",".join(dict.fromkeys([backend, *own]))
    _engine = framework.engine()
    return EngineInfo(name, dict(_engine.strategies), _engine.launched_rank())


def _cpu_framework(backend: str) -> str:
    """The framework of the backend's first kernel that runs on the CPU."""
    for bound in registry.kernels(backend):
        if "cpu" in (bound.kernel.devices or ["cpu"]):
            return bound.kernel.framework
    raise registry.failures().get(backend) or Unavailable("it has no kernel for the CPU.")


def join(rank: int, ports: Sequence[int]) -> None:
    _engine.join(rank, ports)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # TensorFlow would catch it, and go on.
    if ports and sys.platform == "linux":  # No other system can rebind a server that is listening.
        _keep_to_loopback()


def _keep_to_loopback() -> None:
    """TensorFlow's and Paddle's servers listen on every interface, whatever they are told."""
    for descriptor in os.listdir("/proc/self/fd"):
        try:
            own = socket.socket(fileno=int(descriptor))
        except OSError:  # The descriptor is not a socket.
            continue
        if own.family != socket.AF_UNIX and own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            with suppress(PermissionError):  # Before Linux 5.7, this needs root.
                own.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        own.detach()


def run(training: Training, script: Script) -> list[Run]:
    def gather(value: Any) -> list[Any]:
        if _engine.strategies.get(training.strategy or "") != "processes":
            return [value]
        return [pickle.loads(data) for data in _engine.gather(pickle.dumps(value))]

    if training.fp8 and training.strategy is None:  # The rest of the cluster takes no part.
        training = replace(training, fp8=replace(training.fp8, reduce_amax=False))
    return Recorder(_engine.build(training), gather).run(script)
