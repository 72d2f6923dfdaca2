"""Kernels made from a reference: correct rewrites of all of it, and faults in one of its steps."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeGuard

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from opspec_conformance._against.call import Call, is_float, like
from opspec_conformance._against.callee import Response
from opspec_conformance._against.reference import Reference
from opspec_conformance._cases.layouts import laid_out
from opspec_torch import private_api
from opspec_torch.recording import operators
from opspec_torch.recording.tape import by_name, written_by

Arguments = dict[str, Any]
Rewrite = Callable[[Any, Arguments], Any]
"""From an operator and its arguments to its result, or to `NotImplemented`."""


class Site(NamedTuple):
    """A step, named so that it can be found again in another dtype."""

    is_backward: bool
    name: str
    number: int


@dataclass(frozen=True)
class Candidate:
    """The reference, with `rewrite` in place of the step at `site`, or else of every step."""

    name: str
    rewrite: Rewrite | None = None
    site: Site | None = None
    dtype: str | None = None
    """What it computes in, if not the call's."""
    transposes: bool = False
    uses_onednn: bool = True

    def respond(self, reference: Reference, call: Call) -> Response:
        call = replace(call, decoy={}, interleaves=False)
        if self.transposes:
            call = call.with_each(lambda x: laid_out(x, "transposed"))
        if self.dtype is None:
            return self._run(reference, call)
        response = self._run(reference, converted(call, self.dtype))
        own = next(x.dtype for x in call.arrays.values() if is_float(x))
        for outputs in (response.fresh, response.differentiated):
            outputs |= {name: y.astype(own) for name, y in outputs.items() if is_float(y)}
        return response

    def _run(self, reference: Reference, call: Call) -> Response:
        model: Any = reference.callee.function
        is_recurrent = any(isinstance(module, torch.nn.RNNBase) for module in model.modules())
        with ExitStack() as stack:
            if not self.uses_onednn or (is_recurrent and self.rewrite):  # It hides their steps.
                stack.enter_context(torch.backends.mkldnn.flags(enabled=False))
            if self.rewrite:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                mode = stack.enter_context(_Rewriting(self.rewrite, self.site))
                stack.enter_context(model.register_forward_pre_hook(lambda *_: mode.seen.clear()))
            return reference.respond(call)


class _Rewriting(private_api.DispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self, rewrite: Rewrite, site: Site | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._rewrite, self._site = rewrite, site
        self.seen: Counter[tuple[bool, str]] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, _kind_of(func)
        self.seen[kind] += 1
        if func.is_view or self._site not in (None, Site(*kind, self.seen[kind])):
            return func(*args, **kwargs)
        result = self._rewrite(func, by_name(func, args, kwargs))
        if result is NotImplemented:
            return func(*args, **kwargs)
        return args[0].copy_(result) if "self" in written_by(func) else result


def _kind_of(operator: Any) -> tuple[bool, str]:
    return private_api.running_node() is not None, operators.name_of(operator)


def converted(call: Call, dtype: str) -> Call:
    def convert(x: Any) -> Any:
        return like(x, x, dtype) if is_float(x) and 0 not in x.strides else _dense(x, dtype)

    return replace(call.with_each(convert), state={n: convert(x) for n, x in call.state.items()})


def _dense(x: Any, dtype: str) -> Any:
    return x.astype(dtype) if is_float(x) else x


# Correct rewrites


def rewrites(dtype: str) -> list[Candidate]:
    return [
        Candidate("wider, rounded once", dtype="float64" if dtype == "float32" else "float32"),
        Candidate("decomposed", _decomposed),
        Candidate("without oneDNN", uses_onednn=False),
        Candidate("reordered sums", _reordered),
        Candidate("biases added apart", _unbiased),
        Candidate("fast formulas", _fast),
        Candidate("transposed", transposes=True),
    ]


_DECOMPOSITIONS = dict(core_aten_decompositions())
_FAST_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "exp": lambda x: torch.exp2(x * math.log2(math.e)),
    "tanh": lambda x: 1 - 2 / ((2 * x).exp() + 1),
    "sigmoid": lambda x: 1 / (1 + torch.exp2(-math.log2(math.e) * x)),
    "silu": lambda x: x * (1 / (1 + (-x).exp())),
    "rsqrt": lambda x: 1 / x.sqrt(),
    "log1p": lambda x: (1 + x).log(),
    "expm1": lambda x: x.exp() - 1,
    "div": lambda x, y: x * (1 / y),
}


