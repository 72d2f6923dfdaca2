"""What the cases of `selective_scan` and `gated_delta_rule` share, and their two algorithms.

Both compute, for each head, with a (K, V) state and with u = v where there is no `beta`:

    S = exp(log_decay) * S;  u = beta * (v - k @ S);  S = S + outer(k, u);  y = q @ S
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opspec import Contract
from opspec._base.formats import computing_dtype
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, around, size
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.kernel import Fault
from opspec_conformance._tolerances.formats import Values

BATCH = size(2, 1, 3, alone=(0,), longest=0)
LENGTH = size(13, 1, 2, 33, 70, alone=(0, 16, 17, *around(64), 128, 129), longest=2**8)
GROUPS = size(2, 1, 3, longest=0)
RATIO = size(1, 2, alone=(3,), longest=0)
"""How many heads each group serves."""
LONG: Choice = {"batch": 1, "length": 4096, "state": "normal", "gradients": "off"}


def cost(c: Choice, heads: int, depth: int, width: int) -> int:
    length = c["length"]
    steps = length * (min(length, 64) + depth + width)
    return c["batch"] * heads * (steps + (length // 64 + 1) * depth * width)


def first_state(c: Choice, draw: Draw, shape: tuple[int, ...]) -> Values | None:
    return c["state"] and draw.stored(draw.normal(shape), computing_dtype(draw.dtype))


class Steps(NamedTuple):
    """Each but the state is (batch, length, heads, width). `log_decay` has a width of 1 or K."""

    q: Values
    k: Values
    v: Values
    log_decay: Values
    beta: Values | None
    state: Values

    def cut(self, count: int) -> Iterator[tuple[Any, ...]]:
        """Pieces of `count` steps, as (batch, heads, count, width), without the state."""
        arrays = [None if x is None else x.swapaxes(1, 2) for x in self[:-1]]
        for start in range(0, self.q.shape[1], count):
            yield tuple(None if x is None else x[:, :, start : start + count] for x in arrays)

    def joined(self, pieces: list[Values], like: Values) -> Values:
        return np.concatenate(pieces, axis=2).swapaxes(1, 2) if pieces else np.zeros_like(like)


def steps_of(q: Values, k: Values, v: Values, log_decay: Values, beta: Any, state: Any) -> Steps:
    """With a head of `q` and `k` for each of `v`, and a state."""
    batch, _, heads, width = v.shape
    q, k = (np.repeat(x, heads // x.shape[2], axis=2) for x in (q, k))
    zeros = np.zeros((batch, heads, k.shape[3], width), v.dtype)
    return Steps(q, k, v, log_decay, beta, zeros if state is None else state)


def of_groups(gradient: Values, like: Values) -> Values:
    ratio = gradient.shape[2] // like.shape[2]
    return gradient.reshape(*like.shape[:3], ratio, like.shape[3]).sum(axis=3)


Algorithm = Callable[[Any, Steps], tuple[Values, Values]]


def step_by_step(xp: Any, s: Steps, mistake: str = "") -> tuple[Values, Values]:
    """As a decoding kernel does it."""
    state, outputs = s.state.copy(), []
    for q, k, v, log_decay, beta in s.cut(1):
        decay = np.exp(log_decay.mT)
        decayed = state * (xp.narrow(decay) if mistake == "narrow-decay" else decay)
        known = state if mistake == "late-decay" else decayed
        written = k.mT * (v if beta is None else beta * (v - k @ known))
        state = decayed + (written * decay if mistake == "input-decayed" else written)
        outputs.append(q @ (decayed if mistake == "early-output" else state))
        state = xp.narrow(state) if mistake == "narrow-state" else state
    return s.joined(outputs, s.v), state


def back_through_steps(s: Steps, dy: Values, dlast: Values | None) -> Steps:
    """The gradients, from every step's state."""
    state, tape = s.state, []
    for q, k, v, log_decay, beta in s.cut(1):
        decayed = state * np.exp(log_decay.mT)
        miss = v if beta is None else v - k @ decayed
        state = decayed + k.mT * (miss if beta is None else beta * miss)
        tape.append((q, k, log_decay, beta, decayed, miss, state))
    dstate, found = np.zeros_like(state) if dlast is None else dlast, []
    for step, (q, k, log_decay, beta, decayed, miss, state) in reversed(list(enumerate(tape))):
        dout = dy[:, step, :, None]
        dstate = dstate + q.mT * dout
        du = k @ dstate
        dv, dk = du, miss @ dstate.mT
        if beta is not None:
            dv = beta * du
            dk, dstate = beta * dk - dv @ decayed.mT, dstate - k.mT * dv
        dlog = np.sum(dstate * decayed, axis=-1)[:, :, None]
        dlog = dlog.sum(-1, keepdims=True) if log_decay.shape[-1] == 1 else dlog
        found.append((dout @ state.mT, dk, dv, dlog, np.sum(du * miss, -1, keepdims=True)))
        dstate = dstate * np.exp(log_decay.mT)
    likes = s.q, s.k, s.v, s.log_decay, s.v[..., :1]
    dq, dk, dv, dlog, dbeta = (
        s.joined([each[n] for each in found[::-1]], like) for n, like in enumerate(likes)
    )
    return Steps(dq, dk, dv, dlog, dbeta, dstate)


