"""opspec's layers as PyTorch modules. docs/guides/training.md lists their options."""

import math
from typing import Any, Generic, Self, TypeVar, Unpack

import torch
from torch import Tensor, nn

from opspec import MhaWeights
from opspec.plugin import (
    CompositionalOptions,
    CompositionalPlan,
    LayerRegistry,
    LinearPlan,
    MultiHeadOptions,
    MultiHeadPlan,
)
from opspec_torch import memory, private_api

__all__ = [
    "CompositionalAttention",
    "Linear",
    "MultiHeadAttention",
    "build_attention",
    "register_attention",
]

_Plan = TypeVar("_Plan", LinearPlan, MultiHeadPlan, CompositionalPlan)
_Device = torch.device | str | None

_REGISTRY = LayerRegistry()
register_attention, build_attention = _REGISTRY.register, _REGISTRY.build


class _Layer(private_api.FixedDtypeBuffers, Generic[_Plan]):
    def __init__(self, plan: _Plan, device: _Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.plan: _Plan = plan
        for name, parameter in plan.parameters().items():
            empty = torch.empty(parameter.shape, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(empty))
        for name, values in plan.state().items():
            self.register_buffer(name, torch.tensor(values, device=device))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters anew, and forget the fp8 scales."""
        for name, (_, kind, bound) in self.plan.parameters().items():
            if bound is not None:
                nn.init.uniform_(getattr(self, name), -bound, bound)
            elif kind == "weight":
                nn.init.xavier_uniform_(getattr(self, name))
            else:
                nn.init.constant_(getattr(self, name), kind == "gain")
        for name, values in self.plan.state().items():
            self.get_buffer(name).copy_(torch.from_numpy(values))

    def extra_repr(self) -> str:
        return self.plan.summary()


class Linear(_Layer[LinearPlan]):
    """`x @ weight + bias`, in fp8 under `opspec.fp8_autocast`. `weight` is (width, out_width)."""

    def __init__(
        self,
        width: int,
        out_width: int,
        *,
        use_bias: bool = True,
        device: _Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(LinearPlan(width, out_width, use_bias), device, dtype)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        bound = 1 / math.sqrt(self.plan.width)  # As `torch.nn.Linear` starts.
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        return self.plan.forward(self, self.training, x)


@register_attention("multi_head")
class MultiHeadAttention(_Layer[MultiHeadPlan]):
    """Self or cross attention, with the options of `opspec.plugin.MultiHeadPlan`."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        device: _Device = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[MultiHeadOptions],
    ) -> None:
        super().__init__(MultiHeadPlan.of(width=width, heads=heads, **options), device, dtype)

    def forward(self, x: Tensor, context: Tensor | None = None, **options: Any) -> Any:
        """Takes `attention_mask`, `padding_mask` and the options of `attention`. True keeps."""
        return self.plan.forward(self, self.training, x, context, **options)

    @classmethod
    def from_layer(cls, layer: nn.MultiheadAttention, **options: Any) -> Self:
        """A layer with a copy of the weights of PyTorch's, and its dropout, layout and mode."""
        if not isinstance(layer, nn.MultiheadAttention):
            raise TypeError(f"layer must be a torch.nn.MultiheadAttention, got {type(layer)}.")
        if layer.bias_k is not None or layer.add_zero_attn:
            raise ValueError(
                "layer has add_bias_kv or add_zero_attn, which add a key that opspec's layer "
                "lacks. Keep PyTorch's layer for it."
            )
        packed, output = layer.in_proj_weight, layer.out_proj
        separate = (layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight)
        matrices = (*(separate if packed is None else packed.chunk(3)), output.weight)
        biases = () if layer.in_proj_bias is None else (*layer.in_proj_bias.chunk(3), output.bias)
        weights = MhaWeights(*map(memory.to_numpy, (*(matrix.T for matrix in matrices), *biases)))
        options = {"dropout": layer.dropout, "batch_first": layer.batch_first, **options}
        plan, values = MultiHeadPlan.holding(weights, layer.num_heads, **options)
        made = cls(**vars(plan), device=output.weight.device, dtype=output.weight.dtype)
        made.load_state_dict({n: memory.from_numpy(v) for n, v in values.items()}, strict=False)
        return made.train(layer.training)


@register_attention("compositional")
class CompositionalAttention(_Layer[CompositionalPlan]):
    """Compositional attention, with the options of `opspec.plugin.CompositionalPlan`.

    `in_projection` is a module that replaces the maps of the query, the key and the value.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        in_projection: nn.Module | None = None,
        device: _Device = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[CompositionalOptions],
    ) -> None:
        plan = CompositionalPlan.around(in_projection, width=width, heads=heads, **options)
        super().__init__(plan, device, dtype)
        self.in_projection = in_projection

    def forward(
        self, query: Tensor, key: Tensor | None = None, value: Tensor | None = None, **options: Any
    ) -> Tensor:
        """Takes `attention_mask`, `padding_mask` and `seed`. True keeps."""
        return self.plan.forward(self, self.training, query, key, value, **options)
