"""The spec of a model in other weight types: those it is loaded into, or those of a file not at hand."""

from collections.abc import Callable
from dataclasses import replace

from placement.spec import Linear, ModelSpec, Tensor, tensors_of
from placement.weight_types import WEIGHT_TYPES
from probes.errors import UsageError
from runtime.families.settings import quoted

# What gguf.quantize encodes.
LOADABLE_TYPES = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "MXFP4", "TQ2_0", "TQ1_0", "F16", "BF16", "F32")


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

    def checked(tensor: Tensor, _role: str, _layer: int) -> str:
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


def with_matrix_types(spec: ModelSpec, label: str, choose: Callable[[Tensor, str, int], str]) -> ModelSpec:
    """`choose(matrix, role, layer)` gives each type. A tied embedding follows the head; routers stay."""

    def retyped(linear: Linear, role: str, layer: int = 0) -> Linear:
        return replace(linear, weight=replace(linear.weight, type=choose(linear.weight, role, layer)))

    layers = []
    for index, layer in enumerate(spec.layers):
        attention, feed_forward = layer.attention, layer.feed_forward
        attention = replace(
            attention,
            query=retyped(attention.query, "query", index),
            key=retyped(attention.key, "key", index),
            value=retyped(attention.value, "value", index),
            output=retyped(attention.output, "output", index),
        )
        feed_forward = replace(
            feed_forward,
            gate=retyped(feed_forward.gate, "gate", index),
            up=retyped(feed_forward.up, "up", index),
            down=retyped(feed_forward.down, "down", index),
        )
        layers.append(replace(layer, attention=attention, feed_forward=feed_forward))
    output = retyped(spec.head.output, "head")
    return replace(
        spec,
        name=f"{spec.name} ({label})",
        embedding=(output if spec.tied else retyped(Linear(spec.embedding), "embedding")).weight,
        layers=tuple(layers),
        head=replace(spec.head, output=output),
    )
