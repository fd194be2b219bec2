"""Attention over the paged cache. KV is its type, KEY and VALUE the sizes of a head, as in pages.py.

Arguments that end in `_word` are offsets into the step descriptor.
"""

import triton
import triton.language as tl

from runtime.gpu.triton_kernels.pages import PAGE, halves, read_page, write_token

LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # finite, so that the difference of two is 0
MIN_SHARE_PAGES = tl.constexpr(2)
RECORD_TAIL = tl.constexpr(4)  # floats after a share's result: one is used, and four keep the alignment


@triton.jit
def _rotated(
    heads: tl.tensor,
    live: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    HEAD: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """float32 [heads, PADDED]: the heads that `heads` [heads, 1] points to, normalised and rotated."""
    index = tl.arange(0, PADDED)[None, :]
    turns = index < 2 * PAIRS
    if INTERLEAVED:
        pair, leads, partner = index // 2, index % 2 == 0, index ^ 1
    else:
        pair, leads, partner = index % PAIRS, index < PAIRS, (index + PAIRS) % (2 * PAIRS)
    values = tl.load(heads + index, live & (index < HEAD), 0.0)
    partners = tl.load(heads + partner, live & turns, 0.0)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(values * values, 1) / HEAD + epsilon)[:, None]
        values *= factor * tl.load(norm + index, index < HEAD, 0.0)
        partners *= factor * tl.load(norm + partner, turns, 0.0)
    sine = tl.load(sines + pair, turns, 0.0)
    return values * tl.load(cosines + pair, turns, 1.0) + partners * tl.where(leads, -sine, sine)


