"""The gated delta rule of `Recur`: its convolution, then token by token or in chunks on tensor cores.

The last axis of each grid is the sequence. A program reads its part of the source slot before it writes any
target, and no other program touches that part. Arguments that end in `_word` are offsets into the step
descriptor.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from placement import triton_scratch
from runtime.gpu.triton_kernels.functions import function_of

CHUNK = tl.constexpr(triton_scratch.CHUNK_TOKENS)
DOUBLINGS = tl.constexpr(triton_scratch.CHUNK_TOKENS.bit_length() - 1)
SCAN = tl.constexpr(512)
_WORDS = ["count_word", "sequences_word", "sources_word", "targets_word"]


@dataclass(frozen=True)
class Rule:
    """The sizes of a `DeltaRule`, as one compile-time constant. Triton 3.6 would take a tuple apart."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    tiled: bool
    channels: int
    taps: int
    state_floats: int


@triton.jit
def _own_tokens(step: tl.tensor, count_word: tl.tensor, sequences_word: tl.tensor) -> tl.tuple:
    """The first token of this program's sequence, and the end."""
    count, first, end = tl.load(step + count_word), 0, 0
    for start in range(0, count, SCAN):
        token = start + tl.arange(0, SCAN)
        owner = tl.load(step + sequences_word + token, token < count, tl.num_programs(2))
        first += tl.sum((owner < tl.program_id(2)).to(tl.int32))
        end += tl.sum((owner <= tl.program_id(2)).to(tl.int32))
    return first, end


@triton.jit
def _in_slot(places: tl.tensor, slot: tl.tensor, rule: tl.constexpr) -> tl.tensor:
    return places + slot.to(tl.int64) * rule.state_floats


