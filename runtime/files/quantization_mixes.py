"""Which type llama.cpp gives each matrix in a file named Q4_K_M and so on, for planning without the file.

The rules are those of its src/llama-quant.cpp. Mixes below 4 bits with an I are taken to be made with an
importance matrix, as published ones are, and the others without.
"""

from placement.spec import ModelSpec, Tensor, tensors_of
from placement.weight_types import WEIGHT_TYPES
from probes.errors import UsageError
from runtime.families.settings import quoted
from runtime.families.tensor_names import parse_name
from runtime.files.quantization import with_matrix_types

_FLOATS = ("F32", "F16", "BF16")
_TINY = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M")
_PLAIN = (
    *_FLOATS, "Q8_0", "Q6_K", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "MXFP4", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS",
    "Q2_K", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S", "TQ2_0", "TQ1_0",
)  # fmt: skip
MAIN_TYPES = {name: name for name in _PLAIN} | {
    **{
        name: name[:4]
        for name in ("Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K_S")
    },
    "IQ3_M": "IQ3_S",
    "IQ3_XS": "IQ3_S",
    "IQ2_M": "IQ2_S",
    "IQ2_S": "IQ2_XS",
}
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "MXFP4_MOE": "MXFP4"}
_VALUE_ROLES = ("attn_v", "attn_qkv", "attn_qkv_gate", "attn_kv_b")
_SHORT_ROW_TYPES = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_QUERY_TYPES = {"IQ3_XS": "IQ3_XXS", "IQ3_XXS": "IQ2_S"}
_OUTPUT_TYPES = {"Q2_K": "Q3_K", "IQ3_XXS": "IQ3_S", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K", "IQ3_M": "Q4_K"}
_OUTPUT_TYPES |= {"IQ1_S": "IQ2_XXS", "IQ1_M": "IQ2_XXS", "IQ2_S": "IQ3_S", "IQ2_M": "IQ3_S"}
_EMBEDDING_TYPES = dict.fromkeys(_TINY, "Q2_K") | dict.fromkeys(("IQ2_S", "IQ2_M", "IQ3_XXS"), "IQ3_S")
_EMBEDDING_TYPES |= {"TQ1_0": "Q4_K", "TQ2_0": "Q4_K"}


def as_mix(spec: ModelSpec, quant: str) -> ModelSpec:
    mix = quant.strip().upper()
    mix = _ALIASES.get(mix, mix)
    if mix not in MAIN_TYPES:
        raise UsageError(
            f"unknown quantization {quoted(quant)}; choose one of {', '.join(sorted(MAIN_TYPES))}"
        )
    if mix == "MXFP4" and not any(layer.feed_forward.router for layer in spec.layers):
        raise UsageError(f"MXFP4 files exist only for models with experts, and {spec.name} has none")

    names = (parse_name(tensor.name) for block in spec.parts.values() for tensor in tensors_of(block))
    value_layers = list(dict.fromkeys(name.layer for name in names if name.role in _VALUE_ROLES))

    def choose(tensor: Tensor) -> str:
        kind = _preferred_type(spec, mix, tensor, value_layers) or MAIN_TYPES[mix]
        if tensor.columns % WEIGHT_TYPES[kind].block:
            kind = _SHORT_ROW_TYPES.get(kind, "IQ4_NL" if kind.startswith("IQ") else "Q4_0")
        return "F16" if tensor.columns % WEIGHT_TYPES[kind].block else kind

    return with_matrix_types(spec, mix, choose)


def _preferred_type(spec: ModelSpec, mix: str, tensor: Tensor, value_layers: list[int | None]) -> str | None:
    """None stands for the mix's main type."""
    name, layers, experts = (
        parse_name(tensor.name),
        len(spec.layers),
        spec.layers[-1].feed_forward.up.weight.experts,
    )
    role, layer = name.role, name.layer or 0
    if mix in _FLOATS:
        return None
    if role == "per_layer_model_proj":
        return "F16" if tensor.type == "F16" else "BF16"  # it stays as converted
    if mix == "MXFP4":
        return None if role.endswith("_exps") else "Q8_0"
    match "output" if spec.tied and role.endswith("token_embd") else role:
        case "output" if mix == "Q8_0" or tensor.columns % WEIGHT_TYPES[MAIN_TYPES[mix]].block:
            return "Q8_0"
        case "output":
            return "Q5_K" if mix in (*_TINY, "IQ3_XXS") else "Q6_K"
        case "token_embd" | "per_layer_token_embd":
            return _EMBEDDING_TYPES.get(mix)
        case _ if experts == 8 and role in ("attn_k", *_VALUE_ROLES):
            return "Q4_K" if mix in _TINY else "Q8_0"
        case "attn_q" | "attn_k":
            return _QUERY_TYPES.get(mix)
        case _ if role in _VALUE_ROLES:
            place = value_layers.index(layer) if layer in value_layers else len(value_layers)
            return _value_type(spec, mix, place, len(value_layers), experts)
        case "attn_output" if experts == 8:
            raised = mix.startswith(("IQ", "Q4_K")) or mix in ("Q2_K", "Q3_K_S", "Q3_K_M")
            return "Q5_K" if raised else None
        case "attn_output":
            return _OUTPUT_TYPES.get(mix)
        case _ if role.startswith("ffn_down"):
            return _down_type(mix, layer, layers, experts)
    middle = layers // 8 <= layer < 7 * layers // 8
    return "IQ3_XXS" if mix == "IQ3_XS" and middle and role.startswith("ffn_") else None


def _value_type(spec: ModelSpec, mix: str, layer: int, count: int, experts: int) -> str:
    """`layer` and `count` go by the layers that have a matrix for values."""
    attention, layers, kind = spec.attentions[0], len(spec.layers), MAIN_TYPES[mix]
    grouped = attention.heads // attention.kv_heads >= 4
    match mix:
        case _ if mix in _TINY:
            return "Q4_K" if grouped or experts >= 4 else _EMBEDDING_TYPES[mix]
        case "Q2_K":
            kind = "Q4_K" if grouped else "Q3_K"
        case "Q2_K_S" | "IQ3_XXS" | "IQ3_XS" | "IQ3_S" if grouped:
            kind = "Q4_K"
        case "IQ3_M":
            kind = "Q4_K"
        case "Q3_K_M":
            kind = "Q5_K" if layer < 2 else "Q4_K"
        case "Q3_K_L":
            kind = "Q5_K"
        case "IQ4_NL" | "IQ4_XS" if grouped:
            kind = "Q5_K"
        case "Q4_K_M" | "Q5_K_M" if _gets_more_bits(layer, count):
            kind = "Q6_K"
        case "Q4_K_S" if layer < 4:
            kind = "Q5_K"
    is_70b = layers == 80 and spec.architecture in ("llama", "qwen2") and grouped
    return "Q5_K" if is_70b and kind in ("Q3_K", "Q4_K") else kind


def _down_type(mix: str, layer: int, layers: int, experts: int) -> str | None:
    early, more_bits = layer < layers // 8, _gets_more_bits(layer, layers)
    match mix:
        case _ if mix in _TINY and early:
            return _EMBEDDING_TYPES[mix]
        case "Q2_K":
            return "Q3_K"
        case "Q2_K_S" | "IQ3_M" if early:
            return "Q4_K"
        case "IQ3_M" if experts == 8 and more_bits:
            return "Q4_K"
        case "Q3_K_M":
            return "Q5_K" if layer < layers // 16 else "Q4_K"
        case "Q3_K_L":
            return "Q5_K"
        case "Q4_K_M" | "Q5_K_M" if more_bits:
            return "Q6_K"
        case "Q4_K_S" | "IQ4_NL" | "IQ4_XS" if early:
            return "Q5_K"
    return None


def _gets_more_bits(layer: int, layers: int) -> bool:
    """The first and last eighth of the layers, and every third one between."""
    return not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
