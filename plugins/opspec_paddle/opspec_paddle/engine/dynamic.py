"""Training eagerly or through `to_static`, alone or under `DataParallel`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor, distributed

import opspec
from opspec.plugin import Trainer, Training
from opspec_paddle import memory, optimizer
from opspec_paddle.engine.model import adamw_options, model_of
from opspec_paddle.engine.stock_optimizer import StockOptimizer

_SLOTS = ("exp_avg", "exp_avg_sq", "master_param")


class DynamicTrainer(Trainer):
    def __init__(self, training: Training) -> None:
        self._training = training
        self._model = model_of(training)
        self._parameters = dict(self._model.named_parameters())
        for name, parameter in self._parameters.items():
            parameter.set_value(training.weights[name].astype(training.parameter_dtype))

        parameters = list(self._parameters.values())
        self._optimizer: Any
        if training.optimizer == "fused_adamw":
            self._optimizer = optimizer.AdamW(
                parameters=parameters, loss_scaling=training.loss_scaling, **adamw_options(training)
            )
        else:
            self._optimizer = StockOptimizer(training, parameters)

        self._rank, self._replicas, self._forward = 0, 1, self._model
        if training.strategy:
            self._rank, self._replicas = distributed.get_rank(), distributed.get_world_size()
            self._forward = paddle.DataParallel(self._model)
        if training.mode == "graph":
            self._forward = paddle.jit.to_static(self._forward, full_graph=True)

    def _precision(self) -> AbstractContextManager[None]:
        return opspec.fp8_autocast(self._training.fp8) if self._training.fp8 else nullcontext()

    def _set_mode(self, training: bool) -> None:
        if self._model.training != training:
            (self._model.train if training else self._model.eval)()

    def step(self, batch: Sequence[NDArray[Any]], rate: float | None) -> Mapping[str, float]:
        shards = (np.array_split(array, self._replicas)[self._rank] for array in batch)
        x, targets = map(paddle.to_tensor, shards)
        self._set_mode(rate is not None)
        with paddle.set_grad_enabled(rate is not None):
            with self._precision():
                outputs = self._forward(x)
            metrics = self._training.shares(
                outputs, targets, self._parameters, len(batch[0]), self._replicas
            )
        if rate is not None:
            self._update(metrics["loss"], rate)
        return {name: float(value) for name, value in metrics.items()}

    def _update(self, loss: Tensor, rate: float) -> None:
        for parameter in self._parameters.values():
            parameter.clear_gradient()
        self._optimizer.scale_loss(loss).backward()
        if self._replicas > 1:  # `DataParallel` has taken the mean of what should be summed.
            for parameter in self._parameters.values():
                parameter.grad.detach().scale_(self._replicas)
        self._optimizer.set_lr(rate)
        self._optimizer.step()

    def call(
        self, inputs: Mapping[str, NDArray[Any]], training: bool, cotangent: NDArray[Any] | None
    ) -> Mapping[str, NDArray[Any]]:
        tensors = {
            name: paddle.to_tensor(array, stop_gradient=array.dtype.kind != "f")
            for name, array in inputs.items()
        }
        sources = {name: x for name, x in tensors.items() if not x.stop_gradient}
        sources |= self._parameters
        (_, x), *others = tensors.items()
        first, *rest = self._model.children()
        self._set_mode(training)
        with self._precision(), paddle.set_grad_enabled(cotangent is not None):
            y = first(x, **dict(others))
            for layer in rest:
                y = layer(y)
        found = {"output": y[0], "output bias": y[1]} if isinstance(y, tuple) else {"output": y}
        if cotangent is not None:
            total = opspec.namespace(x).add(*y) if isinstance(y, tuple) else y
            gradients = paddle.grad(total, list(sources.values()), paddle.to_tensor(cotangent))
            found |= {f"d({name})": g for name, g in zip(sources, gradients, strict=True)}
        return {name: memory.to_numpy(tensor) for name, tensor in found.items()}

    def states(self) -> Sequence[Mapping[str, NDArray[Any]]]:
        state = dict(self._parameters)
        if self._training.fp8:
            state |= self._model.named_buffers()
        if self._training.loss_scaling:
            state["loss_scale"] = self._optimizer.loss_scale.reshape(())
        names = list(self._parameters)
        for key, slot in self._optimizer.state_dict().items():
            index, _, kind = key.partition(".")
            if kind in _SLOTS:
                state[f"{names[int(index)]}.{kind}"] = slot
        return [{name: tensor.numpy() for name, tensor in state.items()}]
