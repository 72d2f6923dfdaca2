"""The engine that runs the suite's scenarios in PyTorch."""

import os
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed

import opspec
from opspec.plugin import Engine, Trainer, Training, Unavailable
from opspec_torch import memory, nn, optim, private_api

_LAYERS = {"linear": nn.Linear, "relu": torch.nn.ReLU, "sigmoid": torch.nn.Sigmoid}
_LOOPBACK = {"linux": "lo", "win32": "Loopback Pseudo-Interface 1"}
_SLOTS = ("exp_avg", "exp_avg_sq", "master_param")


class TorchEngine(Engine):
    strategies = MappingProxyType({"ddp": "processes"})

    def build(self, training: Training) -> Trainer:
        if training.mode == "program":
            raise Unavailable("PyTorch has no static programs, and no pass that fuses optimisers")
        return _Trainer(training)

    def launched_rank(self) -> int | None:
        is_launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
        return int(os.environ["RANK"]) if is_launched else None

    def join(self, rank: int, ports: Sequence[int]) -> None:
        if not ports:
            distributed.init_process_group("gloo")
            return
        os.environ["GLOO_SOCKET_IFNAME"] = _LOOPBACK.get(sys.platform, "lo0")
        address = "127.0.0.1", ports[0]
        # Without a socket to take over, the store would listen on every interface.
        listener = socket.create_server(address).detach() if rank == 0 else None
        store = distributed.TCPStore(  # type: ignore[attr-defined]
            *address, len(ports), rank == 0, master_listen_fd=listener
        )
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=len(ports))

    def gather(self, data: bytes) -> Sequence[bytes]:
        gathered = [b""] * distributed.get_world_size()
        distributed.all_gather_object(gathered, data)
        return gathered


class _Subclassed(torch.nn.Module):
    def __init__(self, *layers: torch.nn.Module) -> None:
        super().__init__()
        for index, layer in enumerate(layers):
            self.add_module(str(index), layer)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.children():
            x = layer(x)
        return x


class _StockOptimizer:
    """PyTorch's optimiser and `GradScaler` on float32 copies, with the methods of opspec's."""

    def __init__(self, training: Training, parameters: Sequence[Tensor]) -> None:
        self._masters = {
            p: p if p.dtype == torch.float32 else p.detach().float() for p in parameters
        }
        kind = torch.optim.SGD if training.optimizer == "sgd" else torch.optim.AdamW
        self._optimizer = kind(self._masters.values(), foreach=False, **training.optimizer_options)
        self.param_groups = self._optimizer.param_groups
        rule = training.loss_scaling or opspec.LossScaling()
        self._scaler = torch.amp.GradScaler(
            "cpu",
            *(rule.initial_scale, rule.growth_factor, rule.backoff_factor, rule.growth_interval),
            enabled=training.loss_scaling is not None,
        )
        self.scale_loss = self._scaler.scale

    @property
    def loss_scale(self) -> Tensor:
        return torch.tensor(self._scaler.get_scale())

    @property
    def state(self) -> dict[Tensor, dict[str, Tensor]]:
        return {
            p: self._optimizer.state.get(master, {})
            | ({} if master is p else {"master_param": master})
            for p, master in self._masters.items()
        }

    @torch.no_grad()
    def step(self) -> None:
        copies = [(p, master) for p, master in self._masters.items() if master is not p]
        for parameter, master in copies:
            master.grad = None if parameter.grad is None else parameter.grad.float()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        for parameter, master in copies:
            parameter.copy_(master)


