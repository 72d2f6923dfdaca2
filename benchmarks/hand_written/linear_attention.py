"""Gated linear attention: the chunked algorithm against the recurrence that defines it."""

from collections.abc import Iterator
from functools import partial

import torch
from pair import Pair
from torch import Tensor
from torch.nn import functional as F

CHUNK = 8


def recurrent(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
    """`v` is (batch, length, values), and the others are (batch, length, keys)."""
    decay = F.logsigmoid(gate.float()).exp()
    state, outputs = torch.zeros(len(q), q.shape[-1], v.shape[-1]), []
    for q_t, k_t, v_t, decay_t in zip(
        *(x.float().unbind(1) for x in (q, k, v, decay)), strict=True
    ):
        state = decay_t[..., None] * state + k_t[..., None] * v_t[:, None]
        outputs.append((q_t[..., None] * state).sum(1))
    return torch.stack(outputs, 1).to(q.dtype)


def chunked(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, factorises: bool = False) -> Tensor:
    """With `factorises`, it divides the keys by their decay, which overflows if a gate closes."""
    logs = F.logsigmoid(gate.float())
    state, outputs = torch.zeros(len(q), q.shape[-1], v.shape[-1]), []
    for q_c, k_c, v_c, log in zip(
        *(x.float().split(CHUNK, 1) for x in (q, k, v, logs)), strict=True
    ):
        total = log.cumsum(1)
        is_past = torch.ones(log.shape[1], log.shape[1], dtype=torch.bool).tril()
        if factorises:
            scores = ((q_c * total.exp()) @ (k_c * (-total).exp()).mT).where(is_past, 0)
        else:
            between = (total[:, :, None] - total[:, None]).where(is_past[..., None], -torch.inf)
            scores = (q_c[:, :, None] * k_c[:, None] * between.exp()).sum(-1)
        outputs.append(scores @ v_c + (q_c * total.exp()) @ state)
        last = total[:, -1:]
        state = last.exp().mT * state + (k_c * (last - total).exp()).mT @ v_c
    return torch.cat(outputs, 1).to(q.dtype)


def pairs(dtype: str) -> Iterator[Pair]:
    q, k, gate = torch.randn(3, 2, 20, 6)
    args = (q, k, torch.randn(2, 20, 5), gate + 2)
    yield Pair("chunked", recurrent, chunked, args)
    yield Pair(
        "fault: keys divided by their decay", recurrent, partial(chunked, factorises=True), args
    )
