"""Tests whether two functions compute the same thing, without side effects on the model."""

import copy
import inspect
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from opspec_torch import private_api
from opspec_torch.private_api import (
    has_global_hooks,
    has_hooks,
    own_buffers,
    own_modules,
    own_parameters,
)


class CannotPatch(Exception):
    """Why a part stays as it is."""

    @classmethod
    def unlike(cls, operators: str) -> Self:
        return cls(f"on a small input, it does not give what {operators} does")

    @classmethod
    def patched(cls, *, by_opspec: bool) -> Self:
        return cls(f"{'opspec' if by_opspec else 'another library'} has patched it")


def input_names(module: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(module.forward).parameters)


def check_inputs(module: nn.Module, count: int) -> None:
    if (found := len(input_names(module))) != count:
        raise CannotPatch(f"it takes {found} inputs, and not {count}")


def check_activation(module: nn.Module) -> None:
    activation = getattr(module, "act_fn", None)
    if isinstance(activation, nn.Module):
        if has_hooks(activation) or own_parameters(activation) or own_buffers(activation):
            raise CannotPatch("its activation has hooks or state")
        if own_modules(activation) or "forward" in vars(activation):
            raise CannotPatch("its activation is wrapped or patched")


def still_has(module: nn.Module, activation: Any) -> bool:
    """Whether the activation has not been swapped, hooked or patched since it was probed."""
    now = getattr(module, "act_fn", None)
    if now is not activation or not isinstance(now, nn.Module):
        return now is activation
    return not (has_hooks(now) or has_global_hooks() or "forward" in now.__dict__)


def optional(module: nn.Module, name: str) -> Any:
    """`getattr(module, name, None)` for a tensor or a setting. A miss there takes microseconds."""
    for table in (module.__dict__, own_parameters(module), own_buffers(module)):
        if name in table:
            return table[name]
    return getattr(module, name, None) if hasattr(type(module), name) else None


def plain_tensors(module: nn.Module) -> set[str]:
    """The names of the module's own parameters and buffers, which must all be ordinary floats."""
    tensors = dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])
    for name, x in tensors.items():
        if type(x) not in (Tensor, nn.Parameter) or not x.is_floating_point() or x.itemsize < 2:
            raise CannotPatch(f"its {name} is quantised, sharded or not of floats")
    return set(tensors)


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
    theirs: Callable[..., Any],
    ours: Callable[..., Any],
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    *,
    has_gradients: bool = True,
) -> bool:
    """Whether values and gradients match, and no random number is drawn, as by any dropout."""

    def step(function: Callable[..., Any]) -> tuple[Any, Sequence[Tensor]]:
        leaves = [x.clone().requires_grad_(has_gradients) for x in inputs]
        result = function(*(leaf.clone() for leaf in leaves))
        if not has_gradients:
            return result, ()
        ends = [y for y in (result if isinstance(result, tuple) else [result]) if y.requires_grad]
        mix = [sample(*y.shape, seed=seed) for seed, y in enumerate(ends, 1)]
        return result, torch.autograd.grad(ends, [*leaves, *weights], mix, materialize_grads=True)

    state = torch.get_rng_state()
    try:
        (got, gradients), (expected, expected_gradients) = step(ours), step(theirs)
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


def with_tensors(module: nn.Module, tensors: Mapping[str, Tensor]) -> Any:
    """A shallow copy, with these in place of its parameters and buffers of the same names."""
    made = shallow_copy(module)
    for name, x in tensors.items():
        if own_parameters(made).get(name) is not None:
            own_parameters(made)[name] = x.requires_grad_()
        elif own_buffers(made).get(name) is not None:
            own_buffers(made)[name] = x
    return made


@contextmanager
def watching(*copies: nn.Module) -> Iterator[None]:
    """Refuse a part if a call writes to its copy."""
    before = [*map(_snapshot, copies)]
    yield
    if [*map(_snapshot, copies)] != before:
        raise CannotPatch("it records something at each call")


def _snapshot(module: nn.Module) -> dict[str, Any]:
    """A summary of `module`'s attributes, which changes if a call writes to any."""

    def mark(value: Any) -> Any:
        if isinstance(value, Tensor):
            return id(value), private_api.version(value)
        if isinstance(value, list | dict | set):
            return [*map(id, value.values() if isinstance(value, dict) else value)]
        return value if isinstance(value, int | float) else id(value)

    held = vars(module) | own_parameters(module) | own_buffers(module)
    return {name: mark(value) for name, value in held.items()}