class _Trainer(Trainer):
    def __init__(self, training: Training) -> None:
        self._training = training
        self._layers = [_layer(config) for config in training.layers]
        kind = _Subclassed if training.subclassed else torch.nn.Sequential
        self._model = kind(*self._layers).to(getattr(torch, training.parameter_dtype))
        self._parameters = dict(self._model.named_parameters())
        for name, parameter in self._parameters.items():
            parameter.detach().copy_(torch.tensor(training.weights[name]))

        parameters = list(self._parameters.values())
        self._optimizer: Any
        if training.optimizer == "fused_adamw":
            options = {**training.optimizer_options, "loss_scaling": training.loss_scaling}
            self._optimizer = optim.AdamW(parameters, **options)
        else:
            self._optimizer = _StockOptimizer(training, parameters)

        self._rank, self._replicas = 0, 1
        self._forward: Any = self._model
        if training.strategy:
            self._rank, self._replicas = distributed.get_rank(), distributed.get_world_size()
            # Broadcasting rank 0's buffers would hide fp8 scales that disagree.
            self._forward = torch.nn.parallel.DistributedDataParallel(
                self._model, broadcast_buffers=False
            )
        if training.mode == "graph":
            torch.compiler.reset()
            self._forward = torch.compile(self._forward, backend="aot_eager", fullgraph=True)

    def _precision(self) -> ExitStack:
        training, stack = self._training, ExitStack()
        if training.dtype != training.parameter_dtype:
            stack.enter_context(torch.autocast("cpu", getattr(torch, training.dtype)))
        if training.fp8:
            stack.enter_context(opspec.fp8_autocast(training.fp8))
        return stack

    def step(self, batch: Sequence[NDArray[Any]], rate: float | None) -> Mapping[str, float]:
        x, targets = (torch.tensor(np.array_split(a, self._replicas)[self._rank]) for a in batch)
        if self._model.training != (rate is not None):
            self._model.train(rate is not None)
        with torch.set_grad_enabled(rate is not None):
            with self._precision():
                outputs = self._forward(x)
            shares = self._training.shares(
                outputs, targets, self._parameters, len(batch[0]), self._replicas
            )
        if rate is not None:
            self._update(shares["loss"], rate)
        return {name: share.item() for name, share in shares.items()}

    def _update(self, loss: Tensor, rate: float) -> None:
        self._model.zero_grad()
        self._optimizer.scale_loss(loss).backward()
        if self._replicas > 1:  # DDP has taken the mean of what should be summed.
            gradients: list[Any] = [parameter.grad for parameter in self._parameters.values()]
            private_api.foreach_mul_(gradients, self._replicas)
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()

    def call(
        self, inputs: Mapping[str, NDArray[Any]], training: bool, cotangent: NDArray[Any] | None
    ) -> Mapping[str, NDArray[Any]]:
        tensors = {name: torch.tensor(array) for name, array in inputs.items()}
        sources = {name: x.requires_grad_() for name, x in tensors.items() if x.is_floating_point()}
        sources |= self._parameters
        (_, x), *others = tensors.items()
        self._model.train(training)
        with self._precision(), torch.set_grad_enabled(cotangent is not None):
            y = self._layers[0](x, **dict(others))
            for layer in self._layers[1:]:
                y = layer(y)
        found = {"output": y[0], "output bias": y[1]} if isinstance(y, tuple) else {"output": y}
        if cotangent is not None:
            total = torch.as_tensor(sum(found.values()))
            gradients = torch.autograd.grad(total, [*sources.values()], torch.tensor(cotangent))
            found |= {f"d({name})": g for name, g in zip(sources, gradients, strict=True)}
        return {name: memory.to_numpy(tensor) for name, tensor in found.items()}

    def states(self) -> Sequence[Mapping[str, NDArray[Any]]]:
        state: dict[str, Tensor] = dict(self._parameters)
        if self._training.fp8:
            state |= self._model.named_buffers()
        if self._training.loss_scaling:
            state["loss_scale"] = self._optimizer.loss_scale
        slots = self._optimizer.state
        for name, parameter in self._parameters.items():
            state |= {f"{name}.{k}": x for k, x in slots.get(parameter, {}).items() if k in _SLOTS}
        return [{name: memory.to_numpy(tensor) for name, tensor in state.items()}]


def _layer(config: Mapping[str, Any]) -> torch.nn.Module:
    if config["name"] not in _LAYERS:
        return nn.build_attention(config)
    return _LAYERS[config["name"]](**{k: v for k, v in config.items() if k != "name"})
