"""opspec's fused AdamW as a PyTorch optimiser."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import opspec
from opspec.plugin import check_adamw, step_adamw

__all__ = ["AdamW"]

_HALVES = (torch.bfloat16, torch.float16)
_LISTS = {"exp_avgs": "exp_avg", "exp_avg_sqs": "exp_avg_sq", "master_params": "master_param"}
_KEYS = ("step", *_LISTS.values())
_SCALING = ("scale", "good_steps", "bad_steps")
# Their names in the first parameter group. Distributed checkpoints keep no top-level extras.
_SCALING_IN_GROUP = ("loss_scale", "good_steps", "bad_steps")
_NO_STEPS = torch.tensor(0, device="cpu")  # Never written to: each call gets a copy.
_UPDATE_VARIANTS = ("amsgrad", "maximize")
_UNSUPPORTED = (*_UPDATE_VARIANTS, "capturable", "differentiable")


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW`, in one call of the operator `adamw` for each group and dtype.

    Moments are float32 beside 16-bit parameters. `foreach` and `fused` make no difference, and
    `amsgrad`, `maximize`, `capturable` and `differentiable` must be false.

    Args:
        master_weights: Update float32 copies of 16-bit parameters, so that small steps add up.
        loss_scaling: Take the gradients from `scale_loss(loss)`, and skip a step that overflows.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        master_weights: bool = True,
        loss_scaling: opspec.LossScaling | None = None,
    ) -> None:
        check_adamw(loss_scaling)
        flags = amsgrad, maximize, capturable, differentiable
        _refuse_unsupported(dict(zip(_UNSUPPORTED, flags, strict=True)), _UNSUPPORTED)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "master_weights": master_weights})
        self._scaling, self._has_scaled = loss_scaling, False
        if loss_scaling is not None:
            params = (param for group in self.param_groups for param in group["params"])
            device = next((param.device for param in params), None)
            scale = torch.tensor(loss_scaling.initial_scale, dtype=torch.float32, device=device)
            state = scale, *(torch.tensor(0, device=device) for _ in range(2))
            self.param_groups[0].update(zip(_SCALING_IN_GROUP, state, strict=True))

    @property
    def _scaling_state(self) -> list[Tensor]:
        return [self.param_groups[0][name] for name in _SCALING_IN_GROUP] if self._scaling else []

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_hyperparameters({**self.defaults, **param_group})
        super().add_param_group(param_group)

    @property
    def loss_scale(self) -> Tensor:
        """What the gradients are now multiplied by, as a 0-d tensor."""
        return (
            self._scaling_state[0].clone() if self._scaling else torch.ones((), dtype=torch.float32)
        )

    def scale_loss(self, loss: Tensor) -> Tensor:
        """The loss to call `backward` on."""
        self._has_scaled = True
        return (loss.float() if loss.dtype in _HALVES else loss) * self.loss_scale

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        scaling = self._scaling if self._has_scaled else None
        # PyTorch's checkpoint functions make the state by taking a step at a rate of 0.
        if scaling is not self._scaling and any(group["lr"] for group in self.param_groups):
            raise RuntimeError(
                "With loss_scaling, the gradients must be those of the scaled loss. "
                "Call optimizer.scale_loss(loss).backward()."
            )
        with torch.no_grad():
            calls = [call for group in self.param_groups for call in self._calls(group)]
            step_adamw(calls, scaling, self._scaling_state)
        self._has_scaled = False
        return loss

    def _calls(self, group: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The arguments of `adamw` for each set of parameters that can be updated together."""
        _refuse_unsupported(group)
        chosen = [(p, self._state_of(p, group)) for p in group["params"] if p.grad is not None]
        counts = _step_counts([state["step"] for _, state in chosen])
        sets: dict[Any, list[Tensor]] = defaultdict(list)
        for param, state in chosen:
            sets[param.dtype, param.device, type(param), counts[id(state["step"])]].append(param)
        for params in sets.values():
            states = [self.state[param] for param in params]
            # A set shares one count, which must not also move for a parameter that is left out.
            step = states[0]["step"].to(params[0].device, torch.int64, copy=True)
            for state in states:
                state["step"] = step
            lists: dict[str, Any] = {
                "params": params,
                "grads": [param.grad for param in params],
                **{
                    name: [s[key] for s in states]
                    for name, key in _LISTS.items()
                    if key in states[0]
                },
            }
            if params[0].is_complex():  # Each part is a parameter of its own, as in PyTorch's.
                lists = {name: [*map(_as_pairs, each)] for name, each in lists.items()}
            yield {**lists, "step": step, **_hyperparameters(group)}

    def _state_of(self, param: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        state = self.state[param]
        if not state:
            state["exp_avg"] = torch.zeros_like(param, dtype=_state_dtype(param))
            state["exp_avg_sq"] = torch.zeros_like(param, dtype=_state_dtype(param))
        if param.dtype not in _HALVES or not group["master_weights"]:
            state.pop("master_param", None)
        else:  # Adopt outside writes to the parameter. Compare values: `.data` bumps no version.
            kept = state["master_param"] if "master_param" in state else param.float()
            state["master_param"] = torch.where(kept.to(param.dtype) == param, kept, param)
        state.setdefault("step", _NO_STEPS)
        return state

    def state_dict(self) -> dict[str, Any]:
        """That of `torch.optim.AdamW`, with master copies and the loss scale."""

        def complete(_: object, saved: dict[str, Any]) -> None:
            # Each gets a count of its own, which is what PyTorch's optimiser expects to load.
            saved["state"] = {
                index: {**state, "step": state["step"].clone()}
                for index, state in saved["state"].items()
                if state
            }
            if self._scaling is not None:
                copies = [tensor.clone() for tensor in self._scaling_state]
                saved["param_groups"][0].update(zip(_SCALING_IN_GROUP, copies, strict=True))
                saved["loss_scaling"] = dict(zip(_SCALING, map(torch.clone, copies), strict=True))

        with self.register_state_dict_post_hook(complete, prepend=True):  # Before users' hooks.
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from `state_dict`, or from that of `torch.optim.AdamW`."""
        states: dict[Tensor, Any] = {}

        def take_state(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            """Set the state aside, or the base class would round it to the parameter's dtype."""
            groups = [{**self.defaults, **group} for group in saved["param_groups"]]
            for group in groups:
                _check_hyperparameters(group)
            states.update(self._restored(groups, saved["state"]))
            groups[0].update(self._restored_scaling(saved))
            return {"state": {}, "param_groups": groups}

        # After users' pre-hooks and before their post-hooks, so that both see the whole state.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), True),
        ):
            super().load_state_dict(state_dict)

    def _restored_scaling(self, saved: dict[str, Any]) -> dict[str, Tensor]:
        apart = saved.get("loss_scaling", {})
        return {
            name: apart.get(key, saved["param_groups"][0].get(name, own)).to(own, copy=True)
            for key, name, own in zip(
                _SCALING, _SCALING_IN_GROUP, self._scaling_state, strict=False
            )
        }

    def _restored(self, groups: list[dict[str, Any]], saved: dict[int, Any]) -> dict[Tensor, Any]:
        params = [param for group in self.param_groups for param in group["params"]]
        indices = [index for group in groups for index in group["params"]]
        counts: dict[int, Tensor] = {}
        states = {}
        for param, index in zip(params, indices, strict=False):  # The base class checks sizes.
            if not saved.get(index):
                continue
            keys = [key for key in _LISTS.values() if key in saved[index]]
            keys = keys if param.dtype in _HALVES else keys[:2]
            state = copy.deepcopy({k: x for k, x in saved[index].items() if k not in _KEYS})
            for key in keys:
                state[key] = saved[index][key].to(param.device, _state_dtype(param), copy=True)
            if state["exp_avg"].shape != param.shape:
                raise ValueError(
                    f"The state of parameter {index} has shape {tuple(state['exp_avg'].shape)}"
                    f", but the parameter has {tuple(param.shape)}. Load it into the same model."
                )
            count = int(saved[index]["step"])
            states[param] = {**state, "step": counts.setdefault(count, torch.tensor(count))}
        return states

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("_scaling", "_has_scaled")}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        scaling = state.pop("_scaling_state", ())  # Where a pickle of version 0.1.0 has it.
        state["param_groups"][0].update(zip(_SCALING_IN_GROUP, scaling, strict=False))
        super().__setstate__(state)


