"""Phi-3 and Phi-4: Llama with fused projections, and LongRoPE in the long-context models."""

from dataclasses import replace

from runtime.families.config_design import config_design, config_head_size, with_one_window
from runtime.families.design import Design, Family, Shapes
from runtime.families.gguf_design import gguf_design
from runtime.families.rope import rope_of_config
from runtime.families.settings import Settings
from runtime.families.tensor_names import SAFETENSORS_NAMES, in_block, in_layer, layer_modules

_DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
_HALVES = {"ffn_gate": 0, "ffn_up": 1}
_NAMES = {
    **SAFETENSORS_NAMES,
    **layer_modules(attn_qkv="self_attn.qkv_proj"),
    **{role: (in_layer("mlp.gate_up_proj.weight", half),) for role, half in _HALVES.items()},
}
_GGUF_NAMES = {role: (in_block("ffn_up.weight", half),) for role, half in _HALVES.items()}


def _from_gguf(settings: Settings, shapes: Shapes) -> Design:
    design = replace(gguf_design(settings, shapes, partial=True), fused_attention=True)
    if "rope_factors_long.weight" in shapes:
        design = replace(design, long_divisors_beyond=settings.count("rope.scaling.original_context_length"))
    return with_one_window(design, settings.count("attention.sliding_window", 0, least=0))


def _from_config(config: Settings) -> Design:
    config = config.with_defaults(_DEFAULTS)
    rope = rope_of_config(config, config_head_size(config), 10_000, rotated_share=1)
    design = replace(config_design(config, rope=rope), fused_attention=True, biased=frozenset())
    return with_one_window(design, config.count("sliding_window", 0, least=0))


PHI3 = Family("phi3", {"phi3": "Phi3ForCausalLM"}, _from_gguf, _from_config, _NAMES, _GGUF_NAMES)
