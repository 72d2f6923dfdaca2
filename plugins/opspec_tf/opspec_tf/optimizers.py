"""opspec's fused AdamW as a Keras optimiser."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import keras
import tensorflow as tf
from tensorflow import Tensor

import opspec
from opspec.plugin import check_adamw, step_adamw
from opspec_tf.autograd import dense
from opspec_tf.native import widened
from opspec_tf.private_api import FusedOptimizer

__all__ = ["AdamW"]

_HALVES = ("bfloat16", "float16")


@dataclass
class _Group:
    """Some variables, and the hyperparameters in which they differ from the others."""

    options: dict[str, float]
    names: list[str]
    paths: list[str]
    """`keys` do not survive saving, so a loaded group finds its variables by these paths."""
    keys: set[Any] | None = None

    def holds(self, variable: Any, key: Any) -> bool:
        is_listed = _path(variable) in self.paths if self.keys is None else key in self.keys
        return is_listed or any(re.search(name, variable.name) for name in self.names)

    def config(self) -> dict[str, Any]:
        return {"options": dict(self.options), "names": self.names[:], "paths": self.paths[:]}


@keras.saving.register_keras_serializable("opspec")
class AdamW(FusedOptimizer):
    """AdamW, in one call of the operator `adamw` for each group and dtype.

    It takes the other options of every Keras optimiser. Its defaults and its `epsilon` are those
    of PyTorch and Paddle: `epsilon` is added after the bias correction.

    Args:
        master_weights: Update float32 copies of 16-bit variables, so that small steps add up.
        loss_scaling: Take the gradients from `scale_loss(loss)`, and skip a step that overflows.
    """

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float | None = 0.01,
        *,
        master_weights: bool = True,
        loss_scaling: opspec.LossScaling | None = None,
        **options: Any,
    ) -> None:
        rate = 0.0 if callable(learning_rate) else learning_rate
        check_adamw(loss_scaling, learning_rate=rate, weight_decay=weight_decay or 0.0)
        check_adamw(beta_1=beta_1, beta_2=beta_2, epsilon=epsilon)
        if loss_scaling is not None and options.get("loss_scale_factor") is not None:
            raise ValueError("AdamW: got both loss_scaling and loss_scale_factor. Keep one.")
        learning_rate = learning_rate if callable(learning_rate) else float(learning_rate)
        super().__init__(learning_rate, weight_decay, **options)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon
        self.master_weights, self.loss_scaling = master_weights, loss_scaling
        self._groups: list[_Group] = []
        self._undecayed: _Group | None = None
        self._overrides: list[dict[str, float]] | None = None
        self._has_scaled = False
        self._scaling_state: list[keras.Variable] = []
        if loss_scaling is not None:
            start = keras.initializers.Constant(loss_scaling.initial_scale)
            self._scaling_state = [
                self.add_variable((), start, "float32", name="loss_scale"),
                self.add_variable((), dtype="int64", name="good_steps"),
                self.add_variable((), dtype="int64", name="bad_steps"),
            ]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """With `loss_scaling`, `isinstance` takes this for a `LossScaleOptimizer`.

        Under `mixed_float16`, `Model.compile` adds its own loss scale around any other optimiser.
        `auto_scale_loss=False` is no remedy, because a saved model forgets that option.
        """
        real: type = type(self)
        return _scaling_alias(real) if vars(self).get("loss_scaling") else real

    def __getattr__(self, name: str) -> Any:
        # Not properties: Keras saves what `dir` lists, and would follow `inner_optimizer` for ever.
        if name in ("inner_optimizer", "dynamic_scale") and self.loss_scaling:
            return self if name == "inner_optimizer" else self.loss_scale
        return object.__getattribute__(self, name)

    # Groups

    def add_group(
        self,
        var_list: Sequence[Any] | None = None,
        var_names: Sequence[str] | None = None,
        **options: float,
    ) -> None:
        """Give some variables, chosen as for `exclude_from_weight_decay`, options of their own.

        The options are `learning_rate_factor`, `beta_1`, `beta_2`, `epsilon` and `weight_decay`.
        Where groups overlap, the later one wins.
        """
        known = ("learning_rate_factor", "beta_1", "beta_2", "epsilon", "weight_decay")
        if unknown := [name for name in options if name not in known]:
            raise TypeError(f"AdamW: a group takes {', '.join(known)}; got {unknown[0]}.")
        check_adamw(None, **options)
        self._groups.append(self._group(var_list, var_names, options))

    def exclude_from_weight_decay(
        self, var_list: Sequence[Any] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Never decay these variables, nor those whose name has a match for one of `var_names`."""
        self._undecayed = self._group(var_list, var_names, {"weight_decay": 0.0})

    def _group(self, var_list: Any, var_names: Any, options: dict[str, float]) -> _Group:
        if self.built:
            raise ValueError("AdamW: it is already built. Choose variables before the first step.")
        if isinstance(var_names, str):
            raise TypeError(f"AdamW: var_names must be a list, got {var_names!r}.")
        listed = list(var_list or ())
        keys = set(map(self._key, listed))
        return _Group(options, list(var_names or ()), list(map(_path, listed)), keys)

    def _overrides_for(self, variables: Sequence[Any]) -> list[dict[str, float]]:
        overrides: list[dict[str, float]] = [{} for _ in variables]
        for group in filter(None, (*self._groups, self._undecayed)):
            pairs = zip(variables, overrides, strict=True)
            members = [own for v, own in pairs if group.holds(v, self._key(v))]
            if not members and (group.paths or group is not self._undecayed):
                raise ValueError(
                    f"AdamW: the group of {[*group.paths, *group.names]} has none of the "
                    f"variables, which are named {sorted({v.name for v in variables})}."
                )
            for own in members:
                own.update(group.options)
        return overrides

    # State

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        if self._overrides is None or len(self._overrides) != len(variables):
            self._overrides = self._overrides_for(variables)
        kinds = [
            (tf.as_dtype(variable.dtype).name, *sorted(own.items()))
            for variable, own in zip(variables, self._overrides, strict=True)
        ]
        calls = list(dict.fromkeys(kinds))
        self._call_of = [calls.index(kind) for kind in kinds]
        # Before Keras 3.16, a mirrored variable that is made inside a graph cannot be initialised.
        with tf.init_scope():
            super().build(variables)
            self._slots = [self._add_slots(variable) for variable in variables]
            self._steps = [self.add_variable((), dtype="int64", name="step") for _ in calls]

    def _add_slots(self, variable: Any) -> dict[str, keras.Variable]:
        is_half = variable.dtype in _HALVES
        dtype = "float32" if is_half else variable.dtype

        def add(name: str, start: Any) -> keras.Variable:
            name = f"{re.sub('[/:]', '_', _path(variable))}_{name}"
            return self.add_variable(tuple(variable.shape), start, dtype, name=name)

        slots = {"exp_avgs": add("exp_avg", "zeros"), "exp_avg_sqs": add("exp_avg_sq", "zeros")}
        if is_half and self.master_weights:
            slots["master_params"] = add("master_param", lambda *_, **__: widened(dense(variable)))
        return slots

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in ("beta_1", "beta_2", "epsilon")},
            "master_weights": self.master_weights,
            "loss_scaling": self.loss_scaling and asdict(self.loss_scaling),
            "groups": [group.config() for group in self._groups],
            "undecayed": self._undecayed and self._undecayed.config(),
            # By position, since a subclassed model's layers get other names when it is loaded.
            "overrides": list(map(dict, self._overrides)) if self._overrides else None,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        groups, undecayed, overrides = map(config.pop, ("groups", "undecayed", "overrides"))
        scaling = config["loss_scaling"] and opspec.LossScaling(**config["loss_scaling"])
        made = super().from_config({**config, "loss_scaling": scaling}, custom_objects)
        made._groups = [_Group(**group) for group in groups]
        made._undecayed = undecayed and _Group(**undecayed)
        made._overrides = overrides
        return made

    # The step

    @property
    def loss_scale(self) -> Tensor:
        """The factor that `scale_loss` now applies, as a 0-d tensor."""
        if self.loss_scaling is None:
            return tf.constant(self.loss_scale_factor or 1, tf.float32)
        return dense(self._scaling_state[0])

    def scale_loss(self, loss: Tensor) -> Tensor:
        """The loss to differentiate. `fit` calls this."""
        self._has_scaled = True
        loss = widened(dense(loss))
        return loss * tf.cast(self.loss_scale, loss.dtype)

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        if self.loss_scaling is not None and not self._has_scaled:
            raise RuntimeError(
                "With loss_scaling, the gradients must be those of the scaled loss. Differentiate "
                "optimizer.scale_loss(loss), and do not wrap the optimiser in another."
            )
        super().apply(list(map(dense, grads)), trainable_variables)

    def _fused_step(self, updates: list[tuple[int, Any, Tensor]], learning_rate: Any) -> None:
        """Each replica takes the same step on its own copies of the variables."""
        by_call = defaultdict(list)
        for update in updates:
            by_call[self._call_of[update[0]]].append(update)
        calls = [self._arguments(members, learning_rate) for members in by_call.values()]
        clips = self.clipnorm or self.global_clipnorm or self.clipvalue
        clip = (lambda grads: self._clip(list(map(widened, grads)))) if clips else None
        step_adamw(calls, self.loss_scaling, list(self._scaling_state), clip=clip)

    def _arguments(self, updates: list[tuple[int, Any, Tensor]], rate: Any) -> dict[str, Any]:
        indices, params, grads = zip(*updates, strict=True)
        assert self._overrides is not None
        own, slots = self._overrides[indices[0]], [self._slots[index] for index in indices]
        lists = {name: [slot[name] for slot in slots] for name in slots[0]}
        for param, master in zip(params, lists.get("master_params", ()), strict=False):
            _sync_master(master, param)

        def option(name: str) -> float:
            return own.get(name, getattr(self, name) or 0.0)

        rate = tf.cast(dense(rate), slots[0]["exp_avgs"].dtype)
        return {
            "params": params,
            "grads": grads,
            **lists,
            "step": self._steps[self._call_of[indices[0]]],
            "lr": rate * own.get("learning_rate_factor", 1.0),
            "betas": (option("beta_1"), option("beta_2")),
            "eps": option("epsilon"),
            "weight_decay": option("weight_decay"),
        }


@functools.cache
def _scaling_alias(real: type[AdamW]) -> type:
    """A subclass of `LossScaleOptimizer` that is saved as `real`, and constructs a `real`."""
    members = {"__new__": lambda _, *args, **options: real(*args, **options)}
    members |= {name: getattr(real, name) for name in ("__module__", "from_config")}
    alias = type(real.__name__, (real, keras.optimizers.LossScaleOptimizer), members)
    package, _, name = keras.saving.get_registered_name(real).rpartition(">")
    for cls in (alias, real) if package else ():  # The name loads as the last class to take it.
        keras.saving.register_keras_serializable(package, name)(cls)
    return alias


def _sync_master(master: keras.Variable, param: Any) -> None:
    """Copy to `master` what a constraint or `set_weights` wrote to `param` since the last step."""
    kept, now = dense(master), dense(param)
    master.assign(tf.where(tf.cast(kept, now.dtype) == now, kept, widened(now)))


def _path(variable: Any) -> str:
    return getattr(variable, "path", variable.name)
