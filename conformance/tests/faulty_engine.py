"""The body of a plugin that gives PyTorch's engine a fault for each strategy, or kind of layer."""

import os
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import opspec
from opspec._training import fp8
from opspec.plugin import Training

PATCHES = ExitStack()
SHARES, ADVANCE = Training.shares, fp8.advance


def shard_means(self, outputs, targets, parameters, examples, replicas):
    return SHARES(self, outputs, targets, parameters, max(len(outputs), 1) * replicas, replicas)


def whole_penalty(self, outputs, targets, parameters, examples, replicas):
    return SHARES(self, outputs, targets, parameters, examples, 1)


def first_amax_only(framework, context, state, amaxes):
    ADVANCE(framework, context, state, state.history.amax(0) if state.steps else amaxes)


def with_fault(build, training, rank):
    fault, layer = training.strategy, training.layers[0]
    if fault == "shard-means":
        PATCHES.enter_context(patch.object(Training, "shares", shard_means))
    if fault == "whole-penalty":
        PATCHES.enter_context(patch.object(Training, "shares", whole_penalty))
    if fault == "stale-amax" or layer.get("cross"):
        PATCHES.enter_context(patch.object(fp8, "advance", first_amax_only))
    if fault == "own-amax" and training.fp8:
        training = replace(training, fp8=replace(training.fp8, reduce_amax=False))
    if training.optimizer_options.get("eps") == 1e-8 and not training.loss_scaling:
        training = replace(training, optimizer="adamw")  # Nothing is fused.

    trainer = build(training)
    step, call = trainer.step, trainer.call
    if fault == "applied-overflow" or training.parameter_dtype == "float16":
        for parameter in trainer._parameters.values():
            parameter.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
    if fault == "drift":
        trainer.step = lambda batch, rate: step(batch, rate and rate * (1 + 1e-5 * rank))
    if layer.get("return_bias") and not training.fp8:
        trainer.call = lambda inputs, *rest: call_without_scores(trainer, call, inputs, rest)
    if layer.get("rules"):
        trainer._layers[0].register_forward_hook(lambda _, __, y: y + 1e-3 * y[:, :1])
    return trainer


def call_without_scores(trainer, call, inputs, rest):
    layer = trainer._layers[0]
    forward = type(layer).forward
    with patch.object(layer, "forward", lambda x, **more: forward(layer, x, scale=0.0, **more)):
        return call(inputs, *rest)


def kernels():
    import torch

    from opspec_torch.engine import TorchEngine

    build = TorchEngine.build

    def faulty_build(self, training):
        PATCHES.close()
        rank = torch.distributed.get_rank() if training.strategy else 0
        return with_fault(lambda training: build(self, training), training, rank)

    TorchEngine.build = faulty_build
    TorchEngine.strategies = dict.fromkeys(os.environ["FAULTS"].split(), "processes")
    return [
        opspec.Kernel("gelu", lambda x: x, framework="torch", devices=["cpu"], dtypes=["float64"])
    ]
