"""Shrinking a config by the names of its fields.

Fields depend on each other in ways that only the model knows, so there are several recipes. Each
keeps more of those ties than the one before, and the caller takes the first that runs.
"""

import copy
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

# A field is of the first kind whose pattern matches the whole of its name.
_KINDS = {
    "fixed": r".*(feat(ure)?_(size|dim)|input_dim|mel).*|.*(_id|_index|kernel_size)",
    "vocabulary": r"(?!type_).*vocab_size.*|ngram_vocab_size_base",
    "chosen experts": r"(num_)?experts_per_tok(en)?|moe_top_?k|top_k_experts|moe_k",
    "experts": r"(moe_|zero_)?(num|n)_(local_|routed_)?experts|zero_expert_num",
    "single": r"n_group|topk_group|first_k_dense_replace|num_expert_group|n_shared_experts",
    "window": r"sliding_window(_size)?|attention_chunk_size|local_attention",
    "queries": r"num_queries|resampler_n_latents|num_query_tokens|two_stage_num_proposals"
    r"|prediction_length|mm_tokens_per_image",
    "scan": r"(mamba_)?chunk_size|mamba_d_state|(ssm_)?state_size",
    "frames": r"max_source_positions",
    "inner": r".*(intermediate_(size|dim)|ffn_(dim|hidden_size)|feed_?forward(_dim|_size)?).*"
    r"|d_?ff|dim_ff|[nd]_inner|mlp_dim|.*_linear_units",
    "head width": r".*(head_dim|dim_head|d_head|headdim|head_size)|d_kv|kv_channels|rotary_dim",
    "heads": r"(.*_)?(n_head|heads)",
    "layers": r"(.*_)?(n_layer|layers|depths?|num_blocks)|num_layers_per_stack|num_block_repeats",
    "width": r".*(hidden_sizes?|_dims?|_dimension|channels|lora_rank|_embed_size|embedding_size)"
    r"|d_model|n_embd|dim|d_latents|num_filters|projection_size|lru_width|.*channel_list"
    r"|embed_dim_per_stage|hidden_size_\w+|.*_encoder_width|entity_emb_size|\w+_feature_size"
    r"|upsample_groups",
}
_MOST = {
    "vocabulary": 1024,
    "chosen experts": 2,
    "experts": 4,
    "single": 1,
    "window": 5,
    "queries": 6,
    "scan": 16,
    "frames": 100,
    "inner": 48,
}
_TINY = {"width": 64, "heads": 4, "head width": 16}
_STAND_INS = {
    **dict.fromkeys(["image_token_id", "image_token_index", "video_token_index"], 31),
    "pad_token_id": 0,
    "attn_layer_indices": [1],
}
_WIDTH_NAMES = "hidden_size", "d_model", "embed_dim"

Resize = Callable[[str, int], int]


def candidates(model_type: str) -> Iterator[Any]:
    """Yield ever more cautious shrinkings of the default config, each once."""
    seen: list[object] = []
    default = AutoConfig.for_model(model_type)
    _replace_timm(default)
    for (recipe, is_shallow), base in itertools.product(_RECIPES, (default, _filled(default))):
        config = copy.deepcopy(base)
        resize = recipe(config)
        for part in parts(config):
            if is_shallow:
                _cut_layers(part)
            _cut_sizes(part, resize)
            _fit_rotary_sections(part, is_wanted=base is not default)
        _renumber_tokens(config)
        if (fields := [_own_fields(part) for part in parts(config)]) not in seen:
            seen.append(fields)
            yield config


def _tiny(config: Any) -> Resize:
    """All widths become one, which keeps equal ones equal."""
    return lambda kind, size: min(size, _TINY[kind])


