"""Where files keep each tensor. A spec names its tensors as GGUF does, whatever the format."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Stored:
    name: str  # may hold {layer}, {kind} (weight or bias) and {expert}
    half: int | None = None  # of each expert's rows, where gate and up share a tensor

    @property
    def per_expert(self) -> bool:
        return "{expert}" in self.name


# From a role, such as attn_q in blk.3.attn_q.weight, to the forms in which files hold it.
StoredNames = Mapping[str, tuple[Stored, ...]]

GGUF_NAMES: StoredNames = {
    role: (Stored(f"blk.{{layer}}.{role}.{{kind}}"), Stored("blk.{layer}.ffn_gate_up_exps.{kind}", half))
    for half, role in enumerate(("ffn_gate_exps", "ffn_up_exps"))
}


def in_layer(module: str, half: int | None = None) -> Stored:
    return Stored(f"model.layers.{{layer}}.{module}", half)


SAFETENSORS_NAMES: StoredNames = {
    "token_embd": (Stored("model.embed_tokens.weight"),),
    "output_norm": (Stored("model.norm.weight"),),
    "output": (Stored("lm_head.{kind}"),),
    "attn_norm": (in_layer("input_layernorm.weight"),),
    "attn_q": (in_layer("self_attn.q_proj.{kind}"),),
    "attn_k": (in_layer("self_attn.k_proj.{kind}"),),
    "attn_v": (in_layer("self_attn.v_proj.{kind}"),),
    "attn_output": (in_layer("self_attn.o_proj.{kind}"),),
    "attn_q_norm": (in_layer("self_attn.q_norm.weight"),),
    "attn_k_norm": (in_layer("self_attn.k_norm.weight"),),
    "ffn_norm": (in_layer("post_attention_layernorm.weight"),),
    "ffn_gate": (in_layer("mlp.gate_proj.{kind}"),),
    "ffn_up": (in_layer("mlp.up_proj.{kind}"),),
    "ffn_down": (in_layer("mlp.down_proj.{kind}"),),
    "ffn_gate_inp": (in_layer("mlp.gate.{kind}"),),
    "ffn_gate_exps": (
        in_layer("mlp.experts.{expert}.gate_proj.weight"),
        in_layer("mlp.experts.gate_up_proj", 0),
    ),
    "ffn_up_exps": (in_layer("mlp.experts.{expert}.up_proj.weight"), in_layer("mlp.experts.gate_up_proj", 1)),
    "ffn_down_exps": (in_layer("mlp.experts.{expert}.down_proj.weight"), in_layer("mlp.experts.down_proj")),
}


def stored_forms(name: str, names: StoredNames) -> list[Stored]:
    """The forms of the spec's tensor `name`, with only {expert} left open."""
    *block, role, kind = name.split(".")
    layer = block[-1] if block else ""
    return [
        Stored(form.name.format(layer=layer, kind=kind, expert="{expert}"), form.half)
        for form in names.get(role, (Stored(name),))
    ]
