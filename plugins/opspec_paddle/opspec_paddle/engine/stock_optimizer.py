"""Paddle's own optimisers and loss scaling, with the methods of the fused optimiser."""

from collections.abc import Sequence

import paddle
from paddle import Tensor

from opspec import LossScaling
from opspec.plugin import Training
from opspec_paddle.engine.model import adamw_options
from opspec_paddle.private_api import check_finite_and_unscale, moments, update_loss_scaling


class StockOptimizer:
    """Adds loss scaling and master weights, neither of which Paddle offers on a CPU."""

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
        state: dict[str, Tensor] = {}
        for index, master in enumerate(self._masters):
            state |= {f"{index}.{name}": x for name, x in moments(self._optimizer, master).items()}
            if master is not self._parameters[index]:
                state[f"{index}.master_param"] = master
        return state


def unscale(
    rule: LossScaling, gradients: list[Tensor], scale: Tensor, counts: Sequence[Tensor]
) -> tuple[list[Tensor], Tensor]:
    """Unscale in place, and advance the scale. Return the gradients, and whether they overflow."""
    gradients, found_inf = check_finite_and_unscale(gradients, scale)
    policy = rule.growth_interval, rule.backoff_interval, rule.growth_factor, rule.backoff_factor
    update_loss_scaling(gradients, found_inf, scale, *counts, *policy)
    return gradients, found_inf


def _master(parameter: Tensor) -> Tensor:
    master = paddle.create_parameter(parameter.shape, "float32")
    master.set_value(parameter.astype("float32"))
    return master