def in_chunks(xp: Any, s: Steps, count: int, mistake: str = "") -> tuple[Values, Values]:
    """As a training kernel does it: decays from running sums, and 16-bit operands throughout."""
    narrow, state, outputs = xp.narrow, s.state.copy(), []
    for q, k, v, log_decay, beta in s.cut(count):
        sums = np.cumsum(log_decay, axis=2)
        is_seen = np.tri(sums.shape[2], dtype=bool)[..., None]
        decays = np.exp(np.where(is_seen, sums[:, :, :, None] - sums[:, :, None], -np.inf))
        if mistake == "quotient":
            decays = np.where(is_seen, np.exp(sums[:, :, :, None]) * np.exp(-sums[:, :, None]), 0)
        operand, u = narrow(state), narrow(v)
        if beta is not None:
            inverse = narrow(_by_substitution(beta * _pairs(k, k, decays)))
            recall = narrow(inverse @ narrow(k * beta * np.exp(sums)))
            u = narrow(narrow(inverse @ narrow(beta * v)) - recall @ operand)
        outputs.append(narrow(q * np.exp(sums)) @ operand + narrow(_pairs(q, k, decays)) @ u)
        whole = sums[:, :, -1:]
        state = state if mistake == "undecayed" else state * np.exp(whole.mT)
        state = state + narrow(k * np.exp(whole - sums)).mT @ u
    return s.joined(outputs, s.v), state


def _pairs(x: Values, k: Values, decays: Values) -> Values:
    if decays.shape[-1] == 1:
        return x @ k.mT * decays[..., 0]
    return np.einsum("bhin,bhjn,bhijn->bhij", x, k, decays)


def _by_substitution(system: Values) -> Values:
    inverse = np.zeros_like(system) + np.eye(system.shape[-1], dtype=system.dtype)
    for row in range(1, system.shape[-1]):
        inverse[..., row, None, :] -= system[..., row, None, :row] @ inverse[..., :row, :]
    return inverse


def shared_faults(
    contract: Contract,
    forward: Callable[[Algorithm], Callable[..., Any]],
    options: list[str],
    grouped: tuple[str, str],
    axes: tuple[str, str],
) -> Iterator[Fault]:
    """`forward` makes an algorithm the operator. `grouped` arguments serve several heads each."""

    def stepping(mistake: str) -> Callable[..., Any]:
        return forward(lambda xp, s: step_by_step(xp, s, mistake))

    def undecayed(count: int) -> Fault:
        return Fault(
            "decay-lost:between-chunks",
            "The state is carried from chunk to chunk without the chunk's decay.",
            forward=forward(lambda xp, s: in_chunks(xp, s, count, "undecayed")),
        )

    def transposed(xp: Any, state: Values | None, **a: Any) -> tuple[Values, Values]:
        is_square = state is not None and state.shape[2] == state.shape[3]
        y, last = contract.reference(xp, **a, state=state.mT if is_square else state)  # type: ignore[union-attr]
        return y, last.mT if last.shape[2] == last.shape[3] else last

    def interleaved(xp: Any, **a: Any) -> Any:
        heads = a["v" if "v" in a else "x"].shape[2]
        order = np.arange(heads) % a[grouped[0]].shape[2]
        return contract.reference(xp, **a | {name: a[name][:, :, order] for name in grouped})

    general = faults.general_faults(contract, ["state", *options])
    yield from faults.without(general, "nan-swallowed", "nan-swallowed:zeros")
    yield from faults.REDUCTION_FAULTS
    yield Fault(
        "state-transposed",
        f"The state is taken as ({axes[1]}, {axes[0]}). It is ({axes[0]}, {axes[1]}).",
        forward=transposed,
        is_convention=True,
    )
    yield Fault(
        "heads-interleaved",
        f"Head h reads head h % groups of `{grouped[0]}` and `{grouped[1]}`, and not h // ratio.",
        forward=interleaved,
        is_convention=True,
    )
    yield Fault(
        "narrow-state",
        "The state is rounded to 16 bits at each step, so small changes are lost. Keep it in "
        "float32.",
        forward=stepping("narrow-state"),
        is_convention=True,
    )
    yield Fault(
        "decay-lost:rounded",
        "Each step's decay is rounded to 16 bits, where a weak one becomes 1. Keep it in float32.",
        forward=stepping("narrow-decay"),
    )
    yield Fault(
        "decay-lost:ignored",
        "The state never decays. Multiply it by each step's decay.",
        forward=forward(lambda xp, s: in_chunks(xp, s._replace(log_decay=0 * s.log_decay), 64)),
    )
    yield replace(undecayed(64), siblings=tuple(map(undecayed, (16, 32, 128, 256))))
    yield Fault(
        "decay-overflow",
        "A decay is exp(sum[i]) * exp(-sum[j]), which overflows. Subtract before the exponential.",
        forward=forward(lambda xp, s: in_chunks(xp, s, 64, "quotient")),
    )
    yield Fault(
        "step-order:input-decayed",
        "The decay comes after the step's own input is added. It comes before.",
        forward=stepping("input-decayed"),
    )
    yield Fault(
        "step-order:output-early",
        "The output is read before the step's own input is added. It is read after.",
        forward=stepping("early-output"),
    )
    yield Fault(
        "backward-term-wrong:last-state",
        "The gradient that arrives through the last state is dropped.",
        cotangents=lambda c: c | {"state": None},
    )
