"""Gemma 3: five sliding layers to each full one, and norms on both sides of each block."""

from dataclasses import replace

from placement.spec import Rope
from runtime.families.config_design import config_design, config_head_size, config_sliding_layers
from runtime.families.design import Design, Family, Shapes, Windows, periodic_windows
from runtime.families.gguf_design import gguf_design, gguf_sliding_layers
from runtime.families.rope import plain_frequencies, rope_of_parameters
from runtime.families.settings import Settings
from runtime.families.tensor_names import SAFETENSORS_NAMES, Stored, in_layer

_PERIOD, _FULL_THETA, _SLIDING_THETA = 6, 1_000_000, 10_000
_DEFAULTS = {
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
_TEXT_NAMES = {
    **SAFETENSORS_NAMES,
    "post_attention_norm": (in_layer("post_attention_layernorm.weight"),),
    "ffn_norm": (in_layer("pre_feedforward_layernorm.weight"),),
    "post_ffw_norm": (in_layer("post_feedforward_layernorm.weight"),),
}
_NAMES = {  # a text model, then the two layouts of a multimodal one
    role: (
        form,
        Stored(f"language_model.{form.name}"),
        Stored(form.name.replace("model.", "model.language_model.")),
    )
    for role, (form, *_) in _TEXT_NAMES.items()
}


def _with_mechanisms(design: Design, windows: Windows | None, score_divisor: float) -> Design:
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
    settings.expect("final_logit_softcapping", 0)
    design, windows = gguf_design(settings, shapes), None
    sliding = gguf_sliding_layers(settings, design.layers, _PERIOD)
    theta = settings.number("rope.freq_base_swa", _SLIDING_THETA)
    if size := settings.count("attention.sliding_window", 0, least=0):
        rope = Rope(plain_frequencies(settings, design.head_size, theta), interleaved=False)
        windows = Windows(size, sliding, rope)
    # GGUF does not record query_pre_attn_scalar. Only in the 27B, of 62 layers, is it not the head size.
    divisor = design.hidden_size // design.heads if design.layers == 62 else design.head_size
    return _with_mechanisms(design, windows, divisor)


def _from_config(config: Settings) -> Design:
    if config.text("model_type") == "gemma3":
        tied = config.flag("tie_word_embeddings", True)
        config = config.section("text_config").with_defaults({"tie_word_embeddings": tied})
    config = config.with_defaults(_DEFAULTS)
    config.expect("hidden_activation", "gelu_pytorch_tanh")
    config.expect("use_bidirectional_attention", False)
    config.expect("final_logit_softcapping")
    config.expect("attn_logit_softcapping")
    head_size, by_kind = config_head_size(config), config.section("rope_parameters")
    full = by_kind.section("full_attention")
    if config.has("rope_scaling"):
        full = config.section("rope_scaling").with_defaults(by_kind.raw("full_attention") or {})
    full_rope = rope_of_parameters(full, config, head_size, config.number("rope_theta", _FULL_THETA))
    sliding_theta = config.number("rope_local_base_freq", _SLIDING_THETA)
    sliding_rope = rope_of_parameters(by_kind.section("sliding_attention"), config, head_size, sliding_theta)
    by_kind.check_all_read()
    design = config_design(config, rope=full_rope)
    periodic = periodic_windows(design.layers, config.count("sliding_window_pattern", _PERIOD))
    windows = Windows(
        config.count("sliding_window", 4096), config_sliding_layers(config, periodic), sliding_rope
    )
    design = _with_mechanisms(design, windows, config.number("query_pre_attn_scalar", 256))
    return replace(design, norm_offset=1.0)  # which a GGUF file has added already


GEMMA3 = Family(
    "gemma3",
    {"gemma3_text": "Gemma3ForCausalLM", "gemma3": "Gemma3ForConditionalGeneration"},
    _from_gguf,
    _from_config,
    _NAMES,
    unused_modules=("vision_tower", "multi_modal_projector"),
)
