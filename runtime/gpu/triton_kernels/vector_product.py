"""One token times some rows of a tile, in float32. Bound by memory bandwidth.

Each pass of a loop loads for the next. Within one pass ptxas would move every load down to its use, to
save registers, and their latencies would add up.
"""

import triton
import triton.language as tl

from runtime.gpu.triton_kernels.unpack import (
    QUADS,
    SLAB,
    TILE_ROWS,
    float_pointer,
    group_terms,
    load_slab,
    quad_values,
)

FLOAT_LOADS = tl.constexpr(8)  # 128-bit loads of a thread in one pass


@triton.jit
def _load_quantized(
    kind: tl.constexpr, tile: tl.tensor, row: tl.tensor, x: tl.tensor, slab: tl.tensor, slabs: tl.tensor
) -> tl.tuple:
    slab = tl.minimum(slab, slabs - 1)  # cheaper than masking every load
    weights = load_slab(kind, tile, 0, slab, row)
    inputs: tl.tuple = ()
    for quad in tl.static_range(QUADS):
        inputs += (tl.load(x + (slab * SLAB + tl.arange(0, 4)[None, :]) + 4 * quad),)
    return weights, inputs


@triton.jit
def quantized_vector_product(
    kind: tl.constexpr,
    tile: tl.tensor,
    first_row: tl.tensor,
    x: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """float32 [ROWS], over columns start to end.

    The first axis of every tensor is the thread, which owns one slab of four rows. Weights and activations
    then have the same layout, and nothing passes between threads until the end.
    """
    stride: tl.constexpr = STEP // SLAB
    thread = tl.arange(0, stride * ROWS // 4)[:, None]
    own = thread // (ROWS // 4)
    row = first_row + thread % (ROWS // 4) * 4 + tl.arange(0, 4)[None, :]
    totals = tl.zeros(row.shape, tl.float32)
    loaded = _load_quantized(kind, tile, row, x, start // SLAB + own, end // SLAB)
    for first in range(start // SLAB, end // SLAB, stride):
        weights, inputs = loaded
        words, factors, fields = weights
        loaded = _load_quantized(kind, tile, row, x, first + stride + own, end // SLAB)
        updated = totals
        for group in tl.static_range(SLAB // kind.group):
            scale, offset = group_terms(kind, factors, fields, group)
            for quad in tl.static_range(group * kind.group // 4, (group + 1) * kind.group // 4):
                values = tl.reshape(inputs[quad], (row.shape[0], 1, 4))
                if quad == group * kind.group // 4:
                    products, sums = quad_values(kind, words, quad) * values, values
                else:
                    products, sums = tl.fma(quad_values(kind, words, quad), values, products), sums + values
            updated += tl.sum(products, 2) * scale
            updated += tl.sum(sums, 2) * offset
        totals = tl.where(first + own < end // SLAB, updated, totals)
    return tl.sum(tl.reshape(totals, (stride, ROWS)), 0)


@triton.jit
def _load_floats(
    weights: tl.tensor, x: tl.tensor, first: tl.tensor, end: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    pairs: tl.tuple = ()
    for part in tl.static_range(FLOAT_LOADS):
        column = first + part * WIDTH + tl.arange(0, WIDTH)[:, None]
        pairs += (
            (
                tl.load(weights + column * TILE_ROWS, column < end, 0.0),
                tl.load(x + column, column < end, 0.0),
            ),
        )
    return pairs


@triton.jit
def float_vector_product(
    kind: tl.constexpr,
    tile: tl.tensor,
    first_row: tl.tensor,
    x: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """float32 [ROWS], over columns start to end."""
    weights = float_pointer(kind, tile) + first_row + tl.arange(0, ROWS)[None, :]
    width: tl.constexpr = STEP // FLOAT_LOADS // kind.file_block_bytes
    totals = tl.zeros((width, ROWS), tl.float32)
    loaded = _load_floats(weights, x, start, end, width)
    for first in range(start, end, FLOAT_LOADS * width):
        pairs = loaded
        loaded = _load_floats(weights, x, first + FLOAT_LOADS * width, end, width)
        for part in tl.static_range(FLOAT_LOADS):
            totals += pairs[part][0].to(tl.float32) * pairs[part][1]
    return tl.sum(totals, 0)
