"""A script of training and evaluation steps, and the recorder that runs one on a trainer.

Each update or call is a step, counted from 1. An epoch's metrics belong to its last step.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import opspec
from opspec._dispatch.cache import observers
from opspec._training.engine import Batch, Trainer, Values
from opspec_conformance._runs.record import Run


@dataclass(frozen=True)
class Fit:
    batches: Sequence[Batch]
    rates: Sequence[float]
    epochs: int = 1
    validation: Sequence[Batch] = ()


@dataclass(frozen=True)
class Evaluate:
    batches: Sequence[Batch]
    name: str = "evaluation"


@dataclass(frozen=True)
class Call:
    inputs: Values
    training: bool = False
    cotangent: NDArray[Any] | None = None


@dataclass(frozen=True)
class WatchUpdate:
    """A step that also records "adamw_calls": how many tensors each call of that operator took."""

    batch: Batch
    rate: float


Script: TypeAlias = Sequence[Fit | Evaluate | Call | WatchUpdate]


def stepwise(batches: Sequence[Batch], rate: float) -> list[Fit]:
    """An epoch for each batch, so that every step's loss is recorded."""
    return [Fit([batch], [rate]) for batch in batches]


class Recorder:
    """`gather` is an all-gather over the processes that hold replicas."""

    def __init__(self, trainer: Trainer, gather: Callable[[Any], Sequence[Any]]) -> None:
        self._trainer, self._gather = trainer, gather
        self._runs = [Run() for _ in trainer.states()]
        self._step = 0

    def run(self, script: Script) -> list[Run]:
        """A run for each replica, including those in other processes."""
        for action in script:
            match action:
                case Fit(batches, rates, epochs, validation):
                    start = self._step
                    for epoch, means in enumerate(self._loop(batches, rates, epochs, validation)):
                        self._record(start + (epoch + 1) * len(batches), means)
                case Evaluate(batches, name):
                    (means,) = self._loop(batches, None, 1, ())
                    self._record(self._step, {f"{name} {key}": x for key, x in means.items()})
                case Call(inputs, training, cotangent):
                    self._record(self._step + 1, self._trainer.call(inputs, training, cotangent))
                    self._advance()
                case WatchUpdate(batch, rate):
                    self._watch(batch, rate)
        return [run for runs in self._gather(self._runs) for run in runs]

    def _watch(self, batch: Batch, rate: float) -> None:
        calls: list[opspec.Call] = []
        observers.append(calls.append)
        try:
            self._epoch([batch], [rate])
        finally:
            observers.remove(calls.append)
        tensors = [len(call["params"]) for call in calls if call.op == "adamw"]
        self._record(self._step, {"adamw_calls": np.array(tensors)})

    def _advance(self) -> None:
        self._step += 1
        for run, state in zip(self._runs, self._trainer.states(), strict=True):
            run.record(self._step, state)

    def _record(self, step: int, tensors: Mapping[str, Any]) -> None:
        for run in self._runs:
            run.record(step, tensors)

    def _loop(
        self,
        batches: Sequence[Batch],
        rates: Sequence[float] | None,
        epochs: int,
        validation: Sequence[Batch],
    ) -> Sequence[Mapping[str, float]]:
        """Each epoch's metrics, from the framework's own loop if it has one."""
        own = self._trainer.loop(batches, rates, epochs, validation, self._advance)
        if own is not None:
            return own
        history = []
        for _ in range(epochs):
            means = self._epoch(batches, rates)
            validated = self._epoch(validation, None) if validation else {}
            history.append(means | {f"val_{name}": mean for name, mean in validated.items()})
        return history

    def _epoch(self, batches: Sequence[Batch], rates: Sequence[float] | None) -> dict[str, float]:
        """A metric is a total over a count, never a mean of means."""
        totals: dict[str, float] = defaultdict(float)
        for index, batch in enumerate(batches):
            for name, part in self._trainer.step(batch, rates[index] if rates else None).items():
                totals[name] += part * len(batch[0])
            if rates:
                self._advance()
        gathered, count = self._gather(totals), sum(len(inputs) for inputs, _ in batches)
        return {name: sum(theirs[name] for theirs in gathered) / count for name in totals}
