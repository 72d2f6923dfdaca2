"""Tests whether two functions compute the same thing, without side effects on the model."""

import copy
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from opspec_torch import private_api


def sample(*shape: int, seed: int = 0) -> Tensor:
    """Normal samples, drawn without advancing PyTorch's global generator."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


@contextmanager
def trial(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Enable gradients, and restore every random generator on exit."""
    others = {device for device in devices if device.type not in ("cpu", "meta")}
    kind = next((device.type for device in others), "cpu")
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.random.fork_rng(list(others), device_type=kind),
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def agree(
    theirs: Callable[..., Any], ours: Callable[..., Any], x: Tensor, weights: Sequence[Tensor]
) -> bool:
    """Whether values and gradients match, and no random number is drawn, as by any dropout."""

    def step(function: Callable[..., Any]) -> tuple[Tensor, ...]:
        leaf = x.clone().requires_grad_()
        y = function(leaf.clone())
        cotangent = sample(*y.shape, seed=1)
        return y, *torch.autograd.grad(y, [leaf, *weights], cotangent, materialize_grads=True)

    state = torch.get_rng_state()
    try:
        (got, *gradients), (expected, *expected_gradients) = step(ours), step(theirs)
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
        for got, expected in zip(gradients, expected_gradients, strict=True):
            margin = 1e-4 * expected.abs().max().item()
            torch.testing.assert_close(got, expected, rtol=0, atol=margin)
    except Exception:  # A different function may also fail on these shapes or arguments.
        return False
    return torch.equal(torch.get_rng_state(), state)


def shallow_copy(module: nn.Module) -> Any:
    """A shallow copy, with its own copy of each attribute that a call could add or write to."""
    made = copy.copy(module)
    for name, value in vars(module).items():
        if isinstance(value, Tensor):
            vars(made)[name] = value.detach().clone()
        elif isinstance(value, list | dict | set):
            vars(made)[name] = copy.copy(value)
    return made


def snapshot(module: nn.Module) -> dict[str, Any]:
    """A summary of `module`'s attributes, which changes if a call writes to any."""

    def mark(value: Any) -> Any:
        if isinstance(value, Tensor):
            return id(value), private_api.version(value)
        if isinstance(value, list | dict | set):
            return [*map(id, value.values() if isinstance(value, dict) else value)]
        return value if isinstance(value, int | float) else id(value)

    return {name: mark(value) for name, value in vars(module).items()}