@triton.jit(
    do_not_specialize=[
        "count_word", "positions_word", "sequences_word", "tables_word", "table_words",
        "cosines_word", "sines_word", "rotation_words",
    ]
)  # fmt: skip
def rotate_and_append(
    step: tl.tensor,
    count_word: tl.int32,
    positions_word: tl.int32,
    sequences_word: tl.int32,
    tables_word: tl.int32,
    table_words: tl.int32,
    cosines_word: tl.int32,
    sines_word: tl.int32,
    rotation_words: tl.int32,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: tl.float32,
    cache: tl.tensor,
    KV: tl.constexpr,
    KEY: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Grid: tokens, KV heads. Queries are rotated in place. Without keys, nothing is appended."""
    token, kv_head, kv_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if token >= tl.load(step + count_word):
        return
    rotations = step.to(tl.pointer_type(tl.float32)) + token * rotation_words
    cosines, sines = rotations + cosines_word, rotations + sines_word
    head, index = token * kv_heads + kv_head, tl.arange(0, PADDED_KEY)[None, :]
    member = tl.arange(0, PADDED_GROUP)[:, None]
    group, live = queries + (head * GROUP + member) * KEY, member < GROUP
    query = _rotated(group, live, query_norm, epsilon, cosines, sines, KEY, PADDED_KEY, PAIRS, INTERLEAVED)
    if keys is not None:
        own = keys + head * KEY + tl.zeros((1, 1), tl.int32)
        key = _rotated(own, True, key_norm, epsilon, cosines, sines, KEY, PADDED_KEY, PAIRS, INTERLEAVED)
        dimension = tl.arange(0, PADDED_VALUE)
        value = tl.load(values + head * VALUE + dimension, dimension < VALUE, 0.0)
        position = tl.load(step + positions_word + token)
        table = step + tables_word + tl.load(step + sequences_word + token) * table_words
        page = tl.load(table + position // PAGE).to(tl.int64)
        key_half, value_half = halves(cache, page * kv_heads + kv_head, KV, KEY, VALUE)
        write_token(value_half, position % PAGE, value, KV, VALUE, False)
        write_token(key_half, position % PAGE, tl.reshape(key, (PADDED_KEY,)), KV, KEY, True)
    tl.debug_barrier()  # every thread has read its partners
    tl.store(group + index, query, live & (index < KEY))


@triton.jit
def _load_heads(
    rows: tl.tensor, head: tl.tensor, live: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    index = tl.arange(0, PADDED)[None, :]
    return tl.load(rows + head[:, None] * SIZE + index, live[:, None] & (index < SIZE), 0.0)


@triton.jit(
    do_not_specialize=[
        "count_word",
        "positions_word",
        "sequences_word",
        "tables_word",
        "table_words",
        "window",
    ]
)
def attend(
    step: tl.tensor,
    count_word: tl.int32,
    positions_word: tl.int32,
    sequences_word: tl.int32,
    tables_word: tl.int32,
    table_words: tl.int32,
    window: tl.int32,
    queries: tl.tensor,
    latent_queries: tl.tensor,
    sinks: tl.tensor,
    cache: tl.tensor,
    scale: tl.float32,
    out: tl.tensor,
    partials: tl.tensor,
    KV: tl.constexpr,
    KEY: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    PASSES: tl.constexpr,
) -> None:
    """Grid: tiles of a KV head's queries in the order [token][member], KV heads, shares of the context.

    A tile may span sequences, and takes them in turn. With several shares, each leaves its result and then
    the log2 of its total weight in `partials` [token][head][share], for `merge_shares`.
    """
    kv_head, kv_heads = tl.program_id(1), tl.num_programs(1)
    share, shares = tl.program_id(2), tl.num_programs(2)
    first, count = tl.program_id(0) * QUERIES, tl.load(step + count_word)
    if first // GROUP >= count:
        return
    token, member = (first + tl.arange(0, QUERIES)) // GROUP, (first + tl.arange(0, QUERIES)) % GROUP
    live = token < count
    head = (token * kv_heads + kv_head) * GROUP + member
    query = _load_heads(queries, head, live, KEY, PADDED_KEY)
    size = tl.maximum(tl.max(tl.abs(query), 1), 1e-20)  # divided out, so that float16 cannot overflow
    if latent_queries is not None:
        latent_query = _load_heads(latent_queries, head, live, VALUE, PADDED_VALUE)
        size = tl.maximum(tl.max(tl.abs(latent_query), 1), size)
        latent_query = (latent_query * (1 / size)[:, None]).to(tl.float16)
    query = (query * (1 / size)[:, None]).to(tl.float16)
    to_log2 = size * (scale * LOG2_E)
    position = tl.load(step + positions_word + token, live, -1)
    owner = tl.load(step + sequences_word + token, live, -1)

    peak = tl.full((QUERIES,), NO_SCORE, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    if sinks is not None:  # the first share starts from them
        peak = tl.where(share == 0, tl.load(sinks + kv_head * GROUP + member) * LOG2_E, peak)
        total += (share == 0).to(tl.float32)
    result = tl.zeros((QUERIES, PADDED_VALUE), tl.float32)
    run: tl.constexpr = PAGE // PASSES
    for sequence in range(tl.load(step + sequences_word + first // GROUP), tl.max(owner) + 1):
        ends = tl.where(owner == sequence, position + 1, 0)
        end = tl.max(ends)
        begin = tl.maximum(tl.min(tl.where(owner == sequence, ends, end)) - window, 0)
        pages = tl.maximum(tl.cdiv(tl.cdiv(end, PAGE) - begin // PAGE, shares), MIN_SHARE_PAGES)
        own = begin // PAGE + share * pages
        table = step + tables_word + sequence * table_words
        for number in range(own * PASSES, tl.minimum((own + pages) * PASSES, tl.cdiv(end, run))):
            page = tl.load(table + number // PASSES).to(tl.int64)
            key_half, value_half = halves(cache, page * kv_heads + kv_head, KV, KEY, VALUE)
            cached, slot = tl.arange(0, run) + number * run, tl.arange(0, run) + number % PASSES * run
            wanted = (cached >= begin) & (cached < end)
            keys = read_page(key_half, slot, wanted, KV, KEY, PADDED_KEY, True)
            values = read_page(value_half, slot, wanted, KV, VALUE, PADDED_VALUE, False)
            scores = tl.dot(query, keys)
            if latent_queries is not None:
                scores = tl.dot(latent_query, tl.trans(values), scores)
            seen = (cached[None, :] < ends[:, None]) & (cached[None, :] >= (ends - window)[:, None])
            scores = tl.where(seen, scores * to_log2[:, None], -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            total = total * kept + tl.sum(weights, 1)
            result = tl.dot(weights.to(tl.float16), values, result * kept[:, None])
            peak = higher

    total = tl.maximum(total, 1.0)  # it is less only where a share saw nothing
    result *= (1 / total)[:, None]
    index = tl.arange(0, PADDED_VALUE)[None, :]
    inside = live[:, None] & (index < VALUE)
    if shares == 1:
        tl.store(out + head[:, None] * VALUE + index, result, inside)
    else:
        record = partials + (head * shares + share) * (VALUE + RECORD_TAIL)
        tl.store(record[:, None] + index, result, inside)
        tl.store(record + VALUE, peak + tl.log2(total), live)


@triton.jit(do_not_specialize=["count_word", "shares"])
def merge_shares(
    step: tl.tensor,
    count_word: tl.int32,
    partials: tl.tensor,
    shares: tl.int32,
    out: tl.tensor,
    HEAD: tl.constexpr,
    COLUMNS: tl.constexpr,
    MAX_SHARES: tl.constexpr,
) -> None:
    """Grid: tokens, heads, blocks of columns."""
    if tl.program_id(0) >= tl.load(step + count_word):
        return
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    share, index = tl.arange(0, MAX_SHARES)[:, None], tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    record = partials + (head * shares + share) * (HEAD + RECORD_TAIL)
    logs = tl.load(record + HEAD, share < shares, NO_SCORE)
    weights = tl.exp2(logs - tl.max(logs))
    results = tl.load(record + index[None, :], (share < shares) & (index < HEAD)[None, :], 0.0)
    tl.store(out + head * HEAD + index, tl.sum(results * (weights / tl.sum(weights)), 0), index < HEAD)
