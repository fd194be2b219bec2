"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V."""

from dataclasses import replace

from runtime.families.config_design import config_design, config_layer_kinds
from runtime.families.design import Design, Family, Windows
from runtime.families.gguf_design import gguf_design
from runtime.families.settings import Settings

DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}


def with_windows(design: Design, config: Settings, first_sliding: int) -> Design:
    """Published configs name a window, but leave it switched off."""
    if not (config.flag("use_sliding_window", False) and config.has("sliding_window")):
        return design
    sliding = config_layer_kinds(
        config, "sliding_attention", tuple(layer >= first_sliding for layer in range(design.layers))
    )
    return replace(design, windows=Windows(config.count("sliding_window"), sliding))


def dense_design(config: Settings) -> Design:
    return with_windows(config_design(config), config, config.count("max_window_layers", 28, least=0))


def _from_config(config: Settings) -> Design:
    design = dense_design(config.with_defaults(DEFAULTS))
    return replace(design, biased=frozenset({"attn_q", "attn_k", "attn_v"}))


QWEN2 = Family("qwen2", {"qwen2": "Qwen2ForCausalLM"}, gguf_design, _from_config)
