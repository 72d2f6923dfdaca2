"""flash-linear-attention's kernels, which opspec does not depend on: install `fla-core`.

    opspec conform benchmarks/oracles/recurrences.py:chunked --interpret --level quick

Its Triton kernels were not written with the suite, so they test the allowances for chunks.
"""

from importlib import import_module

from torch import Tensor

from opspec_conformance import declare

Results = tuple[Tensor, Tensor]


@declare(op="gated_delta_rule", fixed={"decays": "row"}, leaves_open=["empty"], gradients=False)
def naive_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    scale: float | None = None,
) -> Results:
    function = import_module("fla.ops.kda.naive").naive_recurrent_kda
    return function(q, k, v, log_decay, beta, scale, state, output_final_state=True)


@declare(op="gated_delta_rule", fixed={"decays": "head"}, leaves_open=["empty"])
def chunked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    scale: float | None = None,
    normalize: bool = False,
) -> Results:
    function = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": normalize}
    return function(q, k, v, log_decay, beta, scale=scale, initial_state=state, **options)
