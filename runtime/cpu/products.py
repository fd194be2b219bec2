"""Matrix products. A unit of work is a tile of 32 rows; the loops here keep its operands in cache."""

import numpy as np

from placement.cpu_scratch import SLAB_RECORD_BYTES, THREAD_BYTES
from placement.weight_types import SLAB, TILE_ROWS, WORD_BYTES
from runtime.cpu import slabs
from runtime.cpu.addresses import Record, call, float32s, int32s, int64s, uint8s
from runtime.cpu.compiler import inline, routine
from runtime.cpu.rows import operand_at, publish
from runtime.cpu.team import PREPARE
from runtime.cpu.tiles import PANEL, UNPACK
import os

TOKEN_BLOCK = int(os.environ.get("TB", 192))  # tokens multiplied by a band of tiles at once
_BAND = int(os.environ.get("BAND", 8))  # tiles
CHUNK_COLUMNS = int(
    os.environ.get("KC", 512)
)  # of a tile, used by all tokens of the block while they are in the first-level cache
_PANEL_TOKENS = int(
    os.environ.get("PT", 24)
)  # from here on, unpacking the weights once is cheaper than in each call
_AHEAD_BYTES = int(os.environ.get("AHEAD", 4096))  # prefetch distance when one call takes all tokens

# A thread's scratch.
_PANEL = 0
_INPUTS = 48 << 10  # an address for each token
_SLOTS = _INPUTS + 8 * TOKEN_BLOCK  # each token's row of the result
_SUMS = 64 << 10  # float32 [2][tile][token][32]
_SUMS_BYTES = _BAND * TOKEN_BLOCK * WORD_BYTES
assert _SUMS + 2 * _SUMS_BYTES <= THREAD_BYTES

MATRIX = Record(
    "weights bias out rows tiles tile_bytes blocks block_bytes quantized "
    "chunk_blocks block_input_bytes step_bytes kernel packed_tokens panel_tokens"
)
MATRIX_BYTES = MATRIX.dtype.itemsize
matrix_at = MATRIX.at

# STORE: each matrix writes its own `out`. GATE: two matrices make the operand `out`. ADD: one adds to its `out`.
STORE, GATE, ADD = range(3)
PRODUCT = Record(
    "action count x matrices matrix_count out experts used ids expert_weights groups", floats="scale"
)
_product = PRODUCT.at


