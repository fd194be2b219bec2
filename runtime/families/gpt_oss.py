"""gpt-oss: experts with biases, attention sinks, and a sliding window in every other layer."""

from dataclasses import replace

from runtime.families.config_design import config_design, config_layer_kinds
from runtime.families.design import MAX_EXPERTS, Design, Experts, Family, Shapes, Windows, periodic_windows
from runtime.families.gguf_design import gguf_design, gguf_experts, gguf_sliding_layers
from runtime.families.settings import Settings
from runtime.families.tensor_names import SAFETENSORS_NAMES, StoredNames, in_layer, layer_modules

_PERIOD, _THETA = 2, 150_000
_EXPERT_ROLES = {"ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"}
_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}


def _with_mechanisms(design: Design, experts: Experts, window: int, sliding: tuple[bool, ...]) -> Design:
    return replace(
        design,
        experts=experts,
        windows=Windows(window, sliding),
        biased=design.biased | _EXPERT_ROLES,
        sinks=True,
        activation="clamped_swiglu",
        feed_forward_norm="post_attention_norm",
    )


def _from_gguf(settings: Settings, shapes: Shapes) -> Design:
    design = gguf_design(settings, shapes, theta=_THETA, truncate_yarn=False)
    settings.expect("rope.freq_base_swa", settings.number("rope.freq_base", _THETA))
    sliding = gguf_sliding_layers(settings, design.layers, _PERIOD)
    return _with_mechanisms(
        design, gguf_experts(settings), settings.count("attention.sliding_window"), sliding
    )


def _from_config(config: Settings) -> Design:
    config = config.with_defaults(_DEFAULTS)
    config.expect("swiglu_limit", 7)
    config.expect("swiglu_alpha", 1.702)
    design = config_design(config, theta=_THETA)
    count = config.count("num_local_experts", config.count("num_experts", 128), most=MAX_EXPERTS)
    experts = Experts(count, config.count("num_experts_per_tok", 4), design.feed_forward_size)
    sliding = config_layer_kinds(config, "sliding_attention", periodic_windows(design.layers, _PERIOD))
    return _with_mechanisms(design, experts, config.count("sliding_window", 128), sliding)


def _expert_names(role: str, module: str, half: int | None = None) -> StoredNames:
    """In MXFP4 as published, or as floats. The rows of gate and up alternate."""
    form = replace(in_layer(f"mlp.experts.{module}", half), alternating=True)
    packed = replace(form, name=f"{form.name}_blocks", scales=f"{form.name}_scales")
    return {
        f"{role}.weight": (packed, replace(form, transposed=True)),
        f"{role}.bias": (replace(form, name=f"{form.name}_bias"),),
    }


_NAMES = {
    **SAFETENSORS_NAMES,
    **layer_modules(ffn_gate_inp="mlp.router"),
    "attn_sinks": (in_layer("self_attn.sinks"),),
    **_expert_names("ffn_gate_exps", "gate_up_proj", 0),
    **_expert_names("ffn_up_exps", "gate_up_proj", 1),
    **_expert_names("ffn_down_exps", "down_proj"),
}
GPT_OSS = Family("gpt-oss", {"gpt_oss": "GptOssForCausalLM"}, _from_gguf, _from_config, _NAMES)
