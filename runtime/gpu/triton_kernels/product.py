"""The one kernel behind every product, and the two that assist it.

A launch has up to three targets of one weight type, whose blocks of ROWS rows follow each other in the
grid. With `up_kind`, the first two are gate and up instead. A slot is a row of the result: a token, or
one of a token's experts or heads. Whatever is cheap to decide at run time is, so that variants are few.
"""

import triton
import triton.language as tl

from runtime.gpu.triton_kernels.functions import gated
from runtime.gpu.triton_kernels.matrix_product import float_matrix_product, quantized_matrix_product
from runtime.gpu.triton_kernels.unpack import TILE_ROWS, tile_bytes
from runtime.gpu.triton_kernels.vector_product import float_vector_product, quantized_vector_product


@triton.jit
def _locate(rows: tl.tuple, block: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """The target that a block belongs to, and the block's first row in it."""
    second = tl.cdiv(rows[0], ROWS)
    third = second + tl.cdiv(rows[1], ROWS)
    target = (block >= second).to(tl.int32) + (block >= third).to(tl.int32)
    return target, (block - tl.where(target == 0, 0, tl.where(target == 1, second, third))) * ROWS


@triton.jit
def _pick(three: tl.tuple, target: tl.tensor) -> tl.tensor:
    return tl.where(target == 0, three[0], tl.where(target == 1, three[1], three[2]))


@triton.jit
def _multiply(
    kind: tl.constexpr,
    stack: tl.tensor,
    expert: tl.tensor,
    rows: tl.tensor,
    first_row: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """float32 [slots, ROWS], over this program's share of the columns."""
    share = tl.cdiv(tl.cdiv(columns, STEP), tl.num_programs(2)) * STEP
    start = tl.program_id(2) * share
    end = tl.minimum(start + share, columns)
    tiles, tile = tl.cdiv(rows, TILE_ROWS), first_row // TILE_ROWS
    matrix = stack + (expert.to(tl.int64) * tiles + tile) * tile_bytes(kind, columns)
    if len(x.shape) == 0:
        vector: tl.constexpr = quantized_vector_product if kind.quantized else float_vector_product
        in_tile = tl.multiple_of(first_row % TILE_ROWS, ROWS)
        result = vector(kind, matrix, in_tile, x, start, end, ROWS, STEP)[None, :]
    else:
        many: tl.constexpr = quantized_matrix_product if kind.quantized else float_matrix_product
        result = tl.trans(many(kind, matrix, tiles - 1 - tile, x, live, columns, start, end, ROWS, STEP))
    return result


@triton.jit
def _finish(
    sums: tl.tensor,
    outs: tl.tuple,
    rows: tl.tuple,
    target: tl.tensor,
    slot: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    add: tl.tensor,
    scale: tl.tensor,
) -> None:
    live &= row < _pick(rows, target)
    out = _pick(outs, target) + slot.to(tl.int64) * _pick(rows, target) + row
    tl.store(out, sums * scale + tl.load(out, live & (add == 1), 0.0), live)


@triton.jit(do_not_specialize=["count_word", "heads", "used", "slots_per_input", "biased", "add", "in_parts"])
def product(
    step: tl.tensor,
    count_word: tl.int32,
    x: tl.tensor,
    columns: tl.int32,
    weights: tl.tuple,
    biases: tl.tuple,
    biased: tl.int32,
    outs: tl.tuple,
    rows: tl.tuple,
    add: tl.int32,
    scale: tl.float32,
    in_parts: tl.int32,
    partials: tl.tensor,
    heads: tl.int32,
    used: tl.int32,
    slots_per_input: tl.int32,
    ids: tl.tensor,
    expert_tiles: tl.tensor,
    kind: tl.constexpr,
    up_kind: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Grid: tiles of slots, blocks of rows, shares of the columns. `used` is 0 without experts.

    With several `heads`, they take the tiles in turn. Bit i of `biased` says whether target i has a bias.
    With `in_parts`, the sums go to `partials` as [slot][share][block][gate, up][ROWS], for `combine`.
    """
    tile, block, blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if SLOTS > 1:  # programs that run together then share both inputs and weights in the L2 cache
        order = block * tl.num_programs(0) + tile
        tile, block = tl.swizzle2d(order // blocks, order % blocks, tl.num_programs(0), blocks, 8)
    head = tile % heads
    first = (tile - head) * SLOTS + head
    slot = first + tl.arange(0, SLOTS) * heads
    count = tl.load(step + count_word) * tl.maximum(used, heads)
    if SLOTS > 1:  # noqa: SIM102 (only the outer condition is a compile-time constant)
        if used > 0:
            listed = tile < tl.load(expert_tiles)
            first = tl.load(expert_tiles + 1 + first, listed, count)
            slot = tl.load(expert_tiles + 1 + slot, listed, count)
    expert = tl.load(ids + first, (used > 0) & (first < count), head)
    if (first >= count) | (expert < 0):
        return

    live = slot < count
    inputs = x + ((first if SLOTS == 1 else slot) // slots_per_input).to(tl.int64) * columns
    target, first_row = _locate(rows, block, ROWS)
    height = _pick(rows, target)
    stack = _pick(weights, target)
    sums = _multiply(kind, stack, expert, height, first_row, inputs, live, columns, ROWS, STEP)
    if up_kind is not None:
        up_sums = _multiply(up_kind, weights[1], expert, height, first_row, inputs, live, columns, ROWS, STEP)

    slot, live, row = slot[:, None], live[:, None], tl.arange(0, ROWS)[None, :]
    bias, takes_bias = expert * height + first_row + row, (first_row + row < height) & (tl.program_id(2) == 0)
    sums += tl.load(_pick(biases, target) + bias, takes_bias & (biased >> target & 1 == 1), 0.0)
    if up_kind is not None:
        up_sums += tl.load(biases[1] + bias, takes_bias & (biased & 2 == 2), 0.0)
    if in_parts:
        part = slot.to(tl.int64) * tl.num_programs(2) + tl.program_id(2)
        out = partials + (part * blocks + block) * (ROWS if up_kind is None else 2 * ROWS) + row
        tl.store(out, sums, live)
        if up_kind is not None:
            tl.store(out + ROWS, up_sums, live)
    else:
        if up_kind is not None:
            sums = gated(sums, up_sums, ACTIVATION)
        _finish(sums, outs, rows, target, slot, first_row + row, live, add, scale)


@triton.jit(do_not_specialize=["count_word", "add", "parts", "routed"])
def combine(
    step: tl.tensor,
    count_word: tl.int32,
    outs: tl.tuple,
    rows: tl.tuple,
    add: tl.int32,
    scale: tl.float32,
    partials: tl.tensor,
    parts: tl.int32,
    routed: tl.int32,
    ids: tl.tensor,
    expert_weights: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Add up a token's parts, which are its experts or the shares of the columns. Grid: tokens, blocks."""
    token, row = tl.program_id(0), tl.arange(0, ROWS)[None, :]
    if token >= tl.load(step + count_word):
        return
    sums, up_sums = tl.zeros((8, ROWS), tl.float32), tl.zeros((8, ROWS), tl.float32)
    for first in range(0, parts, 8):
        index = first + tl.arange(0, 8)[:, None]
        part, live = token * parts + index, index < parts
        live &= tl.load(ids + part, live & (routed == 1), 0) >= 0
        block = part.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
        source = partials + block * (ROWS if ACTIVATION is None else 2 * ROWS) + row
        sums += tl.load(source, live, 0.0) * tl.load(expert_weights + part, live & (routed == 1), 1.0)
        if ACTIVATION is not None:
            up_sums += tl.load(source + ROWS, live, 0.0)
    target, first_row = _locate(rows, tl.program_id(1), ROWS)
    result = tl.sum(sums, 0)[None, :]
    if ACTIVATION is not None:
        result = gated(result, tl.sum(up_sums, 0)[None, :], ACTIVATION)
    _finish(result, outs, rows, target, token, first_row + row, True, add, scale)


@triton.jit(do_not_specialize=["count_word", "used", "tile_slots"])
def group_by_expert(
    step: tl.tensor,
    count_word: tl.int32,
    used: tl.int32,
    ids: tl.tensor,
    expert_tiles: tl.tensor,
    tile_slots: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Append one expert's slots to `expert_tiles`, padded to whole tiles with the count of slots.

    Its first word counts the tiles and starts at 0. Their order varies from run to run, but no result does.
    """
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    count = tl.load(step + count_word) * used
    found = 0
    for first in range(0, count, BLOCK):
        found += tl.sum((tl.load(ids + first + lane, first + lane < count, -1) == expert).to(tl.int32))
    if found == 0:
        return
    tiles = tl.cdiv(found, tile_slots)
    out = expert_tiles + 1 + tl.atomic_add(expert_tiles, tiles) * tile_slots
    tl.store(out + found + lane, count, found + lane < tiles * tile_slots)
    for first in range(0, count, BLOCK):
        mine = tl.load(ids + first + lane, first + lane < count, -1) == expert
        tl.store(out + tl.cumsum(mine.to(tl.int32)) - 1, first + lane, mine)
        out += tl.sum(mine.to(tl.int32))
