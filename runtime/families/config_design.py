"""The config.json settings that families have in common.

A config.json may leave out whatever equals the default of its class in transformers, so each family states
those defaults. Keys that the class does not read have no effect there, and none here.
"""

from dataclasses import replace

from placement.spec import Rope
from runtime.families.design import MAX_HEAD_SIZE, MAX_HEADS, MAX_LAYERS, Design, Windows
from runtime.families.rope import rope_of_config
from runtime.families.settings import Settings

ATTENTION_ROLES = frozenset({"attn_q", "attn_k", "attn_v", "attn_output"})


def config_design(config: Settings, *, theta: float = 10_000, rope: Rope | None = None) -> Design:
    config.expect("hidden_act", "silu", "swish")
    config.expect("is_causal", True)
    config.expect("per_layer_config", {})
    heads, head_size = config.count("num_attention_heads", most=MAX_HEADS), config_head_size(config)
    return Design(
        layers=config.count("num_hidden_layers", most=MAX_LAYERS),
        hidden_size=config.count("hidden_size"),
        feed_forward_size=config.count("intermediate_size"),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_size=head_size,
        vocabulary=config.count("vocab_size"),
        trained_context=config.count("max_position_embeddings"),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        rope=rope or rope_of_config(config, head_size, theta),
        tied=config.flag("tie_word_embeddings", False),
        biased=ATTENTION_ROLES if config.flag("attention_bias", False) else frozenset(),
    )


def config_head_size(config: Settings) -> int:
    even_share = config.count("hidden_size") // config.count("num_attention_heads")
    return config.count("head_dim", even_share, most=MAX_HEAD_SIZE)


def config_layer_kinds(config: Settings, special: str, default: tuple[bool, ...]) -> tuple[bool, ...]:
    """For each layer, whether it is of the `special` kind and not of full attention."""
    kinds = config.items("layer_types", str, len(default))
    for kind in set(kinds) - {special, "full_attention"}:
        raise config.unsupported("layer_types", kind)
    return tuple(kind == special for kind in kinds) or default


def text_settings(config: Settings, tied: bool = False) -> Settings:
    """Those of a multimodal model's text part. `tied` is the default of the class around it."""
    if not config.has("text_config"):
        return config
    text = config.section("text_config")
    return (
        text.with_values({"tie_word_embeddings": True}) if config.flag("tie_word_embeddings", tied) else text
    )


def with_one_window(design: Design, size: int) -> Design:
    """The same window in every layer. Zero, or a window that no context fills, means none."""
    if not 0 < size < design.trained_context:
        return design
    return replace(design, windows=Windows(size, (True,) * design.layers))
