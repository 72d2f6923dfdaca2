"""The engine through which the suite's scenarios train a small model in a framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

from opspec._base.tracer_marks import unconverted
from opspec._base.trees import Array
from opspec._dispatch.registry import namespace
from opspec._training.recipes import DelayedScaling, LossScaling

Batch: TypeAlias = tuple[NDArray[Any], NDArray[Any]]
Values: TypeAlias = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, kw_only=True)
class Training:
    """A model and how to train it, in terms of no framework.

    Attributes:
        layers: Applied in turn. Each is a "name" and its options: "linear" with `width` and
            `out_width`, "relu", "sigmoid", or a config for `build_attention`.
        weights: Every parameter's first value, under a name such as "0.weight".
        metrics: Functions from float32 outputs and targets to a value for each example. The one
            called "loss" is minimised.
        l2: The factor of each parameter whose sum of squares is added to the loss.
        optimizer: "sgd" and "adamw" are the framework's own, a tensor at a time, with its own loss
            scaling. "fused_adamw" is the plugin's, or in a program what its pass makes of "adamw".
        optimizer_options: `betas`, `eps` and `weight_decay`, for either AdamW.
        dtype: That of the inputs and activations.
        parameter_dtype: A 16-bit one calls for float32 master weights.
        fp8: The recipe under which the model runs.
        mode: A "graph" is traced from the eager model, and a "program" is built without running
            one. `None` is whichever is usual in the framework.
        subclassed: Whether the model is a class of its own, or the framework's `Sequential`.
        strategy: One of the engine's, or `None` for one device.
    """

    layers: Sequence[Mapping[str, Any]]
    weights: Values
    metrics: Mapping[str, Callable[[Array, Array], Array]] = field(default_factory=dict)
    l2: Mapping[str, float] = field(default_factory=dict)
    optimizer: Literal["sgd", "adamw", "fused_adamw"] = "sgd"
    optimizer_options: Mapping[str, Any] = field(default_factory=dict)
    dtype: str = "float32"
    parameter_dtype: str = "float32"
    loss_scaling: LossScaling | None = None
    fp8: DelayedScaling | None = None
    mode: Literal["eager", "graph", "program"] | None = None
    subclassed: bool = False
    strategy: str | None = None

    @unconverted
    def shares(
        self,
        outputs: Array,
        targets: Array,
        parameters: Mapping[str, Array],
        examples: float | Array,
        replicas: int,
    ) -> dict[str, Array]:
        """One shard's part of each metric's mean over a batch of so many `examples`.

        The parts add up to the mean for shards of any size, and so do their gradients.
        """
        xp = namespace(outputs)
        outputs = xp.astype(outputs, xp.float32)
        shares = {name: xp.sum(f(outputs, targets)) / examples for name, f in self.metrics.items()}
        for name, factor in self.l2.items():
            squares = xp.sum(xp.square(parameters[name]))
            shares["loss"] = shares["loss"] + squares * (factor / replicas)
        return shares


class Trainer(ABC):
    """A model and its optimiser, on the replicas that this process holds."""

    @abstractmethod
    def step(self, batch: Batch, rate: float | None) -> Mapping[str, float]:
        """Update at this learning rate, or with `None` only evaluate. Sum the replicas' `shares`.

        Every process gets all of the inputs and targets. `numpy.array_split` gives the shards.
        """

    @abstractmethod
    def call(self, inputs: Values, training: bool, cotangent: NDArray[Any] | None) -> Values:
        """The model's "output". The first input goes by position, and the others by name.

        A bias that is returned apart is "output bias". With a `cotangent` for their sum, add the
        gradient of each floating input and parameter, as "d(NAME)".
        """

    @abstractmethod
    def states(self) -> Sequence[Values]:
        """Each replica's parameters, with whichever of these are in use.

        The fp8 state, such as "0.fp8_scale"; "loss_scale"; for a parameter P, "P.exp_avg",
        "P.exp_avg_sq" and "P.master_param"; and a program's count of "update_operators".
        """

    def loop(
        self,
        batches: Sequence[Batch],
        rates: Sequence[float] | None,
        epochs: int,
        validation: Sequence[Batch],
        after_step: Callable[[], None],
    ) -> Sequence[Mapping[str, float]] | None:
        """Run the framework's own loop, or return `None` for the suite's, which calls `step`.

        `rates` has one for each batch, or is `None` to evaluate. Return each epoch's metrics over
        all replicas, and those of `validation` with "val_" before their names.
        """
        return None


class Engine(ABC):
    """Builds trainers. It lives in a worker process, whose global settings it may change."""

    strategies: Mapping[str, Literal["devices", "processes"]] = MappingProxyType({})
    """Each way to train as replicas, and whether those are two devices here or processes."""

    @abstractmethod
    def build(self, training: Training) -> Trainer:
        """This method, or the trainer, raises `Unavailable` for what it cannot do."""

    def launched_rank(self) -> int | None:
        """This process's rank, if the framework's own launcher has put it in a cluster."""
        return None

    def join(self, rank: int, ports: Sequence[int]) -> None:
        """Join processes that have a free port each on 127.0.0.1; with none, the launcher's.

        It is called before `build`, if at all.
        """
        raise NotImplementedError

    def gather(self, data: bytes) -> Sequence[bytes]:
        """What each process of the cluster has passed, by rank."""
        raise NotImplementedError
