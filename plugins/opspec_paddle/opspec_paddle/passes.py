"""A pass that fuses the AdamW updates of a static program. Paddle's own pass raises on PIR."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import paddle
from paddle import pir

from opspec_paddle.private_api import has_kernel, old_ir

__all__ = ["fuse_adamw"]

_ADAMW = "pd_op.adamw_"
# Each input of `fused_adam`, and the operand of `adamw_` that it collects.
_UPDATED = {
    "Params": 0,
    "Moments1": 3,
    "Moments2": 4,
    "Beta1Pows": 6,
    "Beta2Pows": 7,
    "MasterParams": 8,
}
_OWN = {**_UPDATED, "Grads": 1}
_SHARED = {"LearningRate": 2, "SkipUpdate": 9}
_CONSTANTS = {"beta1": 10, "beta2": 11, "epsilon": 12}
_MOMENT2_MAX = 5
# Operators whose results may alias their operands, like the in-place ones, whose names end in "_".
_ALIASING = ("combine", "split", "share_data", "view", "as_strided", "reshape", "squeeze")


def fuse_adamw(program: paddle.static.Program) -> list[tuple[str, ...]]:
    """Replace the `adamw` operators of `program` with as few `fused_adam` as give the same run.

    Call it after `minimize` and before the first run. Updates are fused if they have the same
    dtypes, rate, decay, betas, epsilon and skip flag, and nothing between them touches what they
    use. Those with `lazy_mode`, `amsgrad`, an `lr_ratio` or a sparse gradient are left alone.

    Returns:
        For each new operator, the names of the parameters that it updates.
    """
    if not isinstance(program, pir.Program):
        raise TypeError(
            f"program must be a paddle.static.Program of PIR, got {type(program)}. "
            "Pass the program itself, built outside `OldIrGuard`."
        )
    fused = []
    with paddle.static.program_guard(program):
        for block in list(_blocks(program.global_block())):
            for ops in [batch.ops for batch in _batches(block) if len(batch.ops) > 1]:
                fused.append(tuple(op.operand_source(0).name for op in ops))
                _replace(block, ops)
        pir.reset_insertion_point_to_end()
    return fused


def _blocks(block: pir.Block) -> Iterator[pir.Block]:
    yield block
    for op in block.ops:
        for inner in op.blocks():
            yield from _blocks(inner)


# Which updates go together


class _Effects(NamedTuple):
    uses: set[Hashable]
    writes: set[Hashable]


@dataclass
class _Batch:
    """Updates that can all be delayed to where the last of them is, and so be fused."""

    ops: list[pir.Operation] = field(default_factory=list)
    uses: set[Hashable] = field(default_factory=set)
    writes: set[Hashable] = field(default_factory=set)

    def commutes_with(self, other: _Effects) -> bool:
        return self.writes.isdisjoint(other.uses) and self.uses.isdisjoint(other.writes)


def _batches(block: pir.Block) -> list[_Batch]:
    batches: list[_Batch] = []
    growing: dict[Hashable, _Batch] = {}
    for op in block.ops:
        if not growing and op.name() != _ADAMW:
            continue
        effects = _effects(op)
        growing = {kind: batch for kind, batch in growing.items() if batch.commutes_with(effects)}
        if not _is_fusable(op):
            continue
        if (kind := _kind(op)) not in growing:
            batches.append(growing.setdefault(kind, _Batch()))
        growing[kind].ops.append(op)
        growing[kind].uses |= effects.uses
        growing[kind].writes |= effects.writes
    return batches


def _effects(op: pir.Operation) -> _Effects:
    operands = op.operands_source()
    if op.name() == _ADAMW:
        written = [operands[index] for index in (*_UPDATED.values(), _MOMENT2_MAX)]
    else:
        written = operands if op.name().endswith("_") else []
    effects = _Effects(_memory(operands), _memory(written))
    for inner in (_effects(other) for block in op.blocks() for other in block.ops):
        effects.uses.update(inner.uses)
        effects.writes.update(inner.writes)
    return effects


def _memory(values: list[pir.Value]) -> set[Hashable]:
    """Keys for all the memory that `values` may alias."""
    keys: set[Hashable] = set()
    for value in filter(_is_given, values):
        source = value.get_defining_op()
        name = "" if source is None else source.name()
        keys.add(value.name if name in ("builtin.parameter", "pd_op.data") else value.id)
        if name.endswith("_") or any(word in name for word in _ALIASING):
            keys |= _memory(source.operands_source())
    return keys


def _is_given(value: pir.Value) -> bool:
    return bool(value.initialized())


def _is_fusable(op: pir.Operation) -> bool:
    if op.name() != _ADAMW:
        return False
    attrs = op.attrs()
    return (
        not any(attrs[name] for name in ("lazy_mode", "amsgrad", "use_global_beta_pow"))
        and attrs["lr_ratio"] == 1
        and all(_constant(op, index) is not None for index in _CONSTANTS.values())
        and op.operand_source(_OWN["Grads"]).is_dense_tensor_type()
        and all(result.use_empty() for result in op.results() if _is_given(result))
        and has_kernel("fused_adam", op.operand_source(0).dtype.name.lower())
    )


def _constant(op: pir.Operation, index: int) -> float | None:
    source = op.operand_source(index).get_defining_op()
    return source.attrs()["value"] if source is not None and source.name() == "pd_op.full" else None


def _attributes(op: pir.Operation) -> dict[str, Any]:
    attrs = op.attrs()
    return {
        **{name: _constant(op, index) for name, index in _CONSTANTS.items()},
        "weight_decay": attrs["coeff"] if attrs["with_decay"] else 0.0,
        "multi_precision": attrs["multi_precision"],
    }


def _kind(op: pir.Operation) -> Hashable:
    own, shared = (map(op.operand_source, slots.values()) for slots in (_OWN, _SHARED))
    return (
        *_attributes(op).values(),
        *(value.dtype if _is_given(value) else None for value in own),
        *(value.id if _is_given(value) else None for value in shared),
    )


# The fused operator


def _replace(block: pir.Block, ops: list[pir.Operation]) -> None:
    inputs = {
        slot: [op.operand_source(index) for op in (ops if slot in _OWN else ops[:1])]
        for slot, index in {**_OWN, **_SHARED}.items()
        if _is_given(ops[0].operand_source(index))
    }
    template, mapping = _template(inputs, _attributes(ops[0])), pir.IrMapping()
    pir.set_insertion_point_after(ops[-1])
    for op in template.global_block().ops:
        if op.name() == "builtin.parameter":
            slot, index = op.attrs()["parameter_name"].split(".")
            mapping.add(op.result(0), inputs[slot][int(index)])
        elif op.name() in ("builtin.combine", "pd_op.fused_adam_"):
            op.clone(mapping, pir.CloneOptions(False, True, False))
    for op in ops:
        constants = [op.operand_source(index) for index in _CONSTANTS.values()]
        block.remove_op(op)
        for constant in constants:
            if constant.use_empty():
                block.remove_op(constant.get_defining_op())


def _template(inputs: dict[str, list[pir.Value]], attributes: dict[str, Any]) -> pir.Program:
    """A program that holds just the `fused_adam` to clone, translated from the old IR."""
    with old_ir():
        block = paddle.static.Program().global_block()

        def stand_in(name: str, value: pir.Value) -> Any:
            dtype = value.dtype.name.lower()
            return block.create_var(name=name, shape=value.shape, dtype=dtype, persistable=True)

        variables = {
            slot: [stand_in(f"{slot}.{index}", value) for index, value in enumerate(values)]
            for slot, values in inputs.items()
        }
        block.append_op(
            type="fused_adam",
            inputs=variables,
            outputs={f"{slot}Out": variables[slot] for slot in _UPDATED if slot in variables},
            attrs={**attributes, "use_adamw": True, "chunk_size": 32768},
        )
    return pir.translate_to_pir(block.program.desc)
