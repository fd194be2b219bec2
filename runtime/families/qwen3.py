"""Qwen3 and Qwen3 MoE: a norm over each head of Q and K."""

from dataclasses import replace

from runtime.families import qwen2
from runtime.families.config_design import config_design
from runtime.families.design import MAX_EXPERTS, Design, Experts, Family, Shapes
from runtime.families.gguf_design import gguf_design, gguf_experts
from runtime.families.settings import Settings

_DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}
_MOE_DEFAULTS = qwen2.DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
}


def _from_gguf(settings: Settings, shapes: Shapes) -> Design:
    return replace(gguf_design(settings, shapes), head_norms=True)


def _from_config(config: Settings) -> Design:
    return replace(qwen2.dense_design(config.with_defaults(_DEFAULTS)), head_norms=True)


def _moe_from_gguf(settings: Settings, shapes: Shapes) -> Design:
    return replace(_from_gguf(settings, shapes), experts=gguf_experts(settings))


def _moe_from_config(config: Settings) -> Design:
    config = config.with_defaults(_MOE_DEFAULTS)
    design = qwen2.with_windows(config_design(config), config, first_sliding=0)
    step = config.count("decoder_sparse_step", 1)
    between_steps = (layer for layer in range(design.layers) if (layer + 1) % step)
    count_key = "num_local_experts" if config.has("num_local_experts") else "num_experts"
    experts = Experts(
        count=config.count(count_key, 128, most=MAX_EXPERTS),
        used=config.count("num_experts_per_tok", 8),
        size=config.count("moe_intermediate_size", 768),
        normalized=config.flag("norm_topk_prob", False),
        dense_layers=frozenset((*config.items("mlp_only_layers", int), *between_steps)),
    )
    return replace(design, head_norms=True, experts=experts)


QWEN3 = Family("qwen3", {"qwen3": "Qwen3ForCausalLM"}, _from_gguf, _from_config)
QWEN3_MOE = Family("qwen3moe", {"qwen3_moe": "Qwen3MoeForCausalLM"}, _moe_from_gguf, _moe_from_config)
