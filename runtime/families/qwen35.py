"""Qwen3.5 and its successors: three layers of the gated delta rule to each one of gated attention.

Its rotation has sections for the coordinates of images. In text they are all the position.
"""

from dataclasses import replace

from runtime.checkpoint import Change
from runtime.families.config_design import config_design, config_head_size, config_layer_kinds, text_settings
from runtime.families.design import (
    MAX_EXPERTS,
    MAX_HEAD_SIZE,
    MAX_HEADS,
    DeltaLayers,
    Design,
    Experts,
    Family,
    Shapes,
    periodic_windows,
)
from runtime.families.gguf_design import gguf_design, gguf_experts
from runtime.families.rope import rope_of_config
from runtime.families.settings import Settings
from runtime.families.tensor_names import (
    GGUF_NAMES,
    SAFETENSORS_NAMES,
    Stored,
    in_block,
    in_layer,
    layer_modules,
    with_norms_around_one,
)

_PERIOD, _MAX_TAPS = 4, 16
_DEFAULTS = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
}
_MOE_DEFAULTS = _DEFAULTS | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
_PREDICTOR_MODULES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head_norm": "norm",
}
_NAMES = {
    **with_norms_around_one(SAFETENSORS_NAMES),
    **with_norms_around_one(
        {f"nextn.{role}": (Stored(f"mtp.{module}.weight"),) for role, module in _PREDICTOR_MODULES.items()}
    ),
    **layer_modules(
        attn_qkv="linear_attn.in_proj_qkv",
        attn_gate="linear_attn.in_proj_z",
        ssm_alpha="linear_attn.in_proj_a",
        ssm_beta="linear_attn.in_proj_b",
        ssm_conv1d="linear_attn.conv1d",
        ssm_norm="linear_attn.norm",
        ssm_out="linear_attn.out_proj",
        ffn_gate_inp_shexp="mlp.shared_expert_gate",
        ffn_gate_shexp="mlp.shared_expert.gate_proj",
        ffn_up_shexp="mlp.shared_expert.up_proj",
        ffn_down_shexp="mlp.shared_expert.down_proj",
    ),
    "ssm_dt": (in_layer("linear_attn.dt_bias"),),
    "ssm_a": (replace(in_layer("linear_attn.A_log"), change=Change(scale=-1, exponential=True)),),
}
_GGUF_NAMES = {
    **GGUF_NAMES,
    "ssm_a": (in_block("ssm_a"),),
    **{
        role: (in_block(f"{role}.weight"), in_block("ssm_beta_alpha.weight", half))
        for half, role in enumerate(("ssm_beta", "ssm_alpha"))
    },
}


def _with_mechanisms(design: Design, delta: DeltaLayers) -> Design:
    return replace(
        design, delta=delta, head_norms=True, gated_attention=True, feed_forward_norm="post_attention_norm"
    )


def _from_gguf(settings: Settings, shapes: Shapes) -> Design:
    settings.ignore("rope.dimension_sections")
    design = gguf_design(settings, shapes, partial=True, predictor=True)
    listed = settings.items("attention.recurrent_layers", bool, settings.count("block_count"))
    periodic = periodic_windows(design.layers, settings.count("full_attention_interval", _PERIOD))
    heads = settings.count("ssm.time_step_rank", most=MAX_HEADS)
    size = settings.count("ssm.state_size", most=MAX_HEAD_SIZE)
    settings.expect("ssm.inner_size", heads * size)
    key_heads, taps = settings.count("ssm.group_count"), settings.count("ssm.conv_kernel", most=_MAX_TAPS)
    # The converter reorders the value heads so that the key heads repeat as a whole.
    delta = DeltaLayers(listed[: design.layers] or periodic, heads, key_heads, size, size, taps, tiled=True)
    return _with_mechanisms(design, delta)


def _moe_from_gguf(settings: Settings, shapes: Shapes) -> Design:
    design = _from_gguf(settings, shapes)
    shared_size = settings.count("expert_shared_feed_forward_length", design.feed_forward_size)
    return replace(
        design, experts=replace(gguf_experts(settings), shared_size=shared_size, shared_weighted=True)
    )


def _design(config: Settings) -> Design:
    config.expect("attn_output_gate", True)
    config.expect("attention_bias", False)
    design = config_design(
        config, rope=rope_of_config(config, config_head_size(config), 10_000, rotated_share=0.25)
    )
    periodic = periodic_windows(design.layers, config.count("full_attention_interval", _PERIOD))
    delta = DeltaLayers(
        recurrent=config_layer_kinds(config, "linear_attention", periodic),
        heads=config.count("linear_num_value_heads", 32, most=MAX_HEADS),
        key_heads=config.count("linear_num_key_heads", 16),
        key_size=config.count("linear_key_head_dim", 128, most=MAX_HEAD_SIZE),
        value_size=config.count("linear_value_head_dim", 128, most=MAX_HEAD_SIZE),
        taps=config.count("linear_conv_kernel_dim", 4, most=_MAX_TAPS),
        tiled=False,
    )
    return _with_mechanisms(design, delta)


def _from_config(config: Settings) -> Design:
    return _design(text_settings(config).with_defaults(_DEFAULTS))


def _moe_from_config(config: Settings) -> Design:
    config = text_settings(config).with_defaults(_MOE_DEFAULTS)
    experts = Experts(
        count=config.count("num_experts", config.count("num_local_experts", 256), most=MAX_EXPERTS),
        used=config.count("num_experts_per_tok", 8),
        size=config.count("moe_intermediate_size", 512),
        shared_size=config.count("shared_expert_intermediate_size", 512),
        shared_weighted=True,
    )
    return replace(_design(config), experts=experts)


QWEN35 = Family(
    "qwen35",
    {"qwen3_5_text": "Qwen3_5ForCausalLM", "qwen3_5": "Qwen3_5ForConditionalGeneration"},
    _from_gguf,
    _from_config,
    _NAMES,
    _GGUF_NAMES,
    encoders=frozenset({"visual"}),
)
QWEN35_MOE = replace(
    QWEN35,
    architecture="qwen35moe",
    classes={
        "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
        "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    },
    from_gguf=_moe_from_gguf,
    from_config=_moe_from_config,
)
