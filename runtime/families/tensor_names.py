"""Where files keep each tensor. A spec names its tensors as GGUF does, whatever the format.

A tensor that is cut out of a stored one has that one's name, a colon and a word of its own.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from runtime.checkpoint import Change

_NAME = re.compile(r"(?:blk\.(\d+)\.)?(.+)\.(weight|bias)(?::.*)?")


class Name(NamedTuple):
    layer: int | None
    role: str  # such as attn_q in blk.3.attn_q.weight
    kind: str  # weight or bias


def parse_name(name: str) -> Name:
    found = _NAME.fullmatch(name)
    assert found, name
    return Name(int(found[1]) if found[1] else None, found[2], found[3])


@dataclass(frozen=True)
class Stored:
    name: str  # may hold {layer}, {kind} and {expert}
    half: int | None = None  # of each matrix's rows, where two share a tensor
    alternating: bool = False  # the halves take turns, row by row
    transposed: bool = False
    scales: str | None = None  # the tensor holds MXFP4 codes, and the one of this name their scales
    change: Change | None = None

    @property
    def per_expert(self) -> bool:
        return "{expert}" in self.name


# From a role, or a role and kind such as ffn_up_exps.bias, to the forms in which files hold it.
StoredNames = Mapping[str, tuple[Stored, ...]]


def in_block(name: str, half: int | None = None) -> Stored:
    return Stored(f"blk.{{layer}}.{name}", half)


GGUF_NAMES: StoredNames = {
    f"ffn_{role}_exps": (
        in_block(f"ffn_{role}_exps.{{kind}}"),
        in_block(f"ffn_{role}.{{expert}}.{{kind}}"),  # in the first files of Mixtral
        *(in_block("ffn_gate_up_exps.{kind}", half) for half in halves),
    )
    for role, halves in (("gate", [0]), ("up", [1]), ("down", []))
}


def in_layer(module: str, half: int | None = None) -> Stored:
    return Stored(f"model.layers.{{layer}}.{module}", half)


def layer_modules(**modules: str) -> StoredNames:
    """Roles that each are the weight or bias of one module of a layer."""
    return {role: (in_layer(f"{module}.{{kind}}"),) for role, module in modules.items()}


def expert_forms(module: str) -> StoredNames:
    """Experts lie one by one or fused, depending on who saved them."""
    return {
        f"ffn_{role}_exps": (
            in_layer(f"{module}.{{expert}}.{role}_proj.weight"),
            in_layer(f"{module}.{fused}_proj", half),
        )
        for role, fused, half in (("gate", "gate_up", 0), ("up", "gate_up", 1), ("down", "down", None))
    }


SAFETENSORS_NAMES: StoredNames = {
    "token_embd": (Stored("model.embed_tokens.weight"),),
    "output_norm": (Stored("model.norm.weight"),),
    "output": (Stored("lm_head.{kind}"),),
    **layer_modules(
        attn_norm="input_layernorm",
        attn_q="self_attn.q_proj",
        attn_k="self_attn.k_proj",
        attn_v="self_attn.v_proj",
        attn_output="self_attn.o_proj",
        attn_q_norm="self_attn.q_norm",
        attn_k_norm="self_attn.k_norm",
        post_attention_norm="post_attention_layernorm",
        ffn_norm="post_attention_layernorm",
        ffn_gate="mlp.gate_proj",
        ffn_up="mlp.up_proj",
        ffn_down="mlp.down_proj",
        ffn_gate_inp="mlp.gate",
    ),
    **expert_forms("mlp.experts"),
}


def with_norms_around_one(names: StoredNames) -> StoredNames:
    """For a family whose safetensors hold each norm's weights less one. A GGUF file has added the one."""
    return {
        role: tuple(replace(form, change=Change(shift=1)) for form in forms) if "norm" in role else forms
        for role, forms in names.items()
    }


def stored_forms(name: str, names: StoredNames) -> list[Stored]:
    """The forms of the spec's tensor `name`, with only {expert} left open."""
    layer, role, kind = parse_name(name)

    def filled(text: str) -> str:
        return text.format(layer=layer, kind=kind, expert="{expert}")

    forms = names.get(f"{role}.{kind}") or names.get(role, (Stored(name),))
    return [replace(it, name=filled(it.name), scales=it.scales and filled(it.scales)) for it in forms]
