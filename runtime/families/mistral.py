"""Mistral and Mixtral: Llama with a window in every layer, or with experts. GGUF calls both llama."""

from dataclasses import replace

from runtime.families import llama
from runtime.families.config_design import config_design, text_settings, with_one_window
from runtime.families.design import MAX_EXPERTS, Design, Experts, Family
from runtime.families.settings import Settings
from runtime.families.tensor_names import SAFETENSORS_NAMES, in_layer

_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
_MIXTRAL_NAMES = {
    **SAFETENSORS_NAMES,
    **{
        role: (in_layer(f"block_sparse_moe.{module}.weight"), *SAFETENSORS_NAMES[role])
        for role, module in (
            ("ffn_gate_inp", "gate"),
            ("ffn_gate_exps", "experts.{expert}.w1"),
            ("ffn_up_exps", "experts.{expert}.w3"),
            ("ffn_down_exps", "experts.{expert}.w2"),
        )
    },
}


def _design(config: Settings, theta: float) -> Design:
    config.expect("layer_types")
    design = replace(config_design(config, theta=theta), biased=frozenset())
    return with_one_window(design, config.count("sliding_window", 0, least=0))


def _from_config(config: Settings) -> Design:
    config = text_settings(config, tied=True)
    config.expect("model_type", "mistral")  # Ministral 3 has the same wrapper
    return _design(config.with_defaults(_DEFAULTS | {"sliding_window": 4096}), 10_000)


def _mixtral_from_config(config: Settings) -> Design:
    design = _design(config.with_defaults(_DEFAULTS | {"rms_norm_eps": 1e-5}), 1_000_000)
    count = config.count("num_local_experts", 8, most=MAX_EXPERTS)
    return replace(
        design, experts=Experts(count, config.count("num_experts_per_tok", 2), design.feed_forward_size)
    )


MISTRAL = Family(
    "llama",
    {"mistral": "MistralForCausalLM", "mistral3": "Mistral3ForConditionalGeneration"},
    llama.from_gguf,
    _from_config,
    encoders=frozenset({"vision_tower", "multi_modal_projector"}),
)
MIXTRAL = Family(
    "llama", {"mixtral": "MixtralForCausalLM"}, llama.from_gguf, _mixtral_from_config, _MIXTRAL_NAMES
)
