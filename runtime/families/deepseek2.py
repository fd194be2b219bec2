"""DeepSeek-V2 and V3, and GLM-4.7-Flash: latent attention, and shared experts beside the routed ones."""

from dataclasses import replace
from math import log

from runtime.families.config_design import config_design
from runtime.families.design import (
    MAX_EXPERTS,
    MAX_HEAD_SIZE,
    MAX_LAYERS,
    Design,
    Experts,
    Family,
    LatentSizes,
    Shapes,
)
from runtime.families.gguf_design import gguf_design, gguf_experts
from runtime.families.rope import rope_of_config, rope_parameters, yarn_magnitude
from runtime.families.settings import Settings
from runtime.families.tensor_names import SAFETENSORS_NAMES, in_layer, layer_modules

_SOFTMAX, _SIGMOID = 1, 2
_V2_DEFAULTS: dict[str, float] = {
    "vocab_size": 102400,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "moe_intermediate_size": 1407,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
}
_V3_DEFAULTS = _V2_DEFAULTS | {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
_GLM_DEFAULTS = _V3_DEFAULTS | {
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
}
_DEFAULTS = {"deepseek_v2": _V2_DEFAULTS, "deepseek_v3": _V3_DEFAULTS, "glm4_moe_lite": _GLM_DEFAULTS}
_PREDICTOR_MODULES = ("eh_proj", "enorm", "hnorm", "embed_tokens", "shared_head.norm", "shared_head.head")
_NAMES = {
    **SAFETENSORS_NAMES,
    **layer_modules(
        attn_q_a="self_attn.q_a_proj",
        attn_q_a_norm="self_attn.q_a_layernorm",
        attn_q_b="self_attn.q_b_proj",
        attn_kv_a_mqa="self_attn.kv_a_proj_with_mqa",
        attn_kv_a_norm="self_attn.kv_a_layernorm",
        attn_kv_b="self_attn.kv_b_proj",
        ffn_gate_shexp="mlp.shared_experts.gate_proj",
        ffn_up_shexp="mlp.shared_experts.up_proj",
        ffn_down_shexp="mlp.shared_experts.down_proj",
        **{f"nextn.{module.replace('.', '_')}": module for module in _PREDICTOR_MODULES},
    ),
    "exp_probs_b": (in_layer("mlp.gate.e_score_correction_bias"),),
}


def _with_mechanisms(design: Design, sizes: LatentSizes, experts: Experts, sharpening: float) -> Design:
    """With YaRN, this family sharpens all of a score, not only its rotated share."""
    scale = sharpening**2 * (sizes.unrotated + design.head_size) ** -0.5
    return replace(design, latent=sizes, experts=experts, attention_scale=scale)


def _from_gguf(settings: Settings, shapes: Shapes) -> Design:
    rotated = settings.count("rope.dimension_count", most=MAX_HEAD_SIZE)
    design = gguf_design(settings, shapes, interleaved=True, head_size=rotated, predictor=True)
    # Older files lack the keys that end in _mla, and give those sizes under the plain ones.
    key, value = (
        settings.count(
            f"attention.{it}_length_mla", settings.count(f"attention.{it}_length"), most=MAX_HEAD_SIZE
        )
        for it in ("key", "value")
    )
    if key <= rotated:
        raise settings.unsupported("rope.dimension_count", rotated)
    latent = settings.count("attention.kv_lora_rank", most=MAX_HEAD_SIZE)
    sizes = LatentSizes(latent, settings.count("attention.q_lora_rank", 0, least=0), key - rotated, value)
    sharpening = 1.0
    if settings.raw("rope.scaling.yarn_log_multiplier"):
        factor = max(settings.number("rope.scaling.factor", 1), 1)
        sharpening += settings.number("rope.scaling.yarn_log_multiplier") * log(factor)
        design = replace(design, rope=replace(design.rope, magnitude=1.0))
    settings.expect("expert_gating_func", 0, _SOFTMAX, _SIGMOID)
    experts = gguf_experts(settings)
    experts = replace(
        experts,
        normalized=settings.flag("expert_weights_norm", False),
        dense_layers=frozenset(
            range(settings.count("leading_dense_block_count", 0, least=0, most=MAX_LAYERS))
        ),
        # The files of GLM do not name their gating, but only sigmoid gating has the bias.
        sigmoid=settings.raw("expert_gating_func") == _SIGMOID or "exp_probs_b" in design.biased,
        groups=settings.count("expert_group_count", 0, least=0) or 1,
        groups_used=settings.count("expert_group_used_count", 0, least=0) or 1,
        scale=settings.number("expert_weights_scale", 1),
        shared_size=experts.size * settings.count("expert_shared_count", least=0),
    )
    return _with_mechanisms(design, sizes, experts, sharpening)


def _from_config(config: Settings) -> Design:
    config = config.with_defaults(_DEFAULTS[config.text("model_type")])
    config.expect("attention_bias", False)
    config.expect("moe_layer_freq", 1)
    rotated = config.count("qk_rope_head_dim", most=MAX_HEAD_SIZE)
    rope = replace(rope_of_config(config, rotated, 10_000), interleaved=config.flag("rope_interleave", True))
    design = replace(config_design(config, rope=rope), head_size=rotated)
    sizes = LatentSizes(
        latent=config.count("kv_lora_rank", most=MAX_HEAD_SIZE),
        query=config.count("q_lora_rank", 0, least=0),
        unrotated=config.count("qk_nope_head_dim", most=MAX_HEAD_SIZE),
        value=config.count("v_head_dim", most=MAX_HEAD_SIZE),
    )
    yarn, sharpening = rope_parameters(config), 1.0
    if yarn.raw("mscale_all_dim"):
        sharpening = yarn_magnitude(yarn.number("factor"), yarn.number("mscale_all_dim"))
    return _with_mechanisms(design, sizes, _config_experts(config, design.layers), sharpening)


def _config_experts(config: Settings, layers: int) -> Experts:
    sigmoid = config.text("model_type") != "deepseek_v2"
    config.expect("scoring_func", "sigmoid" if sigmoid else "softmax")
    config.expect("topk_method", "noaux_tc" if sigmoid else "greedy")
    listed = [kind == "dense" for kind in config.items("mlp_layer_types", str, layers)]
    dense = listed or [layer < config.count("first_k_dense_replace", 0, least=0) for layer in range(layers)]
    size = config.count("moe_intermediate_size")
    return Experts(
        count=config.count("n_routed_experts", most=MAX_EXPERTS),
        used=config.count("num_experts_per_tok"),
        size=size,
        normalized=sigmoid and config.flag("norm_topk_prob"),
        dense_layers=frozenset(layer for layer in range(layers) if dense[layer]),
        sigmoid=sigmoid,
        groups=config.count("n_group", 1) if sigmoid else 1,
        groups_used=config.count("topk_group", 1),
        scale=config.number("routed_scaling_factor", 1),
        shared_size=size * config.count("n_shared_experts", 0, least=0),
    )


DEEPSEEK2 = Family(
    "deepseek2",
    {
        "deepseek_v2": "DeepseekV2ForCausalLM",
        "deepseek_v3": "DeepseekV3ForCausalLM",
        "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
    },
    _from_gguf,
    _from_config,
    _NAMES,
)