def _two_heads(config: Any) -> Resize:
    """Heads keep their width, on which rotary sections and latent attention depend."""
    widths: dict[int, int] = {}
    for part in parts(config):
        width = next(filter(None, (_read(part, name) for name in _WIDTH_NAMES)), None)
        heads = _read(part, "num_attention_heads") or _read(part, "num_heads")
        if type(width) is int and type(heads) is int and heads > 2:
            widths.setdefault(width, 2 * (width // heads if width % heads == 0 else 64))
    return lambda kind, size: (
        min(size, 2) if kind == "heads" else widths.get(size, size) if kind == "width" else size
    )


def _divided(factor: int) -> Callable[[Any], Resize]:
    """Widths keep their ratios, as the stages of a pyramid must."""

    def resize(kind: str, size: int) -> int:
        return size // factor if kind != "heads" and size >= 16 and size % factor == 0 else size

    return lambda config: resize


# Each with whether it also cuts the layers, whose kinds may follow a rule that no list shows.
_RECIPES = [
    *((recipe, True) for recipe in (_tiny, _two_heads, _divided(4))),
    *((recipe, False) for recipe in (_tiny, _divided(4))),
    *((_divided(1), is_shallow) for is_shallow in (True, False)),
]


@functools.cache
def _kind(name: str) -> str | None:
    return next((kind for kind, names in _KINDS.items() if re.fullmatch(names, name)), None)


def _read(config: Any, name: str) -> Any:
    with suppress(AttributeError, RuntimeError):  # A field that varies by layer raises.
        return getattr(config, name)
    return None


def parts(config: Any) -> list[Any]:
    """Return `config` and all the configs inside it."""
    children = [value for value in vars(config).values() if isinstance(value, PreTrainedConfig)]
    return [config, *{id(part): part for child in children for part in parts(child)}.values()]


def _own_fields(config: Any) -> str:
    return repr({n: v for n, v in vars(config).items() if not isinstance(v, PreTrainedConfig)})


def _are_sizes(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(type(x) is int for x in value)


def _replace_timm(config: Any) -> None:
    """A backbone may be any, so one of transformers' own saves a dependency."""
    for part in parts(config):
        backbone = vars(part).get("backbone_config")
        if backbone is not None and backbone.model_type == "timm_backbone":
            stages = [min(index, 4) for index in backbone.out_indices]
            part.backbone_config = AutoConfig.for_model("resnet", out_indices=stages)


def _filled(default: Any) -> Any:
    """Some defaults leave out a size that the model needs, or a whole tower."""
    config = copy.deepcopy(default)
    if "prediction_length" in _blanks(config):  # The other lengths of a series derive from it.
        config = AutoConfig.for_model(config.model_type, **_blanks(config))
    for name, kind in config.sub_configs.items():
        if _read(config, name) is None and kind is not AutoConfig:
            with suppress(Exception):
                setattr(config, name, kind())
    for part in parts(config):
        vars(part).update(_blanks(part))
    return config


def _blanks(config: Any) -> dict[str, Any]:
    width, heads = _read(config, "hidden_size"), _read(config, "num_attention_heads")
    sizes = dict(_MOST)
    if type(width) is int and type(heads) is int:
        sizes |= {"heads": heads, "head width": width // heads}
    kinds = {name: _kind(name) for name, value in vars(config).items() if value is None}
    blanks: dict[str, Any] = {name: sizes[kind] for name, kind in kinds.items() if kind in sizes}
    if "layer_types" in kinds and (layers := _read(config, "num_hidden_layers")):
        blanks["layer_types"] = ["full_attention"] * layers
    return blanks | {name: copy.copy(value) for name, value in _STAND_INS.items() if name in kinds}


def _fit_rotary_sections(config: Any, *, is_wanted: bool) -> None:
    """Time, height and width share out a head's frequencies. The default is for a wide head."""
    rope = vars(config).get("rope_parameters")
    width, heads = _read(config, "hidden_size"), _read(config, "num_attention_heads")
    if not (isinstance(rope, dict) and "rope_theta" in rope and type(width) is type(heads) is int):
        return
    if is_wanted or "mrope_section" in rope:
        head = _read(config, "head_dim") or width // heads
        count = int(head * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [count - 2 * (count // 3), count // 3, count // 3]


def _cut_layers(config: Any) -> None:
    """Keep the first two layers, or else the first of each kind."""
    fields, count = vars(config), _read(config, "num_hidden_layers")
    by_layer = {
        name: value
        for name, value in fields.items()
        if isinstance(value, list | tuple) and len(value) == count and "depths" not in fields
    }
    kinds = [value for value in by_layer.values() if isinstance(value[0], str)]
    kept = sorted({value.index(kind) for value in kinds for kind in value})
    kept = kept if len(kept) > 1 else [0, 1]
    if fields.get("num_kv_shared_layers"):  # Each reuses the keys of an earlier one of its kind.
        fields["num_kv_shared_layers"], kept = len(kept), kept * 2
    for name, value in list(fields.items()):
        if name in by_layer and count > len(kept):
            fields[name] = type(value)(value[layer] for layer in kept)
        elif _kind(name) == "layers" and type(value) is int:
            fields[name] = min(value, len(kept) if value == count else 2)
        elif _are_sizes(value) and re.fullmatch(r"depths|.*num_blocks|.*_repeats", name):
            fields[name] = type(value)(min(depth, 2) for depth in value)
        elif _are_sizes(value) and re.fullmatch(r"[a-z].*_(indexes|idxs)", name):
            fields[name] = type(value)([len(kept) - 1])


def _cut_sizes(config: Any, resize: Resize) -> None:
    def cut(kind: str, size: int) -> int:
        return min(size, _MOST[kind]) if kind in _MOST else resize(kind, size)

    fields = vars(config)
    for name, value in list(fields.items()):
        if (kind := _kind(name)) not in _MOST | _TINY:
            continue
        if type(value) is int:
            fields[name] = cut(kind, value)
        elif _are_sizes(value):
            fields[name] = type(value)(cut(kind, size) for size in value)
    side, patch = fields.get("image_size"), fields.get("patch_size")
    if _are_sizes(fields.get("tubelet_size")):
        patch = fields["tubelet_size"][-1]
    if type(side) is int and type(patch) is int and "depths" not in fields:
        fields["image_size"] = min(side, 4 * patch)
        if "image_embedding_size" in fields:
            fields["image_embedding_size"] = fields["image_size"] // patch


def _renumber_tokens(config: Any) -> None:
    """Special tokens move into the smaller vocabulary, and stay distinct."""
    size, numbers = _MOST["vocabulary"], dict[int, int]()

    def renumber(token: int) -> int:
        return token if token < size else numbers.setdefault(token, size - 1 - len(numbers))

    for part in parts(config):
        for name, value in list(vars(part).items()):
            if re.search(r"(_id|token_ids|token_index)$", name):
                if type(value) is int:
                    vars(part)[name] = renumber(value)
                elif _are_sizes(value):
                    vars(part)[name] = [renumber(token) for token in value]