def _step_counts(steps: list[Tensor]) -> dict[int, int | None]:
    """Each step count by its tensor's `id`, so that parameters at one step can share a call.

    Reading synchronises with the device, so a tensor that all share is left unread.
    """
    distinct = {id(step): step for step in steps}
    return {key: int(step) if len(distinct) > 1 else None for key, step in distinct.items()}


def _as_pairs(tensor: Any) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj())


def _state_dtype(param: Tensor) -> torch.dtype:
    return torch.float32 if param.dtype in _HALVES else param.dtype


def _refuse_unsupported(options: dict[str, Any], names: tuple[str, ...] = _UPDATE_VARIANTS) -> None:
    for name in names:
        if given := options.get(name):
            raise ValueError(
                f"AdamW has no {name}, got {name}={given}. Use torch.optim.AdamW for it."
            )


def _hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    """A group's hyperparameters as `adamw` takes them. PyTorch also allows tensors for each."""
    lr, (first, second) = group["lr"], group["betas"]
    if isinstance(lr, Tensor):
        is_ready = lr.ndim == 0 and lr.dtype == torch.float32
        lr = lr if is_ready else lr.item()
    eps, weight_decay = _number(group["eps"]), _number(group["weight_decay"])
    betas = _number(first), _number(second)
    return {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}


def _number(scalar: Any) -> Any:
    return scalar.item() if isinstance(scalar, Tensor | np.generic) else scalar


def _check_hyperparameters(group: dict[str, Any]) -> None:
    _refuse_unsupported(group)
    found = _hyperparameters(group)
    first, second = found.pop("betas")
    check_adamw(**found | {"lr": float(found["lr"])}, beta1=first, beta2=second)
