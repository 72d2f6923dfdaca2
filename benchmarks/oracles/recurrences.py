"""The delta rule with a decay for each row against Kimi's, in `fla-core`, which must be installed.

python -m benchmarks.oracles.recurrences
"""

import torch
from fla.ops.kda.naive import naive_recurrent_kda

import opspec

from . import relative_error


def main() -> None:
    torch.manual_seed(0)
    q, k, log_decay = torch.randn(3, 2, 150, 4, 16)
    v, beta, state = torch.randn(2, 150, 4, 24), torch.rand(2, 150, 4), torch.randn(2, 4, 16, 24)
    arrays = [q, k / k.norm(dim=-1, keepdim=True), v, -log_decay.abs() / 10, beta]
    leaves = [x.clone().requires_grad_() for x in (*arrays, state)]
    ours = opspec.get("gated_delta_rule")(*leaves[:5], state=leaves[5])
    theirs = naive_recurrent_kda(*leaves[:5], initial_state=leaves[5], output_final_state=True)
    cotangents = [torch.randn_like(x) for x in ours]
    gradients = (torch.autograd.grad(each, leaves, cotangents) for each in (ours, theirs))
    with torch.no_grad():
        print("Results:", *map(relative_error, ours, theirs))
        print("Gradients:", *map(relative_error, *gradients))


if __name__ == "__main__":
    main()
