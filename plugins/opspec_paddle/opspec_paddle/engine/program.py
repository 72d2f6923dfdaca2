"""Training in a static program with Paddle's AdamW, before or after `fuse_adamw`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import static

import opspec
from opspec.plugin import Trainer, Training, Unavailable
from opspec_paddle import passes
from opspec_paddle.engine.model import adamw_options
from opspec_paddle.engine.stock_optimizer import unscale
from opspec_paddle.private_api import in_static_mode, moments, persistent, skip_updates_if

_UPDATES = ("pd_op.adamw_", "pd_op.fused_adam_")


class ProgramTrainer(Trainer):
    """No CPU kernel updates 16-bit parameters, so each step casts them from their masters."""

    def __init__(self, training: Training) -> None:
        is_plain = all(layer["name"] == "linear" for layer in training.layers)
        if not is_plain or training.optimizer == "sgd" or training.strategy or training.fp8:
            raise Unavailable("a program here is linear layers under AdamW, on one device")
        self._training, self._rate = training, 0.0
        self._scope, self._executor = static.Scope(), static.Executor(paddle.CPUPlace())
        self._program = static.Program()
        self._variables: dict[str, str] = {}

    @in_static_mode
    def step(self, batch: Sequence[NDArray[Any]], rate: float | None) -> Mapping[str, float]:
        with static.scope_guard(self._scope):
            if rate is None or (self._variables and rate != self._rate):
                raise Unavailable("a program here only trains, and at one rate")
            if not self._variables:
                self._build(batch, rate)
            feed = dict(zip(("inputs", "targets"), batch, strict=True))
            values = self._executor.run(self._program, feed, list(self._metrics.values()))
        return dict(zip(self._metrics, map(float, values), strict=True))

    def _build(self, batch: Sequence[NDArray[Any]], rate: float) -> None:
        training, startup, self._rate = self._training, static.Program(), rate
        with static.program_guard(self._program, startup):
            x, targets = (
                static.data(name, array.shape, array.dtype.name)
                for name, array in zip(("inputs", "targets"), batch, strict=True)
            )
            masters = {
                name: static.create_parameter(
                    list(values.shape),
                    "float32",
                    default_initializer=paddle.nn.initializer.Assign(values),
                )
                for name, values in training.weights.items()
            }
            parameters = {name: p.astype(training.parameter_dtype) for name, p in masters.items()}
            for index in range(len(training.layers)):
                weight, bias = parameters[f"{index}.weight"], parameters[f"{index}.bias"]
                x = opspec.get("linear")(x, weight, bias)
            self._metrics = training.shares(x, targets, parameters, len(batch[0]), 1)
            self._minimize(self._metrics["loss"], masters)
        if training.optimizer == "fused_adamw":
            passes.fuse_adamw(self._program)
        self._executor.run(startup)

    def _minimize(self, loss: Any, masters: Mapping[str, Any]) -> None:
        optimizer = paddle.optimizer.AdamW(self._rate, **adamw_options(self._training))
        if rule := self._training.loss_scaling:
            scale = persistent(rule.initial_scale, "float32")
            counts = [persistent(0, "int32") for _ in range(2)]
            self._variables["loss_scale"] = scale.name
            parameters, gradients = zip(*optimizer.backward(loss * scale), strict=True)
            unscaled, found_inf = unscale(rule, list(gradients), scale, counts)
            skip_updates_if(optimizer, found_inf)
            optimizer.apply_gradients(list(zip(parameters, unscaled, strict=True)))
        else:
            optimizer.minimize(loss)
        for name, master in masters.items():
            self._variables[name] = master.name
            for kind, moment in moments(optimizer, master).items():
                self._variables[f"{name}.{kind}"] = moment.name

    def call(
        self, inputs: Mapping[str, NDArray[Any]], training: bool, cotangent: NDArray[Any] | None
    ) -> Mapping[str, NDArray[Any]]:
        raise Unavailable("a program here only trains")

    def states(self) -> Sequence[Mapping[str, NDArray[Any]]]:
        state = {
            name: np.array(self._scope.find_var(own).get_tensor())
            for name, own in self._variables.items()
        }
        if "loss_scale" in state:
            state["loss_scale"] = state["loss_scale"].reshape(())
        if state and self._training.parameter_dtype != "float32":
            for name in self._training.weights:
                state[f"{name}.master_param"] = state[name]
                state[name] = state[name].astype(self._training.parameter_dtype)
        updates = sum(op.name() in _UPDATES for op in self._program.global_block().ops)
        return [state | {"update_operators": np.array(updates)}]
