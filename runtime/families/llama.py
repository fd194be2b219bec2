"""Llama 2 and 3, and the many models that share their design, such as SmolLM2."""

from dataclasses import replace

from runtime.families.config_design import config_design
from runtime.families.design import Design, Family, Shapes
from runtime.families.gguf_design import gguf_design, gguf_experts
from runtime.families.settings import Settings

_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}


def from_gguf(settings: Settings, shapes: Shapes) -> Design:
    # The converter reorders the rows of Q and K so that the two values of a pair are neighbours.
    design = gguf_design(settings, shapes, interleaved=True)
    return replace(design, experts=gguf_experts(settings)) if settings.raw("expert_count") else design


def from_config(config: Settings) -> Design:
    config.expect("rope_interleaved", False)
    design = config_design(config.with_defaults(_DEFAULTS))
    if config.flag("mlp_bias", False):
        return replace(design, biased=design.biased | {"ffn_gate", "ffn_up", "ffn_down"})
    return design


LLAMA = Family("llama", {"llama": "LlamaForCausalLM"}, from_gguf, from_config)
