"""opspec's fused AdamW as a Paddle optimiser."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import paddle
from paddle import Tensor
from paddle.optimizer.lr import LRScheduler

import opspec
from opspec.plugin import check_adamw, step_adamw
from opspec_paddle.casts import cast
from opspec_paddle.private_api import GroupedOptimizer, gradient

__all__ = ["AdamW"]

_HALVES = (paddle.bfloat16, paddle.float16)
_LISTS = {"exp_avgs": "exp_avg", "exp_avg_sqs": "exp_avg_sq", "master_params": "master_param"}
_SCALING = ("loss_scaling.scale", "loss_scaling.good_steps", "loss_scaling.bad_steps")
_NUMBERS = ("learning_rate", "beta1", "beta2", "epsilon", "weight_decay")


class AdamW(GroupedOptimizer):
    """`paddle.optimizer.AdamW`, in one call of the operator `adamw` for each group and dtype.

    Moments are float32 beside 16-bit parameters. As in Paddle, a group's `learning_rate` is a
    factor on the optimiser's, and each group is clipped separately.

    Args:
        master_weights: Update float32 copies of 16-bit parameters, so that small steps add up.
        loss_scaling: Take the gradients from `scale_loss(loss)`, and skip a step that overflows.
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Sequence[Any] | None = None,
        weight_decay: float = 0.01,
        lr_ratio: Callable[[Tensor], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: Any = None,
        *,
        master_weights: bool = True,
        loss_scaling: opspec.LossScaling | None = None,
    ) -> None:
        _refuse_graphs()
        if not isinstance(learning_rate, LRScheduler):
            check_adamw(learning_rate=learning_rate)
            learning_rate = float(learning_rate)
        numbers = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon, "weight_decay": weight_decay}
        check_adamw(loss_scaling, **numbers)
        self._defaults = {**numbers, "grad_clip": grad_clip, "master_weights": master_weights}
        super().__init__(learning_rate, parameters, grad_clip=grad_clip)
        if not self._groups():
            raise ValueError("AdamW: parameters is empty. Pass those of a layer.")
        self._lr_ratio, self._decays = lr_ratio, apply_decay_param_fun
        self._states: dict[int, dict[str, Tensor]] = defaultdict(dict)
        self._scaling, self._has_scaled = loss_scaling, False
        self._scaling_state: list[Tensor] = []
        if loss_scaling is not None:
            scale = paddle.full((), loss_scaling.initial_scale, "float32")
            self._scaling_state = [scale, *(paddle.zeros((), "int64") for _ in range(2))]

    def _check_group(self, group: dict[str, Any], earlier: list[dict[str, Any]]) -> None:
        known = ["params", "learning_rate", *self._defaults]
        if unknown := [key for key in group if key not in known]:
            raise TypeError(f"AdamW: a group takes {', '.join(known)}; got {unknown[0]}.")
        check_adamw(**{name: group[name] for name in _NUMBERS if name in group})
        taken = {id(param) for other in earlier for param in other["params"]}
        if repeated := [param.name for param in group["params"] if id(param) in taken]:
            raise ValueError(f"AdamW: {repeated[0]} is in two groups. Keep it in one.")

    def _params(self) -> list[Tensor]:
        return [param for group in self._groups() for param in group["params"]]

    # The step

    @property
    def loss_scale(self) -> Tensor:
        """The factor that `scale_loss` now applies, as a 0-d tensor."""
        return self._scaling_state[0].clone() if self._scaling else paddle.ones((), "float32")

    def scale_loss(self, loss: Tensor) -> Tensor:
        """The loss to call `backward` on."""
        self._has_scaled = True
        loss = _widened(loss)
        return loss * self.loss_scale.astype(loss.dtype)

    def step(self) -> None:
        self._update(self._params())

    def minimize(
        self,
        loss: Tensor,
        startup_program: None = None,
        parameters: Sequence[Tensor] | None = None,
        no_grad_set: None = None,
    ) -> tuple[None, list[tuple[Tensor, Tensor]]]:
        """`step`, on `parameters` if given. As in Paddle, call `backward` first."""
        params = parameters or self._params()
        self._update(params)
        return None, [(param, gradient(param)) for param in params if gradient(param) is not None]

    def _update(self, params: Sequence[Tensor]) -> None:
        _refuse_graphs()
        if self._scaling is not None and not self._has_scaled:
            raise RuntimeError(
                "With loss_scaling, the gradients must be those of the scaled loss. "
                "Call optimizer.scale_loss(loss).backward()."
            )
        if self._grad_scaler_found_inf():
            return
        chosen = {id(param) for param in params if gradient(param) is not None}
        with paddle.no_grad():
            calls = [(group, c) for group in self._groups() for c in self._calls(group, chosen)]
            owners = [(group, param) for group, call in calls for param in call["params"]]
            adjusts = any(g["grad_clip"] or getattr(p, "regularizer", None) for g, p in owners)
            clip = partial(self._adjusted, owners) if adjusts else None
            step_adamw([call for _, call in calls], self._scaling, self._scaling_state, clip=clip)
        self._has_scaled = False

    def _calls(self, group: dict[str, Any], chosen: set[int]) -> Iterator[dict[str, Any]]:
        """The arguments of `adamw` for each set of parameters that can be updated together."""
        sets: dict[Any, list[Tensor]] = defaultdict(list)
        taken = {id(p): (p, self._state_of(p, group)) for p in group["params"] if id(p) in chosen}
        steps = {id(state.get("step")): state.get("step", 0) for _, state in taken.values()}
        # Equal step counts go in one call. Reading waits for the device, so a lone count is unread.
        counts = {key: int(step) if len(steps) > 1 else None for key, step in steps.items()}
        for param, state in taken.values():
            factor, count = self._rate_factor(param, group), counts[id(state.get("step"))]
            sets[factor, param.dtype, str(param.place), count].append(param)
        for (factor, *_), params in sets.items():
            states = [self._states[id(param)] for param in params]
            # Cloned, so that the count does not advance for a parameter outside this call.
            step = states[0].get("step", paddle.zeros((), "int64")).to(params[0].place).clone()
            for state in states:
                state["step"] = step
            decays = [self._decays is None or self._decays(param.name) for param in params]
            yield {
                **{name: [s[k] for s in states] for name, k in _LISTS.items() if k in states[0]},
                "params": params,
                "grads": list(map(gradient, params)),
                "step": step,
                "lr": float(self.get_lr()) * factor,
                "betas": (group["beta1"], group["beta2"]),
                "eps": group["epsilon"],
                "weight_decay": [group["weight_decay"] if does else 0.0 for does in decays],
            }

    def _rate_factor(self, param: Tensor, group: dict[str, Any]) -> float:
        own = getattr(param, "optimize_attr", {}).get("learning_rate", 1.0)
        return group.get("learning_rate", own) * (self._lr_ratio(param) if self._lr_ratio else 1.0)

    def _state_of(self, param: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        state = self._states[id(param)]
        if not state:
            state["exp_avg"] = paddle.zeros_like(_widened(param))
            state["exp_avg_sq"] = paddle.zeros_like(state["exp_avg"])
        if param.dtype in _HALVES and group["master_weights"]:
            # Where `param` has been written to since the last step, its value wins.
            now = _widened(param.detach())
            kept = state.get("master_param", now)
            is_unchanged = _widened(kept.astype(param.dtype)) == now
            state["master_param"] = paddle.where(is_unchanged, kept, now)
        return state

    def _adjusted(
        self, owners: list[tuple[dict[str, Any], Tensor]], grads: list[Tensor]
    ) -> list[Tensor]:
        """`grads`, clipped group by group, plus the penalty of each parameter's regulariser."""
        adjusted = []
        for group in {id(group): group for group, _ in owners}.values():
            own = zip(owners, grads, strict=True)
            pairs = [(param, _widened(grad)) for (owner, param), grad in own if owner is group]
            for param, grad in group["grad_clip"](pairs) if group["grad_clip"] else pairs:
                if penalty := getattr(param, "regularizer", None):
                    grad = grad + penalty(_widened(param), grad, grad.block)
                adjusted.append(grad)
        return adjusted

    # State

    def state_dict(self) -> dict[str, Any]:
        """Keyed by each parameter's position, since its name depends on what was built before."""
        saved = {
            f"{index}.{key}": value
            for index, param in enumerate(self._params())
            for key, value in self._states[id(param)].items()
        }
        saved |= zip(_SCALING, self._scaling_state, strict=False)
        if scheduler := self._scheduler():
            saved["LR_Scheduler"] = scheduler.state_dict()
        return saved

    def set_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from `state_dict`. If that does not fit the parameters, nothing changes."""
        left, states = dict(state_dict), defaultdict[int, dict[str, Tensor]](dict)
        counts: dict[int, Tensor] = {}
        for index, param in enumerate(self._params()):
            if f"{index}.step" not in left:
                continue
            count = int(left.pop(f"{index}.step"))
            state = states[id(param)]
            state["step"] = counts.setdefault(count, paddle.full((), count, "int64"))
            for key in _LISTS.values():
                saved = left.pop(f"{index}.{key}", None)
                if key != "master_param" or (saved is not None and param.dtype in _HALVES):
                    state[key] = _restored(f"{index}.{key}", saved, param)
        schedule, scaling = left.pop("LR_Scheduler", None), [left.pop(k, None) for k in _SCALING]
        left.pop("StructuredToParameterName@@", None)  # `paddle.save` adds this table of names.
        if left:
            raise ValueError(
                f"AdamW: the state has {next(iter(left))!r}, which fits no parameter. Load a "
                "state of opspec's AdamW, for the same model."
            )
        if schedule is not None and (scheduler := self._scheduler()):
            scheduler.set_state_dict(schedule)
        self._states = states
        for target, saved in zip(self._scaling_state, scaling, strict=False):
            if saved is not None:
                target.set_value(saved)

    load_state_dict = set_dict = set_state_dict


def _restored(key: str, saved: Any, param: Tensor) -> Tensor:
    shape = None if saved is None else tuple(saved.shape)
    if shape != tuple(param.shape):
        raise ValueError(
            f"AdamW: the state {key!r} has shape {shape}, but the parameter has "
            f"{tuple(param.shape)}. Load it into the same model."
        )
    dtype = "float32" if param.dtype in _HALVES else param.dtype
    tensor = saved if isinstance(saved, Tensor) else paddle.to_tensor(saved)
    return tensor.detach().astype(dtype).to(param.place).clone()


def _widened(tensor: Tensor) -> Tensor:
    return cast(tensor, "float32") if tensor.dtype in _HALVES else tensor


def _refuse_graphs() -> None:
    if not paddle.in_dynamic_mode():
        raise RuntimeError(
            "opspec's AdamW steps eagerly. Call it outside `to_static`; in a static Program, use "
            "paddle.optimizer.AdamW and opspec_paddle.passes.fuse_adamw."
        )
