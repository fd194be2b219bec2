"""The small operations. A program handles one row, or one block of it."""

import triton
import triton.language as tl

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


@triton.jit(do_not_specialize=["count_word"])
def norm(
    step: tl.tensor,
    count_word: tl.int32,
    x: tl.tensor,
    weight: tl.tensor,
    width: tl.int32,
    epsilon: tl.float32,
    out: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    if row >= tl.load(step + count_word):
        return
    values = tl.load(x + row * width + column, column < width, 0.0)
    weights = tl.load(weight + column, column < width)
    values *= tl.rsqrt(tl.sum(values * values) / width + epsilon)
    tl.store(out + row * width + column, values * weights, column < width)


@triton.jit(do_not_specialize=["count_word"])
def route(
    step: tl.tensor,
    count_word: tl.int32,
    scores: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    USED: tl.constexpr,
    NORMALIZED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, expert = tl.program_id(0), tl.arange(0, BLOCK)
    if row >= tl.load(step + count_word):
        return
    score = tl.load(scores + row * EXPERTS + expert, expert < EXPERTS, -float("inf"))
    key = tl.where(score == score, score, -float("inf"))  # even NaN must give an id inside the stack
    rank = tl.full((BLOCK,), USED, tl.int32)
    for place in range(USED):
        free = rank == USED
        best = tl.max(tl.where(free, key, -float("inf")))
        rank = tl.where(expert == tl.min(tl.where(free & (key == best), expert, BLOCK)), place, rank)
    chosen = rank < USED
    share = tl.exp(score - tl.max(key))
    share /= tl.sum(tl.where(chosen, share, 0.0) if NORMALIZED else share)
    tl.store(ids + row * USED + rank, expert, chosen)
    tl.store(weights + row * USED + rank, share, chosen)
