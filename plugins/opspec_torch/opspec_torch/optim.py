"""opspec's fused AdamW as a PyTorch optimiser."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import opspec
from opspec.plugin import check_adamw, step_adamw

__all__ = ["AdamW"]

_HALVES = (torch.bfloat16, torch.float16)
_HYPERPARAMETERS = ("lr", "betas", "eps", "weight_decay")
_LISTS = {"exp_avgs": "exp_avg", "exp_avg_sqs": "exp_avg_sq", "master_params": "master_param"}
_SCALING = ("scale", "good_steps", "bad_steps")


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW`, in one call of the operator `adamw` for each group and dtype.

    Moments are float32 beside 16-bit parameters.

    Args:
        master_weights: Update float32 copies of 16-bit parameters, so that small steps add up.
        loss_scaling: Take the gradients from `scale_loss(loss)`, and skip a step that overflows.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        master_weights: bool = True,
        loss_scaling: opspec.LossScaling | None = None,
    ) -> None:
        check_adamw(loss_scaling)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "master_weights": master_weights})
        self._scaling, self._has_scaled = loss_scaling, False
        self._scaling_state: list[Tensor] = []
        self._versions: dict[Tensor, int] = {}  # Of 16-bit parameters, after their last step.
        if loss_scaling is not None:
            device = self.param_groups[0]["params"][0].device
            scale = torch.tensor(loss_scaling.initial_scale, dtype=torch.float32, device=device)
            self._scaling_state = [scale, *(torch.tensor(0, device=device) for _ in range(2))]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_hyperparameters({**self.defaults, **param_group})
        super().add_param_group(param_group)

    @property
    def loss_scale(self) -> Tensor:
        """What the gradients are now multiplied by, as a 0-d tensor."""
        return self._scaling_state[0].clone() if self._scaling else torch.ones(())

    def scale_loss(self, loss: Tensor) -> Tensor:
        """The loss to call `backward` on."""
        self._has_scaled = True
        return (loss.float() if loss.dtype in _HALVES else loss) * self.loss_scale

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self._scaling is not None and not self._has_scaled:
            raise RuntimeError(
                "With loss_scaling, the gradients must be those of the scaled loss. "
                "Call optimizer.scale_loss(loss).backward()."
            )
        with torch.no_grad():
            calls = [call for group in self.param_groups for call in self._calls(group)]
            step_adamw(calls, self._scaling, self._scaling_state)
        mastered = (call["params"] for call in calls if "master_params" in call)
        self._versions |= {param: param._version for params in mastered for param in params}
        self._has_scaled = False
        return loss

    def _calls(self, group: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The arguments of `adamw` for each set of parameters that can be updated together."""
        sets: dict[Any, list[Tensor]] = defaultdict(list)
        for param in group["params"]:
            if param.grad is not None:
                state = self._state_of(param, group)
                sets[param.dtype, param.device, id(state.get("step"))].append(param)
        for params in sets.values():
            states = [self.state[param] for param in params]
            # A set shares one count, which must not also move for a parameter that is left out.
            step = states[0].get("step", torch.tensor(0)).to(params[0].device, copy=True)
            for state in states:
                state["step"] = step
            yield {
                "params": params,
                "grads": [param.grad for param in params],
                "step": step,
                **{
                    name: [s[key] for s in states]
                    for name, key in _LISTS.items()
                    if key in states[0]
                },
                **{name: group[name] for name in _HYPERPARAMETERS},
            }

    def _state_of(self, param: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        state = self.state[param]
        if not state:
            state["exp_avg"] = torch.zeros_like(param, dtype=_wide(param))
            state["exp_avg_sq"] = torch.zeros_like(param, dtype=_wide(param))
        if param.dtype not in _HALVES or not group["master_weights"]:
            state.pop("master_param", None)
        elif self._versions.get(param) != param._version:  # Take over what has been written to it.
            kept = state.get("master_param", param).float()
            state["master_param"] = torch.where(kept.to(param.dtype) == param, kept, param)
        return state

    def state_dict(self) -> dict[str, Any]:
        """That of `torch.optim.AdamW`, with master copies and the loss scale."""
        saved = super().state_dict()
        # Each gets a count of its own, which is what PyTorch's optimiser expects to load.
        saved["state"] = {
            index: {**state, "step": state["step"].clone()}
            for index, state in saved["state"].items()
            if "step" in state
        }
        if self._scaling is not None:
            saved["loss_scaling"] = dict(
                zip(_SCALING, map(torch.clone, self._scaling_state), strict=True)
            )
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from `state_dict`, or from that of `torch.optim.AdamW`."""
        groups = [{**self.defaults, **group} for group in state_dict["param_groups"]]
        for group in groups:
            _check_hyperparameters(group)
        states = self._restored(groups, state_dict["state"])
        scaling = self._scaling_state
        if scaling and "loss_scaling" in state_dict:
            pairs = zip(_SCALING, scaling, strict=True)
            scaling = [state_dict["loss_scaling"][name].to(own, copy=True) for name, own in pairs]
        # The base class would round the state to its parameter's dtype.
        super().load_state_dict({"state": {}, "param_groups": groups})
        self.state.update(states)
        self._scaling_state, self._versions = scaling, {}

    def _restored(self, groups: list[dict[str, Any]], saved: dict[int, Any]) -> dict[Tensor, Any]:
        params = [param for group in self.param_groups for param in group["params"]]
        indices = [index for group in groups for index in group["params"]]
        counts: dict[int, Tensor] = {}
        states = {}
        for param, index in zip(params, indices, strict=False):  # The base class counts them.
            if not saved.get(index):
                continue
            keys = [key for key in _LISTS.values() if key in saved[index]]
            keys = keys if param.dtype in _HALVES else keys[:2]
            state = {
                key: saved[index][key].to(param.device, _wide(param), copy=True) for key in keys
            }
            if state["exp_avg"].shape != param.shape:
                raise ValueError(
                    f"The state of parameter {index} has shape {tuple(state['exp_avg'].shape)}"
                    f", but the parameter has {tuple(param.shape)}. Load it into the same model."
                )
            count = int(saved[index]["step"])
            states[param] = {**state, "step": counts.setdefault(count, torch.tensor(count))}
        return states

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("_scaling", "_scaling_state", "_has_scaled")}
        return {**super().__getstate__(), **own, "_versions": {}}


def _wide(param: Tensor) -> torch.dtype:
    return torch.float32 if param.dtype in _HALVES else param.dtype


def _check_hyperparameters(group: dict[str, Any]) -> None:
    for option in ("amsgrad", "maximize"):
        if group.get(option):
            raise ValueError(f"AdamW has no {option}. Use torch.optim.AdamW for it.")
    first, second = group["betas"]
    numbers = {"lr": float(group["lr"]), "beta1": first, "beta2": second}
    check_adamw(**numbers, eps=group["eps"], weight_decay=group["weight_decay"])
