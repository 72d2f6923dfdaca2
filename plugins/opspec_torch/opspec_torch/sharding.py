"""DTensors, for the operators whose masks and dropout bits PyTorch cannot shard."""

import functools
import math
import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opspec import Kernel
from opspec_torch.native import NATIVE
from opspec_torch.private_api import tree_leaves, tree_map_only

_OPERATORS = (
    *("attention", "mha", "compositional_attention", "dropout"),
    *("quantize_blocks", "block_scaled_linear"),
    *("causal_conv1d", "selective_scan", "gated_delta_rule"),
    *("paged_attention", "latent_attention"),
    *("route", "grouped_linear"),
)


def with_dtensor_support(kernel: Kernel) -> Kernel:
    """`kernel`, run by each rank on ordinary tensors if its data is a DTensor."""
    if kernel.op not in _OPERATORS:
        return kernel
    op, function, is_native = kernel.op, kernel.function, kernel.name == NATIVE

    @functools.wraps(function)
    def run(*args: Any, **options: Any) -> Any:
        if type(args[0]) is Tensor or not _is_distributed(args[0]):
            return function(*args, **options)
        drops = options.get("dropout", options.get("rate", 0)) > 0
        if is_native and (drops or op == "dropout"):  # PyTorch draws these bits, shard by shard.
            return function(*args, **options)
        if drops and options["seed"] is None:
            options["seed"] = _shared_seed(args[0])
        has_arrays = any(isinstance(leaf, Tensor) for leaf in tree_leaves(options))
        splits = op == "attention" and not drops and not has_arrays
        return _run_locally(function, args, options, splits)

    return replace(kernel, function=run)


def _is_distributed(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # It is slow to import.
    return module is not None and isinstance(tensor, module.DTensor)


def _shared_seed(like: Any) -> Tensor:
    """Rank 0's seed, so that every rank draws the same dropout mask."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(torch.randint(2**62, (), device=like.device), like.device_mesh)


def _run_locally(
    function: Any, args: tuple[Any, ...], options: dict[str, Any], splits: bool
) -> Any:
    """Run on each rank's shard of the batch or heads if `splits`, else on replicated tensors."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh, given = args[0].device_mesh, args[0].placements

    def is_even(place: Any) -> bool:
        parts = math.prod(mesh.size(axis) for axis, other in enumerate(given) if other == place)
        return all(isinstance(x, DTensor) and x.shape[place.dim] % parts == 0 for x in args)

    shards = [place if type(place) is Shard else None for place in given]
    places = [s if s and splits and s.dim < 2 and is_even(s) else Replicate() for s in shards]

    def spread(y: Tensor) -> Tensor:
        wanted = [s if s and s.dim < y.ndim else Replicate() for s in shards]
        return DTensor.from_local(y, mesh, places).redistribute(mesh, wanted)

    local, local_options = tree_map_only(
        DTensor, lambda x: x.redistribute(mesh, places).to_local(), (args, options)
    )
    return tree_map_only(Tensor, spread, function(*local, **local_options))
