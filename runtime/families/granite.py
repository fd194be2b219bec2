"""Granite and Granite MoE: Llama with four constant multipliers."""

from dataclasses import replace

from runtime.families import llama
from runtime.families.design import MAX_EXPERTS, Design, Experts, Family, Shapes
from runtime.families.settings import Settings
from runtime.families.tensor_names import SAFETENSORS_NAMES, in_layer

_MOE_NAMES = {
    **SAFETENSORS_NAMES,
    "ffn_gate_inp": (
        in_layer("block_sparse_moe.router.layer.weight"),
        in_layer("block_sparse_moe.router.weight"),
    ),
    **{
        role: (
            in_layer(f"block_sparse_moe.{old}.weight", half),
            in_layer(f"block_sparse_moe.experts.{new}", half),
        )
        for role, old, new, half in (
            ("ffn_gate_exps", "input_linear", "gate_up_proj", 0),
            ("ffn_up_exps", "input_linear", "gate_up_proj", 1),
            ("ffn_down_exps", "output_linear", "down_proj", None),
        )
    },
}


def _from_gguf(settings: Settings, shapes: Shapes) -> Design:
    settings.expect("rope.scaling.finetuned", True)  # in this family, false turns the rotation off
    design = llama.from_gguf(settings, shapes)
    return replace(
        design,
        attention_scale=settings.number("attention.scale", design.head_size**-0.5),
        embedding_scale=settings.number("embedding_scale", 1),
        residual_scale=settings.number("residual_scale", 1),
        logit_scale=1 / settings.number("logit_scale"),
    )


def _from_config(config: Settings) -> Design:
    return replace(
        llama.from_config(config),
        attention_scale=config.number("attention_multiplier", 1),
        embedding_scale=config.number("embedding_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


def _moe_from_config(config: Settings) -> Design:
    design = _from_config(config)
    count, used = (
        config.count("num_local_experts", 8, most=MAX_EXPERTS),
        config.count("num_experts_per_tok", 2),
    )
    return replace(design, experts=Experts(count, used, design.feed_forward_size))


GRANITE = Family("granite", {"granite": "GraniteForCausalLM"}, _from_gguf, _from_config)
GRANITE_MOE = Family(
    "granitemoe", {"granitemoe": "GraniteMoeForCausalLM"}, _from_gguf, _moe_from_config, _MOE_NAMES
)
