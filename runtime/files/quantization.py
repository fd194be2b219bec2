"""The spec of a model in other weight types: those it is loaded into, or those of a file not at hand."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

from placement.spec import ModelSpec, Rope, Tensor, tensors_of
from placement.weight_types import WEIGHT_TYPES
from probes.errors import UsageError
from runtime.families.settings import quoted
from runtime.families.tensor_names import parse_name

# What gguf.quantize encodes.
LOADABLE_TYPES = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "MXFP4", "TQ2_0", "TQ1_0", "F16", "BF16", "F32")
_ROUTERS = ("ffn_gate_inp", "ffn_gate_inp_shexp")


def quantized_on_load(spec: ModelSpec, quant: str) -> ModelSpec:
    """Every matrix but the routers in one type."""
    kind = quant.strip().upper()
    if kind not in LOADABLE_TYPES:
        raise UsageError(
            f"cannot quantize to {quoted(quant)} while loading; choose one of {', '.join(LOADABLE_TYPES)}, "
            "or use a GGUF file of that type"
        )
    if stored := quantized_type(spec):
        raise UsageError(
            f"{spec.name} is already quantized ({stored}), and quantizing again would lose accuracy; "
            "drop --quant or use the 16-bit model"
        )

    def checked(tensor: Tensor) -> str:
        if tensor.columns % (block := WEIGHT_TYPES[kind].block):
            raise UsageError(
                f"cannot quantize {spec.name} to {kind}: {tensor.name} has rows of {tensor.columns} weights, "
                f"and {kind} needs a multiple of {block}"
            )
        return kind

    return with_matrix_types(spec, kind, checked)


def quantized_type(spec: ModelSpec) -> str | None:
    """The type of the largest quantized matrix of the layers, if any matrix is quantized."""
    tensors = [tensor for block in spec.parts.values() for tensor in tensors_of(block)]
    quantized = [tensor for tensor in tensors if tensor.weight_type.quantized]
    largest = max(
        quantized, key=lambda tensor: (tensor.name.startswith("blk."), tensor.elements), default=None
    )
    return largest.type if largest else None


def with_matrix_types(spec: ModelSpec, label: str, choose: Callable[[Tensor], str]) -> ModelSpec:
    """`choose` gives the type of every matrix but the routers."""

    def retyped(node: Any) -> Any:
        if isinstance(node, Tensor):
            stays = node.is_vector or parse_name(node.name).role in _ROUTERS
            return node if stays else replace(node, type=choose(node))
        if isinstance(node, tuple):
            return tuple(map(retyped, node))
        if is_dataclass(node) and not isinstance(node, Rope | type):
            return replace(node, **{it.name: retyped(getattr(node, it.name)) for it in fields(node)})
        return node

    return replace(retyped(spec), name=f"{spec.name} ({label})")
