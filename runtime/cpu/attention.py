"""Attention over the paged cache: append the step's keys and values, attend, and publish the result.

Each span of SPAN_TOKENS absolute positions gives a partial softmax, and partials fold together from the
first span on. A row's result is therefore the same whether one thread folds as it goes or several share
the spans, and whichever rows are scored beside it.
"""

import numpy as np

from placement.cpu_scratch import SPAN_TOKENS, SPLIT_TOKENS, THREAD_BYTES
from placement.plan import PAGE_TOKENS
from placement.weight_types import SLAB
from runtime.cpu import slabs
from runtime.cpu.addresses import Record, call, float32s, int32s, int64s, uint16s
from runtime.cpu.compiler import inline, routine
from runtime.cpu.rows import inverse_rms, publish
from runtime.cpu.team import PREPARE

BLOCK_ROWS = 128  # query rows that share a read of the cache; the largest group of heads
LARGEST_HEAD = 256
_SPAN_PAGES = SPAN_TOKENS // PAGE_TOKENS

# A thread's scratch.
_PAGES, _AHEAD, _LIMITS = 0, 256, 1024
_SCORES = 4 << 10
_MIXED = 32 << 10
_PARTIAL = 60 << 10
_QUERIES = 64 << 10
_RUNNING = _QUERIES + 4 * BLOCK_ROWS * LARGEST_HEAD
assert _RUNNING + 4 * BLOCK_ROWS * (LARGEST_HEAD + SLAB) <= THREAD_BYTES

ATTENTION = Record(
    "count positions sequences page_tables table_pages rotations rotation_stride pair_stride pairs interleaved "
    "heads kv_heads size padded queries keys values query_norm key_norm cache kernel tile_rows "
    "attended out partials context_spans heads_per_unit blocks "
    "block_count split_spans",  # these two are set for each step
    floats="epsilon scale",
)
_attention = ATTENTION.at


