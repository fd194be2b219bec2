"""The small operations. A program handles one block of values."""

import triton
import triton.language as tl

from runtime.gpu.triton_kernels.functions import function_of
from runtime.gpu.triton_kernels.unpack import SLAB, TILE_ROWS, float_pointer, slab_weights, tile_bytes


@triton.jit(do_not_specialize=["count_word", "ids_word"])
def embed(
    step: tl.tensor,
    count_word: tl.int32,
    ids_word: tl.int32,
    table: tl.tensor,
    width: tl.int32,
    scale: tl.float32,
    out: tl.tensor,
    kind: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    if token >= tl.load(step + count_word):
        return
    row = tl.load(step + ids_word + token)
    tile = table + (row // TILE_ROWS).to(tl.int64) * tile_bytes(kind, width)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if kind.quantized:
        slab = tl.program_id(1) * (BLOCK // SLAB) + tl.arange(0, BLOCK // SLAB)[:, None]
        values = slab_weights(kind, tile, 0, tl.minimum(slab, width // SLAB - 1), row % TILE_ROWS)
        values = tl.reshape(values, (BLOCK,))
    else:
        values = tl.load(float_pointer(kind, tile) + column * TILE_ROWS + row % TILE_ROWS, column < width)
    tl.store(out + token * width + column, values.to(tl.float32) * scale, column < width)


@triton.jit(do_not_specialize=["count_word", "index_word"])
def gather(
    step: tl.tensor,
    count_word: tl.int32,
    index_word: tl.int32,
    x: tl.tensor,
    width: tl.int32,
    out: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(step + count_word):
        return
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + tl.load(step + index_word + row) * width + column, column < width)
    tl.store(out + row * width + column, values, column < width)


@triton.jit(do_not_specialize=["count_word", "heads", "add"])
def norm(
    step: tl.tensor,
    count_word: tl.int32,
    heads: tl.int32,
    x: tl.tensor,
    weight: tl.tensor,
    width: tl.int32,
    epsilon: tl.float32,
    add: tl.int32,
    out: tl.tensor,
    RUNS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Grid: blocks of runs. A run is a row, or one head of it."""
    run, column = tl.program_id(0) * RUNS + tl.arange(0, RUNS)[:, None], tl.arange(0, PADDED)[None, :]
    place, inside = run * width + column, (run < tl.load(step + count_word) * heads) & (column < width)
    values = tl.load(x + place, inside, 0.0)
    weights = tl.load(weight + column, column < width)
    before = tl.load(out + place, inside & (add == 1), 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + epsilon)
    tl.store(out + place, before + values * weights, inside)


@triton.jit(do_not_specialize=["count_word"])
def activate(
    step: tl.tensor,
    count_word: tl.int32,
    x: tl.tensor,
    times: tl.tensor,
    factor: tl.tensor,
    width: tl.int32,
    scale: tl.float32,
    out: tl.tensor,
    FUNCTION: tl.constexpr,
    BROADCAST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: blocks of all rows' values."""
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = place < tl.load(step + count_word) * width
    values = function_of(tl.load(x + (place // width if BROADCAST else place), inside), FUNCTION)
    if times is not None:
        values *= tl.load(times + place, inside)
    if factor is not None:
        values *= tl.load(factor)
    tl.store(out + place, values * scale, inside)
