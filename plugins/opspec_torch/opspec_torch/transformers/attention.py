"""`attn_implementation="opspec"`."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, modeling_utils
from transformers.masking_utils import eager_mask, sdpa_mask

import opspec
from opspec_torch import modes, private_api
from opspec_torch.transformers.operands import beside

_attention = opspec.get("attention")

# Models hand every keyword argument down. These are for other parts, or are in the mask already.
_IGNORED = frozenset(
    {
        *("input_ids", "token_type_ids", "position_ids", "position_embeddings", "seq_idx"),
        *("cache", "past_key_values", "cache_position", "use_cache", "logits_to_keep"),
        *("encoder_hidden_states", "encoder_attention_mask", "interpolate_pos_encoding"),
        *("labels", "shift_labels", "num_items_in_batch", "ignore_index"),
        *("return_dict", "output_hidden_states", "output_router_logits"),
        *("max_length_q", "max_length_k", "deterministic"),
    }
)


def mask(*args: Any, config: Any = None, **options: Any) -> Tensor | None:
    """The mask of `sdpa` if the model supports it: boolean, or `None` if `is_causal` is enough."""
    if _has_own_attention(type(config).__module__):
        raise NotImplementedError(
            f"{config.model_type} models compute attention themselves, so opspec's cannot be "
            'swapped in. Load the model with attn_implementation="eager".'
        )
    if not declares_sdpa(config):
        if not _is_known(type(config).__module__):
            options["allow_is_bidirectional_skip"] = False
        return eager_mask(*args, config=config, **options)
    # Without a mask, `attention` cannot tell a static cache's first queries from the last few.
    if 1 < options.get("q_length", 1) < options.get("kv_length", 1):
        options["allow_is_causal_skip"] = False
    return sdpa_mask(*args, config=config, **options)


def declares_sdpa(part: Any) -> bool:
    """Whether the models of a config, or of a layer without one, set `is_causal` reliably.

    The others are written only for eager attention, where the mask alone decides what is seen.
    """
    return _declares_sdpa(type(part).__module__)


@modes.constant_when_traced
def _declares_sdpa(module: str) -> bool:
    return _is_known(module) and all(map(private_api.supports_sdpa, _model_classes(module)))


@modes.constant_when_traced
def _is_known(module: str) -> bool:
    """Whether a config's `modeling_` module can be found, and shows which attention it uses."""
    models = _model_classes(module)
    if _is_stock(module) or _takes_any_attention(module):
        return bool(models)
    # A user's subclass of a stock model has its attention elsewhere.
    parents = [parent.__module__ for model in models for parent in model.__mro__]
    return bool(models) and not any(map(_is_stock, parents))


@modes.constant_when_traced
def _has_own_attention(module: str) -> bool:
    return _is_known(module) and not _takes_any_attention(module)


def _takes_any_attention(module: str) -> bool:
    return hasattr(_modeling_module(module), "ALL_ATTENTION_FUNCTIONS")


def _is_stock(module: str) -> bool:
    return module.startswith("transformers.models.")


def _modeling_module(module: str) -> Any:
    return sys.modules.get(module.replace(".configuration_", ".modeling_"))


def _model_classes(module: str) -> tuple[Any, ...]:
    source = _modeling_module(module)
    return () if source is None or source is modeling_utils else _models_in(source)


@functools.cache
def _models_in(source: Any) -> tuple[Any, ...]:
    classes = [kind for kind in vars(source).values() if isinstance(kind, type)]
    own = [kind for kind in classes if kind.__module__ == source.__name__]
    return tuple(kind for kind in own if issubclass(kind, PreTrainedModel))


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name, given in others.items():
        if name not in _IGNORED and given is not None and given is not False:
            raise NotImplementedError(
                f"{type(module).__name__} passes {name} to attention, which opspec does not "
                'implement. Load the model with attn_implementation="eager".'
            )
    length, keys = query.shape[2], key.shape[2]
    options: dict[str, Any] = {"scale": scaling, "dropout": dropout, "softcap": softcap or None}
    if s_aux is not None:
        options["sinks"] = beside(query, s_aux)
    biases = [] if position_bias is None else [beside(query, position_bias)]
    if attention_mask is not None:  # It holds causality, windows, padding and packing.
        added = beside(query, attention_mask[..., :keys])
        if added.requires_grad:  # Some models add a learned bias to it, and a mask has no gradient.
            biases.append(added)
        else:
            options["mask"] = added
    else:
        options |= _without_mask(module, length, keys, is_causal, sliding_window)
    if biases:
        options["bias"] = functools.reduce(torch.add, biases)
    if cu_seq_lens_q is not None:
        options["segments"] = _segments(query, key, cu_seq_lens_q, cu_seq_lens_k)
    if len(query) != len(key):  # Such as learned queries, which every item shares.
        query = query.expand(len(key), -1, -1, -1)
    return _attention(query, key, value, **options).transpose(1, 2).contiguous(), None


def _without_mask(
    module: nn.Module, length: int, keys: int, is_causal: bool | None, window: int | None
) -> dict[str, Any]:
    """The `causal` and `window` options for a call without a mask. They must agree with `mask`."""
    if length == 1 and not window:  # One query follows its cache, and sees it all.
        return {}
    homes = [kind.__module__ for kind in type(module).__mro__]
    places = [type(getattr(module, "config", None)).__module__, *homes]
    known = [place for place in places if _is_known(place)]
    if known and not _declares_sdpa(known[0]):
        return {}
    if is_causal is None:  # `sdpa` takes a layer for causal unless it says otherwise.
        is_causal = getattr(module, "is_causal", bool(known) or not hasattr(module, "config"))
    if any(_is_stock(home) for home in homes):
        # Their windows are in the mask. Gemma 4 drops the first queries, which give no logits.
        corner = "top_left" if length >= keys else "bottom_right"
        return {"causal": corner} if is_causal and length > 1 else {}
    options: dict[str, Any] = {}
    if is_causal:  # Several queries fill a static cache from its start.
        options["causal"] = "top_left" if length > 1 else "bottom_right"
    if window:  # Theirs counts the query's own position.
        options["window"] = (window - 1, window - 1)
    return options


def _segments(
    query: Tensor, key: Tensor, starts: Tensor, key_starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Segment ids, from the offsets of the sequences that are packed into one row."""
    if len(query) != 1 or query.shape[2] != key.shape[2]:
        raise NotImplementedError(
            "opspec takes cu_seq_lens_q only for one packed row with no cache, got queries of "
            f"shape {tuple(query.shape)} and keys of shape {tuple(key.shape)}. Leave it out."
        )
    places = torch.arange(query.shape[2], device=query.device)
    query_ids, key_ids = (
        torch.bucketize(places, offsets.to(places), right=True)[None]
        for offsets in (starts, starts if key_starts is None else key_starts)
    )
    return query_ids, key_ids
