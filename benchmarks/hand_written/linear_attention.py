"""Gated linear attention: the chunked algorithm against the recurrence that defines it."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from .pair import Pair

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


def chunked(log_decays: Callable[[Tensor], Tensor], *inputs: Tensor) -> Tensor:
    """`log_decays` gives (batch, to, from, keys) for one chunk, with -inf where `to < from`."""
    q, k, v, gate = (x.float() for x in inputs)
    state, outputs = torch.zeros(len(q), q.shape[-1], v.shape[-1]), []
    chunks = (torch.split(x, CHUNK, 1) for x in (q, k, v, F.logsigmoid(gate)))
    for q_c, k_c, v_c, logs in zip(*chunks, strict=True):
        between, since_start = log_decays(logs).exp(), logs.cumsum(1).exp()
        scores = (q_c[:, :, None] * k_c[:, None] * between).sum(-1)
        outputs.append(scores @ v_c + (q_c * since_start) @ state)
        state = since_start[:, -1:].mT * state + (k_c * between[:, -1]).mT @ v_c
    return torch.cat(outputs, 1).to(inputs[0].dtype)


def _lower(logs: Tensor, diagonal: int = 0) -> Tensor:
    return torch.ones(logs.shape[1], logs.shape[1], dtype=torch.bool).tril(diagonal)[..., None]


def segment_sums(logs: Tensor) -> Tensor:
    return logs[:, :, None].where(_lower(logs, -1), 0).cumsum(1).where(_lower(logs), -torch.inf)


def differences(logs: Tensor) -> Tensor:
    """They cancel once a gate has closed."""
    total = logs.cumsum(1)
    return (total[:, :, None] - total[:, None]).where(_lower(logs), -torch.inf)


def sums_in_bfloat16(logs: Tensor) -> Tensor:
    return differences(logs.bfloat16()).float()


def pairs(dtype: str) -> Iterator[Pair]:
    q, k, gate = torch.randn(3, 2, 20, 6)
    args = (q, k, torch.randn(2, 20, 5), gate + 2)
    for name, log_decays in (
        ("chunked, by segment sums", segment_sums),
        ("chunked, by differences of sums", differences),
        ("fault: gates summed in bfloat16", sums_in_bfloat16),
    ):
        yield Pair(name, recurrent, partial(chunked, log_decays), args)
