"""The launches of Project, ProjectHeads, Gate and AddProduct."""

from collections.abc import Sequence
from typing import NamedTuple

from placement.spec import Activation, Linear, Tensor
from placement.triton_scratch import EXPERT_TILES, MAX_ROW_BLOCK, MAX_TOKEN_TILE, PARTIALS, SPLIT_FLOATS
from runtime.gpu.triton_kernels import product
from runtime.gpu.triton_kernels.launch import ROW_BLOCK, Launch, ceil_div
from runtime.operations import Routing

MAX_SHARES = 32


class Tiling(NamedTuple):
    """What one program of a product takes, and the number of programs under which its columns are split."""

    slots: int
    rows: int
    step: int  # columns of one pass of the loop
    warps: int
    stages: int
    programs: int


VECTOR = Tiling(slots=1, rows=16, step=1024, warps=4, stages=1, programs=256)
SHORT_VECTOR = VECTOR._replace(rows=32, step=512)  # where half of a longer pass would be idle
FEW = Tiling(slots=16, rows=MAX_ROW_BLOCK, step=128, warps=4, stages=2, programs=512)
# With more than 32 slots Triton would have two warps unpack each quantized weight.
MANY = FEW._replace(slots=32, programs=256)
MANY_FLOAT = MANY._replace(slots=MAX_TOKEN_TILE, warps=8, stages=3)


def _choose_tiling(slots: int, weight: Tensor, quantized: bool) -> Tiling:
    """By the slots that share a matrix, on average."""
    if slots <= max(2, weight.experts):
        return VECTOR if weight.columns > SHORT_VECTOR.step else SHORT_VECTOR
    if slots <= FEW.slots * weight.experts:
        return FEW
    return MANY if quantized else MANY_FLOAT


def multiply(
    launch: Launch,
    x: str,
    targets: Sequence[tuple[Linear, str]],
    scale: float = 1.0,
    routing: Routing | None = None,
    activation: Activation | None = None,
    add: bool = False,
) -> None:
    """With an activation, the targets are gate and up. A stack without routing has a matrix for each head."""
    tensors, tokens, gated = launch.tensors, launch.tokens, activation is not None
    partials, expert_tiles = tensors[PARTIALS], tensors[EXPERT_TILES]
    weight = targets[0][0].weight
    # An unused pointer is some buffer of the right type, so that it makes no new variant of a kernel.
    three = [*targets, targets[0], targets[0]][:3]
    weights = tuple(tensors[linear.weight.name] for linear, _ in three)
    biases = tuple(tensors[linear.bias.name] if linear.bias else partials for linear, _ in three)
    biased = sum(1 << index for index, (linear, _) in enumerate(targets) if linear.bias)
    ending = (
        tuple(tensors[out] for _, out in three),
        tuple(linear.weight.rows for linear, _ in three),
        int(add),
        float(scale),
    )
    used, heads = (routing.router.used, 1) if routing else (0, weight.experts)
    ids = tensors[routing.ids] if routing else expert_tiles
    slots = tokens * max(used, heads)
    tiling = _choose_tiling(slots, weight, any(linear.weight.weight_type.quantized for linear, _ in targets))
    tiles = heads * ceil_div(slots // heads, tiling.slots)
    blocks = sum(ceil_div(linear.weight.rows, tiling.rows) for linear, _ in targets[: 1 if gated else 3])

    shares = 1
    if slots == tokens and not routing:
        steps = ceil_div(weight.columns, tiling.step)
        room = SPLIT_FLOATS // (slots * blocks * tiling.rows * (1 + gated))
        most = max(1, min(MAX_SHARES, room, tiling.programs // (tiles * blocks)))
        shares = ceil_div(steps, ceil_div(steps, most))
    elif routing and tiling.slots > 1:
        held = weights[0].numel() // (weight.packed_bytes // weight.experts)
        tiles = slots // tiling.slots + min(held, weight.experts)
        expert_tiles[:1].zero_()
        launch.on_grid(product.group_by_expert, held)(used, ids, expert_tiles, tiling.slots, ROW_BLOCK)

    in_parts = shares > 1 or (routing is not None and add)
    launch.on_grid(product.product, tiles, blocks, shares)(
        tensors[x], weight.columns, weights, biases, biased, *ending, int(in_parts), partials,
        heads, used, used if routing and gated else 1, ids, expert_tiles,
        weight.weight_type, targets[1][0].weight.weight_type if gated else None, activation,
        tiling.slots, tiling.rows, tiling.step, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    if in_parts:
        launch.on_grid(product.combine, tokens, blocks)(
            *ending, partials, used or shares, int(used > 0), ids,
            tensors[routing.weights] if routing else partials, activation, tiling.rows, num_warps=1,
        )  # fmt: skip