def _decomposed(operator: Any, arguments: Arguments) -> Any:
    if operator not in _DECOMPOSITIONS:
        return NotImplemented
    keywords = {p.name for p in private_api.schema(operator).arguments if p.kwarg_only}
    args = [x for name, x in arguments.items() if name not in keywords]
    kwargs = {name: x for name, x in arguments.items() if name in keywords}
    return _DECOMPOSITIONS[operator](*args, **kwargs)


def _fast(operator: Any, arguments: Arguments) -> Any:
    formula, x = _FAST_FORMULAS.get(operators.name_of(operator)), arguments.get("self")
    if formula is None or not _is_float(x) or "rounding_mode" in arguments:
        return NotImplemented
    return formula(*tree_map_only(Tensor, Tensor.float, list(arguments.values()))).to(x.dtype)


def _unbiased(operator: Any, arguments: Arguments) -> Any:
    """A product is stored before its bias is added, as with cuDNN."""
    name, bias = operators.name_of(operator), arguments.get("bias")
    if name == "addmm" and len(arguments) == 3:
        return arguments["mat1"] @ arguments["mat2"] + arguments["self"]
    if name != "convolution" or bias is None:
        return NotImplemented
    y = operator(**arguments | {"bias": None})
    return y + bias.view(-1, *[1] * (y.ndim - 2))


def _reordered(operator: Any, arguments: Arguments) -> Any:
    """Products take their terms backwards, and sums are plain loops in float32."""
    name = operators.name_of(operator)
    if name in ("mm", "bmm", "addmm"):
        left = "mat1" if name == "addmm" else "self"
        flipped = {left: arguments[left].flip(-1), "mat2": arguments["mat2"].flip(-2)}
    elif name == "convolution" and arguments["groups"] == 1:
        weight = arguments["weight"].flip(0 if arguments["transposed"] else 1)
        flipped = {"input": arguments["input"].flip(1), "weight": weight}
    else:
        return _summed_in(np.float32, operator, arguments)
    return operator(**arguments | flipped)


def _summed_in(dtype: Any, operator: Any, arguments: Arguments) -> Any:
    name, x = operators.name_of(operator), arguments.get("self")
    if name not in ("sum", "mean") or not (_is_float(x) and x.ndim):
        return NotImplemented
    result, axes = operator(**arguments), list(arguments.get("dim") or range(x.ndim))
    rows = x.movedim(axes, list(range(-len(axes), 0))).reshape(result.numel(), -1)
    totals = np.add.accumulate(rows.float().numpy().astype(dtype), 1)[:, -1].astype(np.float32)
    count = rows.shape[1] if name == "mean" else 1
    return result.copy_(torch.from_numpy(totals / count).view(result.shape))


def _is_float(x: Any) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and x.is_floating_point() and x.numel() > 0


# Faults


def faults(reference: Reference, call: Call, dtype: str, rng: random.Random) -> Iterator[Candidate]:
    """One of each kind in the forward pass and one in the backward, each at a random step."""
    kinds = {name: fault for name, fault in _FAULTS.items() if (name, dtype) not in _HARMLESS}
    sites: dict[tuple[str, bool], list[Site]] = {}
    seen: Counter[tuple[bool, str]] = Counter()

    def survey(operator: Any, arguments: Arguments) -> Any:
        kind = _kind_of(operator)
        seen[kind] += 1
        for name, fault in kinds.items() if kind[1] not in _PLUMBING else ():
            if fault(operator, tree_map_only(Tensor, torch.clone, arguments)) is not NotImplemented:
                sites.setdefault((name, kind[0]), []).append(Site(*kind, seen[kind]))
        return NotImplemented

    def forget(*_: Any) -> None:
        seen.clear()
        sites.clear()

    model: Any = reference.callee.function
    with model.register_forward_pre_hook(forget):  # Only the last call takes gradients.
        Candidate("survey", survey).respond(reference, call)
    for (name, _), found in sites.items():
        yield Candidate(name, kinds[name], rng.choice(found))
    yield Candidate("all zeros", _changing(torch.zeros_like))
    if dtype == "float32":
        yield Candidate("all in bfloat16", dtype="bfloat16")


