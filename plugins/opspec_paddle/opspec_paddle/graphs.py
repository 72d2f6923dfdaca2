"""Unknown sizes and parameters in Paddle's static graphs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle
from paddle.pir import Value

from opspec_paddle.casts import DTYPE_NAMES, cast
from opspec_paddle.private_api import accuracy_check


def sizes(array: Any) -> tuple[Any, ...]:
    """The array's shape, with a 0-d value for each size that the graph does not know."""
    known = tuple(array.shape)
    if -1 not in known:
        return known
    found = paddle.unbind(paddle.shape(_without_fp8(array)))
    return tuple(found[axis] if size < 0 else size for axis, size in enumerate(known))


def _without_fp8(array: Any) -> Any:
    """A graph can neither measure nor reshape an fp8 array."""
    return cast(array, "float32") if DTYPE_NAMES[array.dtype].startswith("float8") else array


def guarded(arrays: Mapping[str, Any], checks: Sequence[tuple[Value, str]]) -> Mapping[str, Any]:
    """`arrays`, reshaped by a factor of 1 that depends on `checks`, so that these run first."""
    one = paddle.ones((1,), "float32")
    passed = [
        accuracy_check(holds.astype("float32").reshape((1,)), one, message, 0.0, 0.0, False)
        for holds, message in checks
    ]
    factor = functools.reduce(paddle.logical_and, passed).astype("int64").reshape(())

    def after_checks(array: Any) -> Any:
        if -1 not in array.shape:
            return array
        wide = _without_fp8(array)
        shape = [s * factor if isinstance(s, Value) else s for s in sizes(wide)]
        return cast(wide.reshape(shape), DTYPE_NAMES[array.dtype])

    return {path: after_checks(array) for path, array in arrays.items()}


def scan(step: Callable[..., Value], first: Value, arrays: Sequence[Value], reverse: bool) -> Value:
    """`Framework.scan` as one loop of a graph."""
    count = paddle.shape(arrays[0])[0].astype("int64")
    shape = sizes(first)

    def body(done: Value, state: Value, states: Value) -> list[Value]:
        index = count - 1 - done if reverse else done
        # With one element more, since an array of empty tensors cannot be stacked.
        written = paddle.concat([state.flatten(), paddle.zeros((1,), state.dtype)])
        paddle.tensor.array_write(written, done, states)
        after = step(state, *(paddle.gather(x, index) for x in arrays))
        return [done + 1, after.reshape(shape), states]

    start = [paddle.zeros((), "int64"), first, paddle.tensor.create_array(first.dtype)]
    *_, states = paddle.static.nn.while_loop(lambda done, *_: done < count, body, start)
    stacked, _ = paddle.tensor.manipulation.tensor_array_to_tensor(states, 0, use_stack=True)
    stacked = stacked.reshape((count, -1))[:, :-1].reshape((sizes(arrays[0])[0], *shape))
    return stacked.flip(0) if reverse else stacked


def in_current_program(value: Value) -> Value:
    """`to_static` traces a custom gradient in a clone of the program, with its own parameters."""
    program = paddle.static.default_main_program()
    if not value.persistable or value.block.program is program:
        return value
    ops = program.global_block().ops
    parameters = (op.result(0) for op in ops if op.name() == "builtin.parameter")
    return next((other for other in parameters if other.name == value.name), value)
