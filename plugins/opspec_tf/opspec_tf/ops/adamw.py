import math
from collections.abc import Sequence

import tensorflow as tf
from tensorflow import Tensor, Variable, raw_ops

from opspec import Call
from opspec_tf.native import as_dtype, native_kernel
from opspec_tf.primitives import scalar
from opspec_tf.private_api import underlying


def adamw(
    params: Sequence[Variable],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Variable],
    exp_avg_sqs: Sequence[Variable],
    step: Variable,
    *,
    lr: float | Tensor,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float | tuple[float, ...],
    master_params: Sequence[Variable] | None,
    skip: Tensor | None,
) -> None:
    """Update through the variables' handles, so that each replica updates its own copies."""
    dtype, stored, counter = (underlying(x).dtype for x in (exp_avgs[0], params[0], step))
    decays = weight_decay if isinstance(weight_decay, tuple) else (weight_decay,) * len(params)

    def update() -> None:
        raw_ops.AssignAddVariableOp(resource=_handle(step), value=scalar(1, counter.name))
        t = as_dtype(raw_ops.ReadVariableOp(resource=_handle(step), dtype=counter), tf.float64)
        rate = as_dtype(lr, tf.float64) if isinstance(lr, Tensor) else scalar(lr, "float64")
        # `ResourceApplyAdam` adds epsilon before the bias correction. So beta powers of zero turn
        # its corrections off, and ours are folded into its rate and its epsilon.
        root = tf.sqrt(_correction(betas[1], t))
        settings = {
            "lr": as_dtype(rate * root / _correction(betas[0], t), dtype),
            "epsilon": as_dtype(root * eps, dtype),
            "beta1": scalar(betas[0], dtype.name),
            "beta2": scalar(betas[1], dtype.name),
            **dict.fromkeys(["beta1_power", "beta2_power"], scalar(0, dtype.name)),
        }
        factors = {decay: as_dtype(1 - rate * decay, dtype) for decay in dict.fromkeys(decays)}
        for index, wide in enumerate(map(_handle, master_params or params)):
            if decays[index]:
                old = raw_ops.ReadVariableOp(resource=wide, dtype=dtype)
                decayed = raw_ops.Mul(x=old, y=factors[decays[index]])
                raw_ops.AssignVariableOp(resource=wide, value=decayed)
                del old, decayed  # A live read would make the update copy the variable.
            m, v = _handle(exp_avgs[index]), _handle(exp_avg_sqs[index])
            grad = as_dtype(grads[index], dtype)
            raw_ops.ResourceApplyAdam(var=wide, m=m, v=v, grad=grad, **settings)
            if master_params:
                rounded = as_dtype(raw_ops.ReadVariableOp(resource=wide, dtype=dtype), stored)
                raw_ops.AssignVariableOp(resource=_handle(params[index]), value=rounded)

    if skip is None:
        update()
    else:
        tf.cond(skip, lambda: None, update)


def _handle(variable: Variable) -> Tensor:
    return underlying(variable).handle


def _correction(beta: float, t: Tensor) -> Tensor:
    return -tf.math.expm1(t * (math.log(beta) if beta > 0 else -math.inf))


def declines(call: Call) -> str | None:
    if call.dtype != call["exp_avgs"][0].dtype and call["master_params"] is None:
        return "the fused step takes variables of one dtype"
    if min(call["betas"]) < 0.5:
        return "with a beta below 0.5, the fused step loses a small gradient beside a large moment"
    if tf.distribute.in_cross_replica_context():
        return "it updates one replica's copies"
    return None


KERNELS = [native_kernel("adamw", adamw, declines=declines)]
