"""The launches of `Attend`."""

from typing import NamedTuple

from placement.plan import PAGE_TOKENS
from placement.triton_scratch import PARTIALS, SPLIT_FLOATS
from runtime.gpu.triton_kernels import attention, pages
from runtime.gpu.triton_kernels.launch import Launch, ceil_div, power_of_two
from runtime.operations import Attend

PROGRAMS = 512  # about three for each SM of the largest cards
MAX_SHARES = 64  # enough to fill a card from two KV heads
MERGED_COLUMNS = 128  # of one program
FEW_QUERIES = 64  # of one KV head


class Tiling(NamedTuple):
    queries: int
    passes: int  # of the loop, for one page
    warps: int


# By the most dimensions of a key and a value together: the tilings for few queries and for many. Triton gives
# each warp queries of its own only if a tile has as many as a value has dimensions. With wider values the
# warps share them out instead, and the tile is as large as registers and 99 KiB of shared memory allow.
TILINGS = {
    128: (Tiling(16, 1, 4), Tiling(64, 1, 4)),
    256: (Tiling(16, 1, 4), Tiling(128, 1, 8)),
    512: (Tiling(16, 1, 4), Tiling(32, 1, 4)),
    768: (Tiling(16, 2, 4), Tiling(32, 1, 8)),
    1024: (Tiling(16, 2, 4), Tiling(32, 2, 8)),
}


def attend(launch: Launch, operation: Attend) -> None:
    tensors, layout, tokens, block = launch.tensors, launch.layout, launch.tokens, operation.attention
    group = block.heads // block.kv_heads
    key_sizes, value_sizes = (
        (size, max(pages.BLOCK.value, power_of_two(size))) for size in (block.head_size, block.value_size)
    )
    form = launch.limits.kv_type, *key_sizes, *value_sizes
    queries, cache, out = tensors[operation.queries], tensors[operation.cache], tensors[operation.out]
    tables = layout.window_tables if block.window else layout.page_tables
    where = layout.positions.offset, layout.sequences.offset, tables.offset, tables.shape[1]

    _, ropes, _, pairs = layout.rotations.shape
    cosines = layout.rotations.offset + operation.rope_index * 2 * pairs
    optional = operation.keys, operation.values, block.query_norm, block.key_norm
    launch.on_grid(attention.rotate_and_append, tokens, block.kv_heads)(
        *where, cosines, cosines + pairs, ropes * 2 * pairs, queries, *map(launch.optional, optional),
        float(operation.epsilon), cache, *form, group, power_of_two(group),
        len(block.rope.frequencies), block.rope.interleaved, num_warps=4 if group <= 32 else 8,
    )  # fmt: skip

    widest = min((it for it in TILINGS if it >= key_sizes[1] + value_sizes[1]), default=max(TILINGS))
    crowded = block.latent and launch.limits.kv_type != "f16"  # unpacking for two dots fills the registers
    tiling = TILINGS[widest][tokens * group > FEW_QUERIES and not crowded]
    tiles, window = ceil_div(tokens * group, tiling.queries), block.window or launch.limits.context
    shares = min(
        MAX_SHARES,
        PROGRAMS // (tiles * block.kv_heads),
        min(window, launch.limits.context) // (attention.MIN_SHARE_PAGES.value * PAGE_TOKENS),
        SPLIT_FLOATS // (tokens * block.heads * (block.value_size + attention.RECORD_TAIL.value)),
    )
    launch.on_grid(attention.attend, tiles, block.kv_heads, max(shares, 1))(
        *where, window, queries, *map(launch.optional, (operation.latent_queries, block.sinks)), cache,
        float(block.scale), out, tensors[PARTIALS], *form, group, tiling.queries, tiling.passes,
        num_warps=tiling.warps, num_stages=3,
    )  # fmt: skip
    if shares > 1:
        launch.on_grid(
            attention.merge_shares, tokens, block.heads, ceil_div(block.value_size, MERGED_COLUMNS)
        )(tensors[PARTIALS], shares, out, block.value_size, MERGED_COLUMNS, MAX_SHARES)