@triton.jit(do_not_specialize=_WORDS)
def convolve(
    step: tl.tensor,
    count_word: tl.int32,
    sequences_word: tl.int32,
    sources_word: tl.int32,
    targets_word: tl.int32,
    inputs: tl.tensor,
    taps: tl.tensor,
    epsilon: tl.float32,
    state: tl.tensor,
    convolved: tl.tensor,
    rule: tl.constexpr,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Grid: the heads of queries, keys and values; 1; sequences. Leaves queries and keys normalised."""
    first, end = _own_tokens(step, count_word, sequences_word)
    if first == end:
        return
    held: tl.constexpr = rule.taps - 1
    head, index = tl.program_id(0), tl.arange(0, PADDED)[None, :]
    paired = tl.minimum(head, 2 * rule.key_heads)
    is_value = paired == 2 * rule.key_heads
    channel = paired * rule.key_size + (head - paired) * rule.value_size + index
    inside = index < tl.where(is_value, rule.value_size, rule.key_size)
    history = state + (rule.state_floats - held * rule.channels) + channel
    source = tl.load(step + sources_word + tl.program_id(2))
    earlier: tl.tuple = ()
    for age in tl.static_range(held):
        earlier += (
            tl.load(_in_slot(history, source, rule) + age * rule.channels, inside & (source >= 0), 0.0),
        )
    tl.debug_barrier()  # threads share a channel, and a target may be the source
    for start in range(first, end, TOKENS):
        token = start + tl.arange(0, TOKENS)[:, None]
        live = (token < end) & inside
        target = tl.load(step + targets_word + token, token < end, -1)
        shifted: tl.tuple = ()
        for tap in tl.static_range(held + 1):
            read = token - held + tap
            shifted += (tl.load(inputs + read * rule.channels + channel, live & (read >= first), 0.0),)
        sums = tl.zeros((TOKENS, PADDED), tl.float32)
        for tap in tl.static_range(held + 1):
            values = shifted[tap]
            for age in tl.static_range(tap, held):
                values = tl.where(token - first + tap == age, earlier[age], values)
            sums += values * tl.load(taps + tap * rule.channels + channel, inside, 0.0)
            if tap > 0:
                tl.store(
                    _in_slot(history, target, rule) + (tap - 1) * rule.channels,
                    values,
                    inside & (target >= 0),
                )
        sums = function_of(sums, "silu")
        factor = tl.rsqrt(tl.sum(sums * sums, 1, keep_dims=True) + epsilon)
        factor *= tl.where(head < rule.key_heads, rule.key_size**-0.5, 1.0)
        tl.store(convolved + token * rule.channels + channel, sums * tl.where(is_value, 1.0, factor), live)


@triton.jit
def _queries_and_keys(
    convolved: tl.tensor, token: tl.tensor, live: tl.tensor, index: tl.tensor, rule: tl.constexpr
) -> tl.tuple:
    """Of this program's head."""
    head = tl.program_id(1)
    key_head = head % rule.key_heads if rule.tiled else head // (rule.heads // rule.key_heads)
    queries = convolved + token * rule.channels + key_head * rule.key_size + index
    live &= index < rule.key_size
    return tl.load(queries, live, 0.0), tl.load(queries + rule.key_heads * rule.key_size, live, 0.0)


@triton.jit
def _log_decays_and_strengths(
    gates: tl.tuple, token: tl.tensor, live: tl.tensor, rule: tl.constexpr
) -> tl.tuple:
    """`gates` are the decays, their bias, their scale and the strengths."""
    decays, bias, scale, strengths = gates
    head = tl.program_id(1)
    decay = tl.load(decays + token * rule.heads + head, live, 0.0) + tl.load(bias + head)
    strength = tl.sigmoid(tl.load(strengths + token * rule.heads + head, live, 0.0))
    return tl.where(live, function_of(decay, "softplus") * tl.load(scale + head), 0.0), strength


@triton.jit
def _record(systems: tl.tensor, token: tl.tensor, rule: tl.constexpr) -> tl.tensor:
    """A token's row of its chunk's solution, and then of the chunk's attention, for this program's head."""
    return systems + (token * rule.heads + tl.program_id(1)) * (2 * CHUNK) + tl.arange(0, CHUNK)[None, :]


@triton.jit(do_not_specialize=_WORDS[:2])
def solve_chunks(
    step: tl.tensor,
    count_word: tl.int32,
    sequences_word: tl.int32,
    convolved: tl.tensor,
    gates: tl.tuple,
    systems: tl.tensor,
    rule: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Grid: chunks of a sequence, heads, sequences. All that can be known of a chunk without the state.

    A token's change to the state is linear in the earlier tokens' changes: a triangular system. Its inverse
    grows from the diagonal in blocks that double, which is as stable as substitution and needs only dots.
    """
    first, end = _own_tokens(step, count_word, sequences_word)
    start = first + tl.program_id(0) * CHUNK
    if start >= end:
        return
    offset = tl.arange(0, CHUNK)
    row, column = offset[:, None], offset[None, :]
    token, live = start + row, start + row < end
    queries, keys = _queries_and_keys(convolved, token, live, tl.arange(0, PADDED)[None, :], rule)
    logs, strengths = _log_decays_and_strengths(gates, start + offset, start + offset < end, rule)
    logs = tl.cumsum(logs)
    between = tl.where(column <= row, tl.exp(logs[:, None] - logs[None, :]), 0.0)
    tl.store(_record(systems, token, rule) + CHUNK, tl.dot(queries, tl.trans(keys)) * between, live)
    overlaps = tl.dot(keys, tl.trans(keys)) * between * strengths[:, None]
    inverse = tl.where(row == column, 1.0, tl.where(row ^ column == 1, -overlaps, 0.0))
    for level in range(1, DOUBLINGS):
        corners = tl.where((row ^ column) >> level == 1, overlaps, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners), inverse)
    tl.store(_record(systems, token, rule), inverse * strengths[None, :], live)


@triton.jit
def _item(vector: tl.tensor, place: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, CHUNK) == place, vector, 0))


@triton.jit
def _state_after(
    matrix: tl.tensor, keys: tl.tensor, changes: tl.tensor, logs: tl.tensor, last: tl.tensor
) -> tl.tensor:
    """From the state before a chunk, that after its token `last`."""
    log = _item(logs, last)
    kept = tl.where(tl.arange(0, CHUNK) <= last, tl.exp(log - logs), 0.0)
    return tl.dot(tl.trans(keys), changes * kept[:, None], matrix * tl.exp(log))


@triton.jit(do_not_specialize=_WORDS)
def recur(
    step: tl.tensor,
    count_word: tl.int32,
    sequences_word: tl.int32,
    sources_word: tl.int32,
    targets_word: tl.int32,
    convolved: tl.tensor,
    gates: tl.tuple,
    systems: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    rule: tl.constexpr,
    PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Grid: blocks of a state's columns, heads, sequences. The block stays in registers throughout.

    It advances by a token, or by a chunk if there are `systems` from `solve_chunks`.
    """
    first, end = _own_tokens(step, count_word, sequences_word)
    if first == end:
        return
    head, index = tl.program_id(1), tl.arange(0, PADDED)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_row = column < rule.value_size
    inside = (index < rule.key_size)[:, None] & in_row
    places = state + ((head * rule.key_size + index[:, None]) * rule.value_size + column)
    source = tl.load(step + sources_word + tl.program_id(2))
    matrix = tl.load(_in_slot(places, source, rule), inside & (source >= 0), 0.0)
    values = convolved + (2 * rule.key_heads * rule.key_size + head * rule.value_size + column)
    results = out + (head * rule.value_size + column)
    width: tl.constexpr = rule.heads * rule.value_size
    if systems is None:
        for token in range(first, end):
            query, key = _queries_and_keys(convolved, token, True, index[:, None], rule)
            log, strength = _log_decays_and_strengths(gates, token, True, rule)
            value = tl.load(values + token * rule.channels, in_row, 0.0)
            target = tl.load(step + targets_word + token)
            matrix *= tl.exp(log)
            matrix += key * ((value - tl.sum(key * matrix, 0, keep_dims=True)) * strength)
            tl.store(results + token * width, tl.sum(query * matrix, 0, keep_dims=True), in_row)
            tl.store(_in_slot(places, target, rule), matrix, inside & (target >= 0))
    else:
        offset = tl.arange(0, CHUNK)
        for start in range(first, end, CHUNK):
            tokens, present = start + offset, start + offset < end
            rows, live = tokens[:, None], present[:, None]
            queries, keys = _queries_and_keys(convolved, rows, live, index[None, :], rule)
            logs = tl.cumsum(_log_decays_and_strengths(gates, tokens, present, rule)[0])
            kept, record = tl.exp(logs)[:, None], _record(systems, rows, rule)
            surprises = (
                tl.load(values + rows * rule.channels, live & in_row, 0.0) - tl.dot(keys, matrix) * kept
            )
            changes = tl.dot(tl.load(record, live, 0.0), surprises)
            result = tl.dot(tl.load(record + CHUNK, live, 0.0), changes, tl.dot(queries, matrix) * kept)
            tl.store(results + rows * width, result, live & in_row)
            saved = tl.load(step + targets_word + tokens, present, -1) >= 0
            last = tl.min(tl.where(saved, offset, CHUNK))
            while last < CHUNK:
                slot = tl.load(step + targets_word + start + last)
                tl.store(
                    _in_slot(places, slot, rule), _state_after(matrix, keys, changes, logs, last), inside
                )
                last = tl.min(tl.where(saved & (offset > last), offset, CHUNK))
            matrix = _state_after(matrix, keys, changes, logs, CHUNK - 1)
