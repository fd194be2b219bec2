"""A tile of tokens times several tiles of rows, on tensor cores.

Operands are bfloat16, which has the range of float32, so no activation overflows. Sums are float32.
"""

import triton
import triton.language as tl

from runtime.gpu.triton_kernels.unpack import SLAB, TILE_ROWS, float_pointer, slab_weights, tile_bytes


@triton.constexpr_function
def adjacent_columns() -> int:
    """How many of an operand one thread holds in the layout that Triton picks. This affects only speed."""
    hopper = tl.target_info.cuda_capability_geq(9) and not tl.target_info.cuda_capability_geq(10)
    return 2 if hopper else 4


@triton.jit
def quantized_matrix_product(
    kind: tl.constexpr,
    matrix: tl.tensor,
    last_tile: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """float32 [ROWS, tokens], over columns start to end. `x` points to each token's row.

    A warp owns a tile, and a thread one slab of four rows. Rows and columns enter the dot in the order in
    which the tensor cores want them from those threads, so the weights need not leave their registers.
    """
    tl.static_assert(STEP == 4 * SLAB)
    warps: tl.constexpr = ROWS // TILE_ROWS
    run: tl.constexpr = adjacent_columns()
    thread = tl.arange(0, 32 * warps)[:, None]
    tiles = tl.minimum(thread // 32, last_tile) * tile_bytes(kind, columns)
    row = thread % 32 // 4 * 4 + tl.arange(0, 4)[None, :]
    totals = tl.zeros((ROWS, x.shape[0]), tl.float32)
    for first in range(start, end, STEP):
        slab = tl.minimum(first // SLAB + thread % 4, end // SLAB - 1)
        weights = slab_weights(kind, matrix, tiles, slab, row).to(tl.bfloat16)
        # [warp][row / 4][slab][row / 2][row][run][weight]
        weights = tl.reshape(weights, (warps, 8, 4, 2, 2, SLAB // run, run))
        weights = tl.reshape(tl.permute(weights, (3, 0, 4, 1, 5, 2, 6)), (ROWS, STEP))
        column = first + tl.arange(0, STEP)[None, :]
        values = tl.load(x[:, None] + column, live[:, None] & (column < end // SLAB * SLAB), 0.0)
        values = tl.reshape(values.to(tl.bfloat16), (x.shape[0], 4, SLAB // run, run))
        totals = tl.dot(weights, tl.reshape(tl.permute(values, (2, 1, 3, 0)), (STEP, x.shape[0])), totals)
    totals = tl.permute(tl.reshape(totals, (2, warps, 2, 8, x.shape[0])), (1, 3, 0, 2, 4))
    return tl.reshape(totals, (ROWS, x.shape[0]))


@triton.jit
def _halves(values: tl.tensor) -> tl.tuple:
    """Two bfloat16 whose sum has the first 16 significant bits of the value."""
    values = values.to(tl.float32)
    high = (values.to(tl.uint32, bitcast=True) & 0xFFFF0000).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), (values - high).to(tl.bfloat16)


@triton.jit
def float_matrix_product(
    kind: tl.constexpr,
    matrix: tl.tensor,
    last_tile: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """float32 [ROWS, tokens]. A second dot keeps every bit of F16 weights. F32, which is what routers
    have, keeps 16 bits of both weights and activations with a third."""
    row = tl.arange(0, ROWS)[:, None]
    tiles = tl.minimum(row // TILE_ROWS, last_tile) * columns * TILE_ROWS
    rows = float_pointer(kind, matrix) + (tiles + row % TILE_ROWS)
    width: tl.constexpr = STEP // kind.file_block_bytes
    totals = tl.zeros((ROWS, x.shape[0]), tl.float32)
    for first in range(start, end, width):
        column = first + tl.arange(0, width)[None, :]
        weights = tl.load(rows + column * TILE_ROWS, column < end, 0.0)
        values = tl.trans(tl.load(x[:, None] + column, live[:, None] & (column < end), 0.0))
        if kind.name != "BF16":
            weights, low_weights = _halves(weights)
            totals = tl.dot(low_weights, values.to(tl.bfloat16), totals)
        if kind.name == "F32":
            values, low_values = _halves(values)
            totals = tl.dot(weights, low_values, totals)
        totals = tl.dot(weights, values.to(tl.bfloat16), totals)
    return totals
