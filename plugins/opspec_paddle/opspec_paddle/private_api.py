"""Every use that this plugin makes of Paddle's private interfaces."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor, _C_ops
from paddle.jit.sot.infer_meta import VariableCreator
from paddle.static.amp import amp_nn

# Operators

where = _C_ops.where  # In a graph, `paddle.where` broadcasts by adding zeros.
masked_fill = _C_ops.masked_fill  # `paddle.masked_fill` first copies the mask.
adamw_ = _C_ops.adamw_  # Public only as an optimiser, which keeps its own state.
accuracy_check = _C_ops.accuracy_check  # The public `Assert` has no message and no result.
# Public only as `GradScaler`, which turns itself off on a CPU.
check_finite_and_unscale = amp_nn.check_finite_and_unscale
update_loss_scaling = amp_nn.update_loss_scaling


def constant(value: float, dtype: paddle.dtype) -> Tensor:
    """A 0-d tensor, in a third of the time that `paddle.full` takes."""
    return _C_ops.full((), value, dtype, paddle.framework._current_expected_place())


def empty(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`paddle.empty` is slower, and works on the current device."""
    return _C_ops.empty(list(shape), like.dtype, like.place)


def has_kernel(op: str, dtype: str) -> bool:
    """Whether the current device can run `op` in `dtype`. No public function lists kernels."""
    device = paddle.get_device().partition(":")[0]
    wanted = {"float32": "float]", "float64": "double]"}.get(dtype, f"::{dtype}]")
    kernels = paddle.base.core._get_all_register_op_kernels("phi")[op]
    return any(wanted in kernel and f"Place({device}" in kernel for kernel in kernels)


def mark_written(arrays: Sequence[Tensor]) -> None:
    """Tell autograd of a write through NumPy. The public `inplace_version` is read-only."""
    for array in arrays:
        array._bump_inplace_version()


# Graphs

# The public `static_pylayer` has no other way to save tensors for the backward pass.
StaticPyLayerContext = paddle.jit.dy2static.py_layer.StaticPyLayerContext
# Static mode for one function. The public `enable_static` holds for the whole process.
in_static_mode = paddle.base.dygraph.base.switch_to_static_graph
# Python can build an operator that has no public function, as `fused_adam`, only in the old IR.
old_ir = paddle.pir_utils.OldIrGuard


def skip_bytecode_tracing(*parts: Any) -> None:
    """Have `to_static` run the files that define `parts` untraced, under a caller that fell back.

    The public marks work for one function at a time, and are ignored after a fallback.
    """
    paddle.framework.core.eval_frame_skip_file_prefix(tuple(map(inspect.getfile, parts)))


def is_inferring_shapes() -> bool:
    """Whether this is the dry run in which `to_static` infers shapes. It has no public flag."""
    return paddle.static.default_main_program() is VariableCreator().main_program


@contextmanager
def as_plain_python(is_wanted: bool) -> Iterator[None]:
    """Turn `to_static` off, since a program keeps the parameters that it was traced with.

    The public `enable_to_static` does not tell what the setting was.
    """
    before = paddle.jit.dy2static.program_translator.ProgramTranslator().enable_to_static
    paddle.jit.enable_to_static(before and not is_wanted)
    try:
        yield
    finally:
        paddle.jit.enable_to_static(before)


def persistent(value: float, dtype: str) -> Any:
    """One number that a program keeps between runs. `create_global_var` fails on PIR."""
    start = paddle.nn.initializer.Constant(value)
    return paddle.pir.core.create_persistable_value(dtype, [1], initializer=start)


# Layers and optimisers

to_param_attr = paddle.ParamAttr._to_attr  # No public function converts all of Paddle's spellings.

# A batch norm's statistics, which have no public names, and PyTorch's names for them.
STATISTICS = {"_mean": "running_mean", "_variance": "running_var"}


def own_parameters(layer: paddle.nn.Layer) -> dict[str, Any]:
    """The table itself. The public `setattr` takes only a `Parameter`, which is always a leaf."""
    return layer._parameters


def own_buffers(layer: paddle.nn.Layer) -> dict[str, Any]:
    return layer._buffers


def has_memory(tensor: Tensor) -> bool:
    """A recurrent layer has a buffer that has none. No public function tells without raising."""
    return tensor._is_initialized()


class KeepsBufferDtypes(paddle.nn.Layer):
    """A layer whose buffers follow it to a device, but are not cast. `to` has no public hook."""

    def _apply(self, func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> None:
        buffers: dict[str, Tensor] = self._buffers
        self._buffers: dict[str, Tensor] = {}
        try:
            super()._apply(func, *args, **kwargs)
        finally:
            self._buffers = buffers
        for name, buffer in buffers.items():
            buffers[name] = buffer.to(self.parameters()[0].place)


def gradient(param: Tensor) -> Tensor | None:
    """The gradient, if any. The public `grad` is not `None` after `clear_gradient(False)`."""
    main = getattr(param, "main_grad", None)
    return None if param.stop_gradient else param._grad_ivar() if main is None else main


def moments(optimizer: paddle.optimizer.Optimizer, param: Any) -> dict[str, Any]:
    """AdamW's moments of `param`, once they exist. In a program, `state_dict` raises."""
    slots = {"exp_avg": "moment1", "exp_avg_sq": "moment2"}
    found = {name: optimizer._accumulators.get(slot, {}) for name, slot in slots.items()}
    return {name: by_param[param.name] for name, by_param in found.items() if by_param}


def skip_updates_if(optimizer: paddle.optimizer.Optimizer, found_inf: Any) -> None:
    """Make a program's updates conditional. The public `amp.decorate` also recasts the program."""
    optimizer._set_auxiliary_var("found_inf", found_inf)


class GroupedOptimizer(paddle.optimizer.Optimizer):
    """What a subclass needs from Paddle's optimiser, none of which has a public accessor."""

    _defaults: dict[str, Any]

    def _check_group(self, group: dict[str, Any], earlier: list[dict[str, Any]]) -> None:
        raise NotImplementedError

    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        """Paddle's would turn `weight_decay` into an L2 penalty."""
        group = {**param_group, "params": list(param_group["params"])}
        self._check_group(group, self._param_groups)
        self._param_groups.append({**self._defaults, **group})

    def _groups(self) -> list[dict[str, Any]]:
        if not self._param_groups or isinstance(self._param_groups[0], dict):
            return self._param_groups
        return [{**self._defaults, "params": self._param_groups, "grad_clip": self._grad_clip}]

    def _scheduler(self) -> Any:
        rate = self._learning_rate
        return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None

    def _grad_scaler_found_inf(self) -> bool:
        return bool(self._get_auxiliary_var("found_inf"))
