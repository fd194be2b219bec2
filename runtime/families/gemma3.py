"""Gemma 3: five sliding layers to each full one, and norms on both sides of each block."""

from dataclasses import replace

from placement.spec import Rope
from runtime.families.config_design import config_design, config_head_size, config_layer_kinds, text_settings
from runtime.families.design import Design, Family, Shapes, Windows, periodic_windows
from runtime.families.gguf_design import gguf_design, gguf_sliding_layers
from runtime.families.rope import plain_frequencies, rope_of_parameters
from runtime.families.settings import Settings
from runtime.families.tensor_names import SAFETENSORS_NAMES, layer_modules, with_norms_around_one

PERIOD, FULL_THETA, SLIDING_THETA = 6, 1_000_000, 10_000
DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
NAMES = {
    **SAFETENSORS_NAMES,
    **layer_modules(ffn_norm="pre_feedforward_layernorm", post_ffw_norm="post_feedforward_layernorm"),
}


def logit_cap(settings: Settings) -> float | None:
    return settings.number("final_logit_softcapping") if settings.raw("final_logit_softcapping") else None


def with_mechanisms(design: Design, windows: Windows | None, score_divisor: float) -> Design:
    return replace(
        design,
        windows=windows,
        attention_scale=score_divisor**-0.5,
        head_norms=True,
        post_norms=True,
        activation="gelu_tanh",
        embedding_scale=design.hidden_size**0.5,
    )


def _from_gguf(settings: Settings, shapes: Shapes) -> Design:
    design, windows = gguf_design(settings, shapes), None
    sliding = gguf_sliding_layers(settings, design.layers, PERIOD)
    theta = settings.number("rope.freq_base_swa", SLIDING_THETA)
    if size := settings.count("attention.sliding_window", 0, least=0):
        rope = Rope(plain_frequencies(settings, design.head_size, theta), interleaved=False)
        windows = Windows(size, sliding, rope)
    # GGUF does not record query_pre_attn_scalar. Only in the 27B, of 62 layers, is it not the head size.
    divisor = design.hidden_size // design.heads if design.layers == 62 else design.head_size
    return replace(with_mechanisms(design, windows, divisor), logit_cap=logit_cap(settings))


def _from_config(config: Settings) -> Design:
    config = text_settings(config, tied=True).with_defaults(DEFAULTS)
    config.expect("hidden_activation", "gelu_pytorch_tanh")
    config.expect("use_bidirectional_attention", False)
    config.expect("attn_logit_softcapping")
    head_size, by_kind = config_head_size(config), config.section("rope_parameters")
    full = by_kind.section("full_attention")
    if config.has("rope_scaling"):
        full = config.section("rope_scaling").with_defaults(by_kind.raw("full_attention") or {})
    full_rope = rope_of_parameters(full, config, head_size, config.number("rope_theta", FULL_THETA))
    sliding_theta = config.number("rope_local_base_freq", SLIDING_THETA)
    sliding_rope = rope_of_parameters(by_kind.section("sliding_attention"), config, head_size, sliding_theta)
    by_kind.check_all_read()
    design = config_design(config, rope=full_rope)
    periodic = periodic_windows(design.layers, config.count("sliding_window_pattern", PERIOD))
    windows = Windows(
        config.count("sliding_window", 4096),
        config_layer_kinds(config, "sliding_attention", periodic),
        sliding_rope,
    )
    design = with_mechanisms(design, windows, config.number("query_pre_attn_scalar", 256))
    return replace(design, logit_cap=logit_cap(config))


GEMMA3 = Family(
    "gemma3",
    {"gemma3_text": "Gemma3ForCausalLM", "gemma3": "Gemma3ForConditionalGeneration"},
    _from_gguf,
    _from_config,
    with_norms_around_one(NAMES),
    encoders=frozenset({"vision_tower", "multi_modal_projector"}),
)
