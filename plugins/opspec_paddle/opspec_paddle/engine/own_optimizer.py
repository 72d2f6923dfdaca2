"""Paddle's own optimisers and loss scaling, with the methods of the fused optimiser."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor, _C_ops

from opspec import LossScaling
from opspec.plugin import Training
from opspec_paddle.engine.model import adamw_options

MOMENTS = {"exp_avg": "moment1", "exp_avg_sq": "moment2"}


class OwnOptimizer:
    """On a CPU, `GradScaler` turns itself off and there are no master weights: this does both."""

    def __init__(self, training: Training, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._masters = [p if p.dtype == paddle.float32 else _master(p) for p in parameters]
        kind = paddle.optimizer.SGD if training.optimizer == "sgd" else paddle.optimizer.AdamW
        self._optimizer = kind(parameters=self._masters, **adamw_options(training))
        self.set_lr, self._rule = self._optimizer.set_lr, training.loss_scaling
        self.loss_scale = paddle.full([1], self._rule.initial_scale if self._rule else 1, "float32")
        self._counts = [paddle.zeros([1], "int32") for _ in range(2)]

    def scale_loss(self, loss: Tensor) -> Tensor:
        return loss * self.loss_scale if self._rule else loss

    def step(self) -> None:
        pairs = zip(self._parameters, self._masters, strict=True)
        copies = [(parameter, master) for parameter, master in pairs if master is not parameter]
        for parameter, master in copies:
            master.grad = parameter.grad.astype("float32")
        if rule := self._rule:
            gradients = [master.grad for master in self._masters]
            if unscale(rule, gradients, self.loss_scale, self._counts)[1]:
                return
        self._optimizer.step()
        for parameter, master in copies:
            parameter.set_value(master.astype(parameter.dtype))

    def state_dict(self) -> dict[str, Tensor]:
        state = {}
        for index, master in enumerate(self._masters):
            for name, own in MOMENTS.items():
                if master.name in (moments := self._optimizer._accumulators.get(own, {})):
                    state[f"{index}.{name}"] = moments[master.name]
            if master is not self._parameters[index]:
                state[f"{index}.master_param"] = master
        return state


def unscale(
    rule: LossScaling, gradients: list[Tensor], scale: Tensor, counts: Sequence[Tensor]
) -> tuple[list[Tensor], Tensor]:
    """Unscale in place, and advance the scale. Return the gradients, and whether they overflow."""
    gradients, found_inf = _C_ops.check_finite_and_unscale_(gradients, scale)
    intervals = rule.growth_interval, rule.backoff_interval
    options: tuple[Any, ...] = (*intervals, rule.growth_factor, rule.backoff_factor, False)
    _C_ops.update_loss_scaling_(gradients, found_inf, scale, counts[0], counts[1], *options)
    return gradients, found_inf


def _master(parameter: Tensor) -> Tensor:
    master = paddle.create_parameter(parameter.shape, "float32")
    master.set_value(parameter.astype("float32"))
    return master