def multiply(record: int, first: int, last: int, scratch: int) -> int:
    """A unit is a tile for one group: an expert's tokens, or a block of the step's."""
    product = _product(record)
    tokens, tiles = int32s(product.count)[0], 0
    for index in range(product.matrix_count if product.action == STORE else 1):
        tiles += matrix_at(product.matrices + index * MATRIX_BYTES).tiles
    # Experts add to the same rows, so one unit takes them all, in the order of their ids.
    shared_rows = product.used and product.action == ADD
    if first == PREPARE:
        groups = _group_by_expert(record, tokens) if product.used else -(-tokens // TOKEN_BLOCK)
        return tiles * (min(groups, 1) if shared_rows else groups)
    if shared_rows:
        for group in range(int32s(product.groups)[0]):
            _run(record, product.matrices, group, first, last, scratch)
        return 0
    while first < last:
        (group, tile), matrix = divmod(first, tiles), product.matrices
        while tile >= matrix_at(matrix).tiles:
            tile, matrix = tile - matrix_at(matrix).tiles, matrix + MATRIX_BYTES
        count = min(last - first, matrix_at(matrix).tiles - tile)
        _run(record, matrix, group, tile, tile + count, scratch)
        first += count
    return 0


@inline
def _group_by_expert(record: int, tokens: int) -> int:
    """Fill `groups`: a count; (expert, first, last) for each expert in use; then slots in the order of groups.

    A slot is token * used + rank.
    """
    product = _product(record)
    groups, ids, slots = int32s(product.groups), int32s(product.ids), tokens * product.used
    for expert in range(product.experts):
        groups[3 * expert + 3] = 0
    for slot in range(slots):
        if ids[slot] >= 0:
            groups[3 * ids[slot] + 3] += 1
    start = 3 * product.experts + 1
    for expert in range(product.experts):
        size = groups[3 * expert + 3]
        groups[3 * expert + 2] = groups[3 * expert + 3] = start
        start += size
    for slot in range(slots):
        if ids[slot] >= 0:
            groups[groups[3 * ids[slot] + 3]] = slot
            groups[3 * ids[slot] + 3] += 1
    count = 0
    for expert in range(product.experts):
        start, end = groups[3 * expert + 2], groups[3 * expert + 3]
        if start < end:
            groups[3 * count + 1], groups[3 * count + 2], groups[3 * count + 3] = expert, start, end
            count += 1
    groups[0] = count
    return count


@routine
def _run(record: int, matrix: int, group: int, first_tile: int, last_tile: int, scratch: int) -> None:
    """Some tiles of one matrix or expert, against all its tokens."""
    product, slots = _product(record), int64s(scratch + _SLOTS)
    if product.used:
        entry = int32s(product.groups + 12 * group)
        expert, start, end = entry[1], entry[2], entry[3]
    else:
        count = int32s(product.count)[0]
        groups = -(-count // TOKEN_BLOCK)
        expert, start, end = 0, count * group // groups, count * (group + 1) // groups
    while start < end:
        tokens = (end - start) // -((start - end) // TOKEN_BLOCK)  # blocks of equal size
        for token in range(tokens):
            slots[token] = int32s(product.groups)[start + token] if product.used else start + token
        for band in range(first_tile, last_tile, _BAND):
            tiles = min(_BAND, last_tile - band)
            for half in range(2 if product.action == GATE else 1):
                _sum_band(record, matrix + half * MATRIX_BYTES, expert, band, tiles, tokens, scratch, half)
            _finish_band(record, matrix, band, tiles, tokens, scratch)
        start += tokens


@routine
def _sum_band(
    record: int, address: int, expert: int, band: int, tiles: int, tokens: int, scratch: int, half: int
) -> None:
    product, matrix = _product(record), matrix_at(address)
    x, inputs, sums = operand_at(product.x), scratch + _INPUTS, scratch + _SUMS + half * _SUMS_BYTES
    for token in range(tokens):
        row = int64s(scratch + _SLOTS)[token]
        if product.used and product.action == GATE:
            row //= product.used
        int64s(inputs)[token] = (
            x.codes + row * x.code_stride if matrix.quantized else x.floats + row * x.float_stride
        )
    for tile in range(tiles):
        row = (band + tile) * TILE_ROWS
        bias = slabs.load_first(matrix.bias + 4 * row, matrix.rows - row) if matrix.bias else slabs.filled(0)
        for token in range(tokens):
            slabs.store(sums + (tile * tokens + token) * WORD_BYTES, bias)

    weights = matrix.weights + (expert * matrix.tiles + band) * matrix.tile_bytes
    if tokens <= matrix.packed_tokens:
        for tile in range(tiles):
            start, out = weights + tile * matrix.tile_bytes, sums + tile * tokens * WORD_BYTES
            call(
                matrix.kernel,
                tokens,
                start,
                matrix.blocks,
                inputs,
                0,
                out,
                start + _AHEAD_BYTES,
                matrix.step_bytes,
            )
        return
    chunk_bytes = matrix.chunk_blocks * matrix.block_bytes
    for block in range(0, matrix.blocks, matrix.chunk_blocks):
        blocks = min(matrix.chunk_blocks, matrix.blocks - block)
        for tile in range(tiles):
            start = weights + tile * matrix.tile_bytes + block * matrix.block_bytes
            ahead = start + matrix.tile_bytes
            if tile == tiles - 1:  # back to the band's first tile, or on to the next band
                more = block + blocks < matrix.blocks
                ahead = (
                    start - tile * matrix.tile_bytes + chunk_bytes
                    if more
                    else weights + tiles * matrix.tile_bytes
                )
            _sum_chunk(
                address, start, block, blocks, tokens, sums + tile * tokens * WORD_BYTES, ahead, scratch
            )


@inline
def _sum_chunk(
    address: int, weights: int, block: int, blocks: int, tokens: int, sums: int, ahead: int, scratch: int
) -> None:
    matrix, inputs = matrix_at(address), scratch + _INPUTS
    panel_calls = tokens // matrix.panel_tokens if matrix.quantized and tokens >= _PANEL_TOKENS else 0
    rest = tokens - panel_calls * matrix.panel_tokens
    calls = panel_calls - (-rest // matrix.packed_tokens)
    if panel_calls:
        call(matrix.kernel, UNPACK, weights, blocks, 0, 0, scratch + _PANEL, 0, 0)
    offset, token = block * matrix.block_input_bytes, 0
    step, share = -(-matrix.step_bytes // calls), blocks * matrix.block_bytes // calls
    for index in range(calls):
        count = matrix.panel_tokens if index < panel_calls else (tokens - token) // (calls - index)
        variant, source, length = count, weights, blocks
        if index < panel_calls:
            variant, source, length = (
                PANEL,
                scratch + _PANEL,
                blocks * matrix.block_input_bytes // SLAB_RECORD_BYTES,
            )
        out = sums + token * WORD_BYTES
        call(
            matrix.kernel,
            variant,
            source,
            length,
            inputs + 8 * token,
            offset,
            out,
            ahead + index * share,
            step,
        )
        token += count


@inline
def _finish_band(record: int, address: int, band: int, tiles: int, tokens: int, scratch: int) -> None:
    product, matrix = _product(record), matrix_at(address)
    for token in range(tokens):
        row, scale = int64s(scratch + _SLOTS)[token], product.scale
        if product.used and product.action == ADD:
            row, scale = row // product.used, scale * float32s(product.expert_weights)[row]
        for tile in range(tiles):
            sums, column = scratch + _SUMS + (tile * tokens + token) * WORD_BYTES, (band + tile) * TILE_ROWS
            values = slabs.load(sums)
            if product.action == GATE:
                sigmoid_divisor = slabs.exp2(values * np.float32(-1.4426950408889634)) + np.float32(1)
                publish(product.out, row, column, values / sigmoid_divisor * slabs.load(sums + _SUMS_BYTES))
                continue
            out, values = matrix.out + 4 * (row * matrix.rows + column), values * scale
            if product.action == ADD:
                values = values + slabs.load_first(out, matrix.rows - column)
            slabs.store_first(out, values, matrix.rows - column)


# `item` is the bytes of a floating-point weight, negated for bfloat16. The rest describe a panel.
EMBED = Record("count token_ids matrix columns item terms group has_min bias signed", floats="scale")
_embed = EMBED.at


def embed_rows(record: int, first: int, last: int, scratch: int) -> int:
    """A unit is a token. Its row is picked out of the whole tile."""
    embed = _embed(record)
    if first == PREPARE:
        return int32s(embed.count)[0]
    matrix = matrix_at(embed.matrix)
    for token in range(first, last):
        tile, row = divmod(int32s(embed.token_ids)[token], TILE_ROWS)
        out, source = (
            float32s(matrix.out + 4 * token * embed.columns),
            matrix.weights + tile * matrix.tile_bytes,
        )
        width = embed.columns // matrix.blocks
        for block in range(matrix.blocks):
            weights = source + block * matrix.block_bytes
            if matrix.quantized:
                call(matrix.kernel, UNPACK, weights, 1, 0, 0, scratch, 0, 0)
                for column in range(width):
                    out[block * width + column] = (
                        _panel_weight(record, scratch + 4 * row, column) * embed.scale
                    )
            else:
                if embed.item == 4:
                    slabs.store(scratch, slabs.load(weights))
                else:
                    slabs.store(
                        scratch,
                        slabs.load_halves(weights) if embed.item == 2 else slabs.load_bfloats(weights),
                    )
                out[block] = float32s(scratch)[row] * embed.scale
    return 0


@inline
def _panel_weight(record: int, row: int, column: int) -> np.float32:
    embed = _embed(record)
    slab, within = row + column // SLAB * (embed.terms + SLAB // 4) * WORD_BYTES, column % SLAB
    byte = uint8s(slab + (embed.terms + within // 4) * WORD_BYTES)[within % 4]
    level = np.int64(np.int8(byte)) if embed.signed else np.int64(byte) - embed.bias
    terms = slab + (WORD_BYTES if within >= embed.group else 0)
    weight = float32s(terms)[0] * np.float32(level)
    return weight + float32s(terms + embed.terms // 2 * WORD_BYTES)[0] if embed.has_min else weight
