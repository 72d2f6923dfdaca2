"""Every architecture of the installed transformers, built tiny, on opspec and against stock.

    python benchmarks/architectures.py [--jobs N] [MODEL_TYPE ...]

Each is patched, loaded with opspec's attention, and verified with and without padding. Exits with
1 if any is wrong, or raises anything but a refusal.
"""

import argparse
import inspect
import multiprocessing
import sys
import warnings
from collections import Counter
from typing import Any

import torch
import transformers
from pebble import ProcessPool
from transformers import AutoConfig, AutoModel
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from opspec_torch.transformers import patch, register, verify

# Configs have many names for each size.
_SIZES = {
    64: "hidden_size d_model n_embd embed_dim dim embedding_size hidden_dim projection_dim",
    48: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size",
    16: "head_dim d_kv v_head_dim kv_lora_rank q_lora_rank",
    8: "qk_rope_head_dim qk_nope_head_dim",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers num_encoder_layers depth num_experts_per_tok",
    1: "n_group topk_group first_k_dense_replace",
    5: "sliding_window",
}
_TINY = {name: size for size, names in _SIZES.items() for name in names.split()}
_MOST_PARAMETERS = 4 * 10**7
_LENGTH = 12
_SECONDS = 90


def shrink(config: Any) -> None:
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value)
        elif name in _TINY and type(value) is int and value > _TINY[name]:
            setattr(config, name, _TINY[name])
        elif name.endswith("layer_types") and isinstance(value, list) and len(value) == layers:
            setattr(config, name, [value[0], next((v for v in value if v != value[0]), value[0])])
        elif name == "image_size" and type(value) is int:
            patch_size = getattr(config, "patch_size", None)
            if type(patch_size) is int and not hasattr(config, "depths"):
                config.image_size = 4 * patch_size


def tiny(model_type: str) -> Any:
    config = AutoConfig.for_model(model_type)
    shrink(config)
    with torch.device("meta"):
        if AutoModel.from_config(config).num_parameters() > _MOST_PARAMETERS:
            raise MemoryError("it stays large")
    return config


def calls(model: Any) -> list[dict[str, Any]]:
    """A plain call and, if the model takes a mask, one padded on each side."""
    takes, config = inspect.signature(model.forward).parameters, model.config
    ids = torch.randint(3, 30, (2, _LENGTH))
    inputs: dict[str, Any] = {"input_ids": ids} if "input_ids" in takes else {}
    is_dual = hasattr(model, "text_model") and hasattr(model, "vision_model")
    if "pixel_values" in takes and (is_dual or not inputs):
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", 64)
        sides = (size, size) if isinstance(size, int) else size
        inputs["pixel_values"] = torch.randn(2, getattr(vision, "num_channels", 3), *sides)
    elif "input_values" in takes and not inputs:
        inputs["input_values"] = torch.randn(2, 4000)
    elif "input_features" in takes and not inputs:
        frames = 2 * getattr(config, "max_source_positions", 32)
        inputs["input_features"] = torch.randn(2, config.num_mel_bins, frames)
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = ids[:, :7]
    if "attention_mask" not in takes or "input_ids" not in inputs:
        return [inputs]
    mask = (torch.arange(_LENGTH) >= torch.tensor([[0], [4]])).long()
    return [inputs, *(inputs | {"attention_mask": side} for side in (mask, mask.flip(1)))]


def outcome(model_type: str) -> tuple[str, str]:
    """One of "matches", "refused", "not built", "raised" and "wrong", with the reason."""
    register()
    torch.manual_seed(0)
    try:
        config = tiny(model_type)
        stock = AutoModel.from_config(config, attn_implementation="eager").eval()
        inputs = calls(stock)
        for call in inputs:
            stock(**call)
    except Exception as error:
        return "not built", repr(error)
    try:
        model = AutoModel.from_config(config, attn_implementation="opspec")
    except (KeyError, ValueError, NotImplementedError) as error:  # transformers' own refusals.
        return "refused" if "opspec" in str(error) else "raised", repr(error)
    with torch.no_grad():  # Initial weights are so small, or zero, that mistakes would hardly show.
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter += torch.randn_like(parameter) / 10
    try:
        patch(model)
        for call in inputs:
            if not (verdict := verify(model, call)):
                return "wrong", f"with {', '.join(call)}: {verdict}"
    except Exception as error:
        is_refusal = isinstance(error, NotImplementedError) and "opspec" in str(error)
        return "refused" if is_refusal else "raised", repr(error)
    return "matches", ""


def quieten() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*", default=list(MODEL_MAPPING_NAMES))
    parser.add_argument("--jobs", type=int, default=1)
    arguments, counts = parser.parse_args(), Counter[str]()
    spawn: Any = multiprocessing.get_context("spawn")
    with ProcessPool(arguments.jobs, initializer=quieten, context=spawn) as pool:
        futures = {t: pool.schedule(outcome, [t], timeout=_SECONDS) for t in arguments.model_types}
        for model_type, future in futures.items():
            lost = future.exception()
            status, reason = ("lost", repr(lost)) if lost else future.result()
            counts[status] += 1
            print(f"{status:<10}{model_type:<32}{' '.join(reason.split())[:300]}", flush=True)
    print(", ".join(f"{count} {status}" for status, count in counts.most_common()))
    sys.exit(bool(counts["wrong"] or counts["raised"]))


if __name__ == "__main__":
    main()