def _changing(change: Callable[[Tensor], Tensor]) -> Rewrite:
    """Changes the first floating-point result."""

    def rewrite(operator: Any, arguments: Arguments) -> Any:
        if operators.name_of(operator) in _PLUMBING:
            return NotImplemented
        copies = {
            name: x.clone() for name, x in arguments.items() if name == "self" and _is_float(x)
        }
        result = operator(**arguments | copies)
        parts = list(result) if isinstance(result, tuple | list) else [result]
        first = next((index for index, y in enumerate(parts) if _is_float(y)), None)
        if first is None:
            return NotImplemented
        parts[first] = torch.empty_like(parts[first]).copy_(change(parts[first]))
        return type(result)(parts) if isinstance(result, tuple | list) else parts[0]

    return rewrite


def _last_zeroed(y: Tensor) -> Tensor:
    return y.index_fill(-1, torch.tensor([-1]), 0)


def _dropped(operator: Any, arguments: Arguments) -> Any:
    x: Any = next(iter(arguments.values()), None)
    result = operator(**arguments | ({"self": x.clone()} if "self" in written_by(operator) else {}))
    y = result[0] if isinstance(result, tuple) else result
    if not (_is_float(x) and _is_float(y) and x.shape == y.shape):
        return NotImplemented
    return _changing(lambda _: x)(operator, arguments)


def _wrong_constant(operator: Any, arguments: Arguments) -> Any:
    names = [name for name, x in arguments.items() if type(x) is float and 0 < abs(x) < 1e4]
    if not names:
        return NotImplemented
    return operator(**arguments | {names[-1]: 1.01 * arguments[names[-1]]})


def _wrong_axis(operator: Any, arguments: Arguments) -> Any:
    x = arguments.get("self")
    if "softmax" not in operators.name_of(operator) or not _is_float(x) or x.ndim < 2:
        return NotImplemented
    return operator(**arguments | {"dim": (arguments["dim"] - 1) % x.ndim})


def _last_term_skipped(operator: Any, arguments: Arguments) -> Any:
    name = operators.name_of(operator)
    key = {"addmm": "mat1", "convolution": "input"}.get(name, "self")
    if name not in ("sum", "mean", "mm", "bmm", "addmm", "convolution"):
        return NotImplemented
    axis = 1 if name == "convolution" else (arguments.get("dim") or [-1])[-1]
    return operator(**arguments | {key: arguments[key].index_fill(axis, torch.tensor([-1]), 0)})


_FAULTS: dict[str, Rewrite] = {
    "a step dropped": _dropped,
    "a step 1% too large": _changing(lambda y: y * 1.01),
    "a step 10% too large": _changing(lambda y: y * 1.1),
    "a constant 1% off": _wrong_constant,
    "the wrong axis": _wrong_axis,
    "a last column zeroed": _changing(_last_zeroed),
    "a last term skipped": _last_term_skipped,
    "a sum kept in 16 bits": lambda *step: _summed_in(ml_dtypes.bfloat16, *step),
    "a step in bfloat16": _changing(Tensor.bfloat16),
}
_HARMLESS = {("a step in bfloat16", "bfloat16")}
_PLUMBING = {
    *("clone", "lift_fresh", "_unsafe_view", "detach", "set", "_local_scalar_dense"),
    *operators.CASTS,
    *operators.FILLS,
    *operators.ALLOCATIONS,
}
