"""Turns an operation into launches, whose grids depend only on the plan and the padded count of tokens."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from placement.plan import PAGE_TOKENS, Plan
from placement.spec import Linear, Tensor
from placement.step_layout import Rows, step_layout
from placement.triton_scratch import EXPERT_TILES, MAX_ROW_BLOCK, MAX_TOKEN_TILE, PARTIALS, SPLIT_FLOATS
from runtime.gpu.triton_kernels import attention, product, rowwise
from runtime.operations import (
    AddProduct,
    Attend,
    Embed,
    Gate,
    Gather,
    Norm,
    Operation,
    Project,
    Route,
    Routing,
)
from runtime.step import Step

Tensors = Mapping[str, torch.Tensor]

ROW_BLOCK = 1024  # columns that a program of a small operation moves
MAX_SHARES = 32
ATTENTION_PROGRAMS = 512  # about three for each SM of the largest cards


class Tiling(NamedTuple):
    """What one program of a product takes, and the number of programs under which its columns are split."""

    slots: int
    rows: int
    step: int  # columns of one pass of the loop
    warps: int
    stages: int
    programs: int


VECTOR = Tiling(slots=1, rows=16, step=1024, warps=4, stages=1, programs=256)
FEW = Tiling(slots=16, rows=MAX_ROW_BLOCK, step=128, warps=4, stages=2, programs=512)
# With more than 32 slots Triton would have two warps unpack each quantized weight.
MANY = FEW._replace(slots=32, programs=256)
MANY_FLOAT = MANY._replace(slots=MAX_TOKEN_TILE, warps=8, stages=3)


def _choose_tiling(slots: int, experts: int, quantized: bool) -> Tiling:
    """By the slots that share a matrix, on average."""
    if slots <= max(2, experts):
        return VECTOR
    if slots <= FEW.slots * experts:
        return FEW
    return MANY if quantized else MANY_FLOAT


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _on_grid(kernel: Any, *grid: int) -> Callable[..., None]:
    return partial(kernel.run, grid=grid, warmup=False, enable_fp_fusion=True)


class TritonKernels:
    def __init__(self, plan: Plan) -> None:
        self._limits = plan.limits
        self._layout = step_layout(plan.spec, plan.limits)

    def launch(self, operation: Operation, tensors: Tensors, step: Step, tokens: int) -> None:
        if self._lacks(operation):
            raise NotImplementedError(f"no kernel for this form of {type(operation).__name__}")
        layout = self._layout
        rows = Rows.TOKENS if isinstance(operation, Embed | Attend) else operation.rows
        count = tensors["step"], layout.counts.offset + rows
        match operation:
            case Embed(table, scale, out):
                _on_grid(rowwise.embed, tokens, _ceil_div(table.columns, ROW_BLOCK))(
                    *count, layout.token_ids.offset, tensors[table.name], table.columns, float(scale),
                    tensors[out], table.weight_type, ROW_BLOCK, num_warps=1,
                )  # fmt: skip
            case Gather(_, x, width, out):
                index = layout.output_rows if rows == Rows.OUTPUTS else layout.logit_rows
                _on_grid(rowwise.gather, tokens, _ceil_div(width, ROW_BLOCK))(
                    *count, index.offset, tensors[x], width, tensors[out], ROW_BLOCK
                )
            case Norm(_, x, weight, epsilon, out):
                _on_grid(rowwise.norm, tokens)(
                    *count, tensors[x], tensors[weight.name], weight.elements, float(epsilon), tensors[out],
                    _power_of_two(weight.elements), num_warps=8,
                )  # fmt: skip
            case Route(_, scores, Routing(router, ids, weights)):
                experts = router.scores.weight.rows
                _on_grid(rowwise.route, tokens)(
                    *count, tensors[scores], tensors[ids], tensors[weights],
                    experts, router.used, router.normalized, _power_of_two(experts), num_warps=1,
                )  # fmt: skip
            case Attend():
                self._attend(operation, tensors, count, tokens)
            case Project(_, x, targets, scale):
                for name in dict.fromkeys(linear.weight.type for linear, _ in targets):
                    alike = [target for target in targets if target[0].weight.type == name]
                    for first in range(0, len(alike), 3):
                        _multiply(tensors, count, tokens, x, alike[first : first + 3], scale)
            case Gate(_, x, gate, up, out, routing):
                _multiply(tensors, count, tokens, x, [(gate, out), (up, out)], 1.0, routing, gated=True)
            case AddProduct(_, x, linear, scale, out, routing):
                _multiply(tensors, count, tokens, x, [(linear, out)], scale, routing, add=True)

    def _lacks(self, operation: Operation) -> object:
        match operation:
            case Norm():
                return operation.heads > 1 or operation.add
            case Route(routing=Routing(router=router)):
                return router.sigmoid or router.expert_scales
            case Attend(attention=block):
                quantized = self._limits.kv_type != "f16"
                return block.window or block.sinks or block.latent or not operation.keys or quantized
            case Gate(gate=gate, up=up):
                return operation.activation != "silu" or (operation.routing and (gate.bias or up.bias))
            case AddProduct():
                return operation.routing and operation.linear.bias
        return not isinstance(operation, Embed | Gather | Project)

    def _attend(
        self, operation: Attend, tensors: Tensors, count: tuple[torch.Tensor, int], tokens: int
    ) -> None:
        layout, block = self._layout, operation.attention
        group, size = block.heads // block.kv_heads, block.head_size
        padded = max(16, _power_of_two(size))
        queries, cache, out = tensors[operation.queries], tensors[operation.cache], tensors[operation.out]
        tables = layout.page_tables
        where = *count, layout.positions.offset, layout.sequences.offset, tables.offset, tables.shape[1]

        def optional(norm: Tensor | None) -> torch.Tensor | None:
            return tensors[norm.name] if norm else None

        _, ropes, _, pairs = layout.rotations.shape
        cosines = layout.rotations.offset + operation.rope_index * 2 * pairs
        _on_grid(attention.rotate_and_append, tokens, block.kv_heads)(
            *where, cosines, cosines + pairs, ropes * 2 * pairs,
            queries, tensors[operation.keys], tensors[operation.values],
            optional(block.query_norm), optional(block.key_norm), float(operation.epsilon), cache,
            group, _power_of_two(group), size, padded, len(block.rope.frequencies), block.rope.interleaved,
        )  # fmt: skip

        # Triton gives each warp queries of its own only if a tile has as many as a head has values.
        tile = 16 if tokens * group <= 64 or padded > 128 else max(64, padded)
        tiles = _ceil_div(tokens * group, tile)
        shares = min(
            MAX_SHARES,
            ATTENTION_PROGRAMS // (tiles * block.kv_heads),
            self._limits.context // (attention.MIN_SHARE_PAGES.value * PAGE_TOKENS),
            SPLIT_FLOATS // (tokens * block.heads * (size + attention.RECORD_TAIL.value)),
        )
        _on_grid(attention.attend, tiles, block.kv_heads, max(shares, 1))(
            *where, queries, cache, float(block.scale), out, tensors[PARTIALS], group, size, padded, tile,
            num_warps=max(4, tile // 16), num_stages=3,
        )  # fmt: skip
        if shares > 1:
            _on_grid(attention.merge_shares, tokens, block.heads)(
                *count, tensors[PARTIALS], shares, out, size, padded, MAX_SHARES
            )


def _multiply(
    tensors: Tensors,
    count: tuple[torch.Tensor, int],
    tokens: int,
    x: str,
    targets: Sequence[tuple[Linear, str]],
    scale: float,
    routing: Routing | None = None,
    gated: bool = False,
    add: bool = False,
) -> None:
    partials, expert_tiles = tensors[PARTIALS], tensors[EXPERT_TILES]
    weight = targets[0][0].weight
    # An unused pointer is some buffer of the right type, so that it makes no new variant of a kernel.
    three = [*targets, targets[0], targets[0]][:3]
    weights = tuple(tensors[linear.weight.name] for linear, _ in three)
    ending = (
        tuple(tensors[linear.bias.name] if linear.bias else partials for linear, _ in three),
        tuple(tensors[out] for _, out in three),
        tuple(linear.weight.rows for linear, _ in three),
        sum(1 << index for index, (linear, _) in enumerate(targets) if linear.bias),
        int(add),
        float(scale),
    )
    used = routing.router.used if routing else 0
    ids = tensors[routing.ids] if routing else expert_tiles
    slots = tokens * max(used, 1)
    quantized = any(linear.weight.weight_type.quantized for linear, _ in targets)
    tiling = _choose_tiling(slots, weight.experts, quantized)
    tiles = _ceil_div(slots, tiling.slots)
    blocks = sum(_ceil_div(linear.weight.rows, tiling.rows) for linear, _ in targets[: 1 if gated else 3])

    shares = 1
    if not routing:
        steps = _ceil_div(weight.columns, tiling.step)
        room = SPLIT_FLOATS // (slots * blocks * tiling.rows * (1 + gated))
        most = max(1, min(MAX_SHARES, room, tiling.programs // (tiles * blocks)))
        shares = _ceil_div(steps, _ceil_div(steps, most))
    elif tiling.slots > 1:
        held = weights[0].numel() // (weight.packed_bytes // weight.experts)
        tiles = slots // tiling.slots + min(held, weight.experts)
        expert_tiles[:1].zero_()
        _on_grid(product.group_by_expert, held)(*count, used, ids, expert_tiles, tiling.slots, ROW_BLOCK)

    in_parts = shares > 1 or (routing is not None and add)
    _on_grid(product.product, tiles, blocks, shares)(
        *count, tensors[x], weight.columns, weights, *ending, int(in_parts), partials,
        used, used if routing and gated else 1, ids, expert_tiles,
        weight.weight_type, targets[1][0].weight.weight_type if gated else None,
        tiling.slots, tiling.rows, tiling.step, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    if in_parts:
        _on_grid(product.combine, tokens, blocks)(
            *count, *ending, partials, used or shares, int(used > 0), ids,
            tensors[routing.weights] if routing else partials, gated, tiling.rows, num_warps=1,
        )  # fmt: skip
