"""The GGUF settings with which llama.cpp and offload both load a design. RoPE scaling is left out."""

from typing import Any

import gguf

from placement.spec import Rope
from runtime.families.design import DeltaLayers, Design, Experts, LatentSizes, Windows

_ADDERS = {bool: "add_bool", int: "add_uint32", float: "add_float32", str: "add_string", list: "add_array"}
_HEAD_SIZE_KEYS = ("attention.key_length", "attention.value_length", "rope.dimension_count")


def add_settings(writer: gguf.GGUFWriter, settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        getattr(writer, _ADDERS[type(value)])(f"{writer.arch}.{key}", value)


def design_settings(design: Design, architecture: str) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "block_count": design.layers,
        "context_length": design.trained_context,
        "embedding_length": design.hidden_size,
        "feed_forward_length": list(design.feed_forward_sizes) or design.feed_forward_size,
        "attention.head_count": design.heads,
        "attention.head_count_kv": design.kv_heads,
        "attention.key_length": design.head_size,
        "attention.value_length": design.head_size,
        "attention.layer_norm_rms_epsilon": design.norm_epsilon,
        "rope.dimension_count": 2 * len(design.rope.frequencies),
        "rope.freq_base": _base(design.rope),
    }
    if design.logit_cap:
        settings["final_logit_softcapping"] = design.logit_cap
    if experts := design.experts:
        settings |= {"expert_count": experts.count, "expert_used_count": experts.used}
        settings["expert_feed_forward_length"] = experts.size
        if experts.shared_weighted:
            settings["expert_shared_feed_forward_length"] = experts.shared_size
    if design.windows and architecture != "llama":
        settings["attention.sliding_window"] = design.windows.size
    if design.windows and architecture == "gemma4":
        settings |= _gemma4(design, design.windows)
    if design.delta:
        settings |= _delta(design.delta, len(design.rope.frequencies))
    if design.latent and design.experts:
        settings |= _latent(design.latent, design.head_size, design.experts)
    return settings


def _base(rope: Rope) -> float:
    return (rope.frequencies[1] / rope.frequencies[0]) ** -len(rope.frequencies)


def _gemma4(design: Design, windows: Windows) -> dict[str, Any]:
    return {
        **{f"{key}_swa": windows.head_size for key in _HEAD_SIZE_KEYS},
        "attention.sliding_window_pattern": list(windows.sliding),
        "attention.head_count_kv": [windows.kv_heads if it else design.kv_heads for it in windows.sliding],
        "attention.shared_kv_layers": design.shared_kv_layers,
        "embedding_length_per_layer_input": design.layer_embedding_size,
    }


def _delta(delta: DeltaLayers, pairs: int) -> dict[str, Any]:
    return {
        "attention.recurrent_layers": list(delta.recurrent),
        "rope.dimension_sections": [*((pairs + extra) // 3 for extra in (2, 1, 0)), 0],
        "ssm.conv_kernel": delta.taps,
        "ssm.state_size": delta.key_size,
        "ssm.group_count": delta.key_heads,
        "ssm.time_step_rank": delta.heads,
        "ssm.inner_size": delta.heads * delta.value_size,
    }


def _latent(sizes: LatentSizes, rotated: int, experts: Experts) -> dict[str, Any]:
    return {
        "attention.head_count_kv": 1,
        "attention.key_length": sizes.latent + rotated,
        "attention.value_length": sizes.latent,
        "attention.key_length_mla": sizes.unrotated + rotated,
        "attention.value_length_mla": sizes.value,
        "attention.q_lora_rank": sizes.query,
        "attention.kv_lora_rank": sizes.latent,
        "leading_dense_block_count": len(experts.dense_layers),
        "expert_shared_count": experts.shared_size // experts.size,
        "expert_weights_scale": experts.scale,
        "expert_weights_norm": experts.normalized,
        "expert_gating_func": 2 if experts.sigmoid else 1,
        "expert_group_count": experts.groups,
        "expert_group_used_count": experts.groups_used,
    }
