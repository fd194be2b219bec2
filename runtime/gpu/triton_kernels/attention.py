"""Attention over the paged cache. HEAD is the head size and PADDED the next power of two, at least 16.

Arguments that end in `_word` are offsets into the step descriptor.
"""

import triton
import triton.language as tl

from placement import plan

PAGE = tl.constexpr(plan.PAGE_TOKENS)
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
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Grid: tokens, KV heads. Queries are rotated in place."""
    token, kv_head, kv_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if token >= tl.load(step + count_word):
        return
    rotations = step.to(tl.pointer_type(tl.float32)) + token * rotation_words
    cosines, sines = rotations + cosines_word, rotations + sines_word
    index = tl.arange(0, PADDED)[None, :]
    start = (token * kv_heads + kv_head) * HEAD + tl.zeros((1, 1), tl.int32)
    member = tl.arange(0, PADDED_GROUP)[:, None]
    group, live = queries + start * GROUP + member * HEAD, member < GROUP
    query = _rotated(group, live, query_norm, epsilon, cosines, sines, HEAD, PADDED, PAIRS, INTERLEAVED)
    key = _rotated(keys + start, True, key_norm, epsilon, cosines, sines, HEAD, PADDED, PAIRS, INTERLEAVED)
    value = tl.load(values + start + index, index < HEAD)
    position = tl.load(step + positions_word + token)
    table = step + tables_word + tl.load(step + sequences_word + token) * table_words
    page = cache + (tl.load(table + position // PAGE).to(tl.int64) * kv_heads + kv_head) * (2 * PAGE * HEAD)
    tl.debug_barrier()  # every thread has read its partners
    tl.store(group + index, query, live & (index < HEAD))
    tl.store(page + position % PAGE * HEAD + index, value.to(tl.float16), index < HEAD)
    tl.store(page + (HEAD + index) * PAGE + position % PAGE, key.to(tl.float16), index < HEAD)


@triton.jit(
    do_not_specialize=["count_word", "positions_word", "sequences_word", "tables_word", "table_words"]
)
def attend(
    step: tl.tensor,
    count_word: tl.int32,
    positions_word: tl.int32,
    sequences_word: tl.int32,
    tables_word: tl.int32,
    table_words: tl.int32,
    queries: tl.tensor,
    cache: tl.tensor,
    scale: tl.float32,
    out: tl.tensor,
    partials: tl.tensor,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED: tl.constexpr,
    QUERIES: tl.constexpr,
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
    index, offset = tl.arange(0, PADDED), tl.arange(0, PAGE)
    inside = live[:, None] & (index < HEAD)[None, :]
    query = tl.load(queries + head[:, None] * HEAD + index[None, :], inside, 0.0)
    size = tl.maximum(tl.max(tl.abs(query), 1), 1e-20)  # divided out, so that float16 cannot overflow
    query = (query * (1 / size)[:, None]).to(tl.float16)
    to_log2 = size * (scale * 1.4426950408889634)
    position = tl.load(step + positions_word + token, live, -1)
    owner = tl.load(step + sequences_word + token, live, -1)

    peak = tl.full((QUERIES,), NO_SCORE, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    result = tl.zeros((QUERIES, PADDED), tl.float32)
    for sequence in range(tl.load(step + sequences_word + first // GROUP), tl.max(owner) + 1):
        seen = tl.where(owner == sequence, position + 1, 0)
        length = tl.max(seen)
        pages = tl.cdiv(length, PAGE)
        share_pages = tl.maximum(tl.cdiv(pages, shares), MIN_SHARE_PAGES)
        table = step + tables_word + sequence * table_words
        for number in range(share * share_pages, tl.minimum((share + 1) * share_pages, pages)):
            page = cache + (tl.load(table + number).to(tl.int64) * kv_heads + kv_head) * (2 * PAGE * HEAD)
            cached = number * PAGE + offset
            keys = tl.load(
                page + (HEAD + index[:, None]) * PAGE + offset[None, :], index[:, None] < HEAD, 0.0
            )
            written = (cached < length)[:, None] & (index < HEAD)[None, :]
            values = tl.load(page + offset[:, None] * HEAD + index[None, :], written, 0.0)
            scores = tl.dot(query, keys) * to_log2[:, None]
            scores = tl.where(cached[None, :] < seen[:, None], scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            total = total * kept + tl.sum(weights, 1)
            result = tl.dot(weights.to(tl.float16), values, result * kept[:, None])
            peak = higher

    total = tl.maximum(total, 1.0)  # it is less only where a share saw nothing
    result *= (1 / total)[:, None]
    if shares == 1:
        tl.store(out + head[:, None] * HEAD + index[None, :], result, inside)
    else:
        record = partials + (head * shares + share) * (HEAD + RECORD_TAIL)
        tl.store(record[:, None] + index[None, :], result, inside)
        tl.store(record + HEAD, peak + tl.log2(total), live)


@triton.jit(do_not_specialize=["count_word", "shares"])
def merge_shares(
    step: tl.tensor,
    count_word: tl.int32,
    partials: tl.tensor,
    shares: tl.int32,
    out: tl.tensor,
    HEAD: tl.constexpr,
    PADDED: tl.constexpr,
    MAX_SHARES: tl.constexpr,
) -> None:
    """Grid: tokens, heads."""
    if tl.program_id(0) >= tl.load(step + count_word):
        return
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    share, index = tl.arange(0, MAX_SHARES)[:, None], tl.arange(0, PADDED)
    record = partials + (head * shares + share) * (HEAD + RECORD_TAIL)
    logs = tl.load(record + HEAD, share < shares, NO_SCORE)
    weights = tl.exp2(logs - tl.max(logs))
    results = tl.load(record + index[None, :], (share < shares) & (index < HEAD)[None, :], 0.0)
    tl.store(out + head * HEAD + index, tl.sum(results * (weights / tl.sum(weights)), 0), index < HEAD)
