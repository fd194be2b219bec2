"""What an operation reads and writes, for the code that moves its weights or checks its results."""

from placement.spec import Attention, Tensor, tensors_of
from placement.step_layout import Rows
from runtime.operations import (
    Activate,
    AddProduct,
    Attend,
    Embed,
    Gate,
    Gather,
    Norm,
    Operation,
    Project,
    ProjectHeads,
    Recur,
    Route,
    Routing,
)


def rows_of(operation: Operation) -> Rows:
    return Rows.TOKENS if isinstance(operation, Embed | ProjectHeads | Attend | Recur) else operation.rows


def weights_of(operation: Operation) -> list[Tensor]:
    nodes: list[object] = []
    match operation:
        case Embed():
            nodes = [operation.table]
        case Norm() | ProjectHeads():
            nodes = [operation.weight]
        case Activate():
            nodes = [operation.factor]
        case Recur(rule=rule):
            nodes = [rule.convolution, rule.decay_bias, rule.decay_scale]
        case Route(routing=routing):
            nodes = [routing.router.choice_bias, routing.router.expert_scales]
        case Project():
            nodes = [linear for linear, _ in operation.targets]
        case Attend(attention=attention):
            nodes = [attention.query_norm, attention.key_norm, attention.sinks]
        case Gate():
            nodes = [operation.gate, operation.up]
        case AddProduct():
            nodes = [operation.linear]
    return [tensor for node in nodes for tensor in tensors_of(node)]


def results_of(operation: Operation) -> dict[str, int]:
    """The activation buffers that hold the result, each with its values for one row."""
    match operation:
        case Embed():
            return {operation.out: operation.table.columns}
        case Gather() | Activate():
            return {operation.out: operation.width}
        case Norm():
            return {operation.out: operation.heads * operation.weight.elements}
        case ProjectHeads():
            return {operation.out: operation.weight.experts * operation.weight.rows}
        case Recur(rule=rule):
            return {operation.out: rule.heads * rule.value_size}
        case Project():
            return {out: linear.weight.rows for linear, out in operation.targets}
        case Attend(attention=attention):
            return {operation.out: attention.heads * attention.value_size}
        case Route(routing=routing):
            return dict.fromkeys((routing.ids, routing.weights), routing.router.used)
        case Gate(routing=routing):
            return {operation.out: operation.gate.weight.rows * (routing.router.used if routing else 1)}
        case AddProduct():
            return {operation.out: operation.linear.weight.rows}


def first_seen(block: Attention, position: int) -> int:
    """The earliest position whose key a query at `position` reads."""
    return max(0, position - block.window + 1) if block.window else 0


def signature(operation: Operation) -> str:
    """Equal for operations that differ only in which layer's data they use."""
    details: tuple[object, ...] = ()
    match operation:
        case Norm():
            details = operation.heads, operation.add
        case Activate():
            details = operation.function, bool(operation.times), operation.broadcast
        case Attend(attention=block):
            rope = len(block.rope.frequencies), block.rope.interleaved
            details = (
                block.kv_heads,
                block.head_size,
                block.value_size,
                *rope,
                block.window,
                bool(operation.keys),
            )
        case Recur(rule=rule):
            details = rule.key_heads, rule.key_size, rule.tiled
        case Route(routing=Routing(router=router)):
            details = (
                router.scores.weight.rows,
                router.normalized,
                router.sigmoid,
                router.groups,
                router.groups_used,
            )
        case Gate():
            details = (operation.activation,)
    weights = [(tensor.type, tensor.shape) for tensor in weights_of(operation)]
    return f"{type(operation).__name__} {rows_of(operation).name} {weights} {results_of(operation)} {details}"
