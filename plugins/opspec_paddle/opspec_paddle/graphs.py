"""Paddle's static graphs."""

import functools
import inspect
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import paddle
from paddle import _C_ops
from paddle.jit.sot.infer_meta import VariableCreator
from paddle.pir import Value

_PARAMETER = "builtin.parameter"


def leave_unread(*parts: Any) -> None:
    """Once the default mode has given up on a caller, have it just run the files of `parts`."""
    paddle.framework.core.eval_frame_skip_file_prefix(tuple(map(inspect.getfile, parts)))


def sizes(array: Any) -> tuple[Any, ...]:
    """The array's shape, with a 0-d value for each size that the graph does not know."""
    known = tuple(array.shape)
    if -1 not in known:
        return known
    found = paddle.unbind(paddle.shape(array))
    return tuple(found[axis] if size < 0 else size for axis, size in enumerate(known))


def identity(value: Value) -> Hashable:
    # In the default mode, a dry run that infers shapes has one value for all tensors of a kind.
    is_dry_run = paddle.static.default_main_program() is VariableCreator().main_program
    return object() if is_dry_run else value.id


def guarded(arrays: Mapping[str, Any], checks: Sequence[tuple[Value, str]]) -> Mapping[str, Any]:
    """Paddle's `Assert` has no message, and no result for later operations to wait for."""
    one = paddle.ones((1,), "float32")
    passed = [
        _C_ops.accuracy_check(holds.astype("float32").reshape((1,)), one, message, 0.0, 0.0, False)
        for holds, message in checks
    ]
    factor = functools.reduce(paddle.logical_and, passed).astype("int64").reshape(())

    def after_checks(array: Any) -> Any:
        if -1 not in array.shape:
            return array
        return array.reshape([s * factor if isinstance(s, Value) else s for s in sizes(array)])

    return {path: after_checks(array) for path, array in arrays.items()}


def in_current_program(value: Value) -> Value:
    """`to_static` traces a custom gradient in a clone of the program, with its own parameters."""
    program = paddle.static.default_main_program()
    if not value.persistable or value.block.program is program:
        return value
    parameters = (op.result(0) for op in program.global_block().ops if op.name() == _PARAMETER)
    return next((other for other in parameters if other.name == value.name), value)