def append(record: int, first: int, last: int, scratch: int) -> int:
    """A unit is one token of one KV head, with its query heads."""
    layer = _attention(record)
    tokens, group, size = int32s(layer.count)[0], layer.heads // layer.kv_heads, layer.size
    if first == PREPARE:
        return tokens * layer.kv_heads
    for unit in range(first, last):
        head, token = divmod(unit, tokens)
        for query in range(head * group, (head + 1) * group):
            _rotate(record, layer.queries + 4 * (token * layer.heads + query) * size, layer.query_norm, token)
        offset, position = 4 * (token * layer.kv_heads + head) * size, int32s(layer.positions)[token]
        _rotate(record, layer.keys + offset, layer.key_norm, token)
        for column in range(0, size, SLAB):
            for index, rows in enumerate((layer.values, layer.keys)):
                values = slabs.load_first(rows + offset + 4 * column, size - column)
                slabs.store_halves(scratch + 2 * (index * LARGEST_HEAD + column), values)
        page, slot = _page(record, token, position // PAGE_TOKENS, head), position % PAGE_TOKENS
        halves, cached = uint16s(scratch), uint16s(page)
        for dimension in range(size):
            cached[slot * size + dimension] = halves[dimension]
        for dimension in range(size):
            cached[(size + dimension) * PAGE_TOKENS + slot] = halves[LARGEST_HEAD + dimension]
    return 0


@inline
def _page(record: int, token: int, index: int, head: int) -> int:
    layer = _attention(record)
    page = int32s(layer.page_tables)[int32s(layer.sequences)[token] * layer.table_pages + index]
    return layer.cache + (page * layer.kv_heads + head) * 4 * PAGE_TOKENS * layer.size


@routine
def _rotate(record: int, address: int, norm: int, token: int) -> None:
    layer, head = _attention(record), float32s(address)
    if norm:
        scale = inverse_rms(address, layer.size, layer.epsilon)
        for dimension in range(layer.size):
            head[dimension] = head[dimension] * scale * float32s(norm)[dimension]
    rotation = layer.rotations + token * layer.rotation_stride
    cosines, sines, pairs = float32s(rotation), float32s(rotation + layer.pair_stride), layer.pairs
    if layer.interleaved:
        for pair in range(pairs):
            head[2 * pair], head[2 * pair + 1] = _turn(
                head[2 * pair], head[2 * pair + 1], cosines[pair], sines[pair]
            )
    else:
        for pair in range(pairs):
            head[pair], head[pairs + pair] = _turn(head[pair], head[pairs + pair], cosines[pair], sines[pair])


@inline
def _turn(x: float, y: float, cosine: float, sine: float) -> tuple[float, float]:
    return x * cosine - y * sine, y * cosine + x * sine


def attend(record: int, first: int, last: int, scratch: int) -> int:
    """A unit is a block of one sequence's tokens under one KV head; when split, one span of that."""
    layer = _attention(record)
    if first == PREPARE:
        _divide(record, last)
        return layer.kv_heads * layer.block_count * max(layer.split_spans, 1)
    for unit in range(first, last):
        whole, span = divmod(unit, max(layer.split_spans, 1))
        head, block = divmod(whole, layer.block_count)
        start, end = int32s(layer.blocks)[block], int32s(layer.blocks)[block + 1]
        _attend_block(record, head, start, end, span, scratch)
    return 0


@inline
def _divide(record: int, threads: int) -> None:
    """List the first token of each block, and split the spans if blocks and heads are too few."""
    layer = _attention(record)
    tokens, blocks, sequences = int32s(layer.count)[0], int32s(layer.blocks), int32s(layer.sequences)
    count, deepest, block_tokens = 0, 0, BLOCK_ROWS // (layer.heads // layer.kv_heads)
    for token in range(tokens):
        if not count or sequences[token] != sequences[token - 1] or token - blocks[count - 1] == block_tokens:
            blocks[count] = token
            count += 1
        deepest = max(deepest, int32s(layer.positions)[token])
    blocks[count] = tokens
    split = (
        tokens <= SPLIT_TOKENS
        and threads > 1
        and deepest >= SPAN_TOKENS
        and count * layer.kv_heads < 8 * threads
    )
    layer.block_count, layer.split_spans = count, deepest // SPAN_TOKENS + 1 if split else 0


@routine
def _attend_block(record: int, head: int, start: int, end: int, first_span: int, scratch: int) -> None:
    layer = _attention(record)
    group, padded, partial_bytes = layer.heads // layer.kv_heads, 4 * layer.padded, 4 * (layer.padded + SLAB)
    rows, limits = (end - start) * group, int64s(scratch + _LIMITS)
    for row in range(rows):
        limits[row] = int32s(layer.positions)[start + row // group] + 1
        query = layer.queries + 4 * layer.size * _query_index(record, head, start, row)
        for column in range(0, layer.size, SLAB):
            values = slabs.load_first(query + 4 * column, layer.size - column) * layer.scale
            slabs.store(scratch + _QUERIES + row * padded + 4 * column, values)

    spans, last_page = (limits[rows - 1] - 1) // SPAN_TOKENS + 1, (limits[rows - 1] - 1) // PAGE_TOKENS
    for span in range(first_span, min(first_span + 1, spans) if layer.split_spans else spans):
        next_span, next_head = (
            (span + 1, head) if span + 1 < spans else (0, min(head + 1, layer.kv_heads - 1))
        )
        for index in range(_SPAN_PAGES + 1):
            int64s(scratch + _PAGES)[index] = _page(
                record, start, min(span * _SPAN_PAGES + index, last_page), head
            )
            int64s(scratch + _AHEAD)[index] = _page(
                record, start, min(next_span * _SPAN_PAGES + index, last_page), next_head
            )
        row, base = 0, span * SPAN_TOKENS
        while limits[row] <= base:
            row += 1
        while row < rows:
            count = (rows - row) // -((row - rows) // layer.tile_rows)  # tiles of equal size
            tokens = min(limits[row + count - 1] - base, SPAN_TOKENS)
            pages, ahead = scratch + _PAGES, scratch + _AHEAD
            call(
                layer.kernel,
                count,
                scratch + _QUERIES + row * padded,
                scratch + _SCORES,
                pages,
                ahead,
                tokens,
            )
            for index in range(count):
                seen = min(limits[row + index] - base, SPAN_TOKENS)
                _softmax(
                    scratch + _SCORES + 4 * index * SPAN_TOKENS, seen, tokens, scratch + _PARTIAL + 8 * index
                )
            call(layer.kernel, -count, scratch + _SCORES, scratch + _MIXED, pages, ahead, tokens)
            for index in range(count):
                target, fresh = scratch + _RUNNING + (row + index) * partial_bytes, span == 0
                if layer.split_spans:
                    query = _query_index(record, head, start, row + index)
                    target, fresh = (
                        layer.partials + (query * layer.context_spans + span) * partial_bytes,
                        True,
                    )
                _fold(
                    target, scratch + _MIXED + index * padded, scratch + _PARTIAL + 8 * index, padded, fresh
                )
            row += count
    if not layer.split_spans:
        for row in range(rows):
            _conclude(
                record, scratch + _RUNNING + row * partial_bytes, _query_index(record, head, start, row)
            )


@inline
def _query_index(record: int, head: int, start: int, row: int) -> int:
    """token * heads + query head, for a row of a block."""
    layer = _attention(record)
    group = layer.heads // layer.kv_heads
    return (start + row // group) * layer.heads + head * group + row % group


@inline
def _softmax(scores: int, seen: int, tokens: int, summary: int) -> None:
    """Turn the first `seen` scores into shares and the rest into zeros. `summary` gets peak and sum."""
    for token in range(seen // SLAB * SLAB, tokens, SLAB):
        slabs.store(
            scores + 4 * token, slabs.keep_first(slabs.load(scores + 4 * token), seen - token, -np.inf)
        )
    peaks, shares = slabs.filled(-np.inf), slabs.filled(0)
    for token in range(0, tokens, SLAB):
        peaks = slabs.larger(peaks, slabs.load(scores + 4 * token))
    peak = slabs.largest(peaks)
    for token in range(0, tokens, SLAB):
        values = slabs.exp2(slabs.load(scores + 4 * token) - peak)
        slabs.store(scores + 4 * token, values)
        shares = shares + values
    float32s(summary)[0], float32s(summary)[1] = peak, slabs.total(shares)


@routine
def _fold(running: int, mixed: int, summary: int, padded_bytes: int, fresh: bool) -> None:
    """Fold one span into a partial softmax, which holds mixed values and then its own summary."""
    state, span = float32s(running + padded_bytes), float32s(summary)
    if fresh:
        for offset in range(0, padded_bytes, 4 * SLAB):
            slabs.store(running + offset, slabs.load(mixed + offset))
        state[0], state[1] = span[0], span[1]
        return
    peak = max(state[0], span[0])
    old, new = slabs.exp2(slabs.filled(state[0] - peak)), slabs.exp2(slabs.filled(span[0] - peak))
    for offset in range(0, padded_bytes, 4 * SLAB):
        slabs.store(running + offset, slabs.load(running + offset) * old + slabs.load(mixed + offset) * new)
    state[0], state[1] = peak, slabs.first(old * state[1] + new * span[1])


@inline
def _conclude(record: int, running: int, query: int) -> None:
    layer = _attention(record)
    inverse = np.float32(1) / float32s(running)[layer.padded + 1]
    for column in range(0, layer.size, SLAB):
        out = layer.attended + 4 * (query * layer.size + column)
        slabs.store_first(out, slabs.load(running + 4 * column) * inverse, layer.size - column)


def gather_heads(record: int, first: int, last: int, _scratch: int) -> int:
    """Fold any split spans and publish. A unit is as many of a token's heads as end on a slab's edge."""
    layer = _attention(record)
    per_token, padded = -(-layer.heads // layer.heads_per_unit), 4 * layer.padded
    if first == PREPARE:
        return int32s(layer.count)[0] * per_token
    for unit in range(first, last):
        token, first_head = unit // per_token, unit % per_token * layer.heads_per_unit
        last_head = min(first_head + layer.heads_per_unit, layer.heads)
        for head in range(first_head, last_head if layer.split_spans else 0):
            query, step = token * layer.heads + head, padded + 4 * SLAB
            running = layer.partials + query * layer.context_spans * step
            for span in range(1, int32s(layer.positions)[token] // SPAN_TOKENS + 1):
                _fold(running, running + span * step, running + span * step + padded, padded, False)
            _conclude(record, running, query)
        row, end = layer.attended + 4 * token * layer.heads * layer.size, last_head * layer.size
        for column in range(first_head * layer.size, end, SLAB):
            publish(layer.out, token, column, slabs.load_first(row + 4 * column, end - column))
    return 0
