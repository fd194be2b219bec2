"""Emits the innermost loops of attention: a few query rows against the cached pages of one span."""

from collections.abc import Sequence
from typing import NamedTuple

from placement.cpu_scratch import SPAN_TOKENS, padded_head
from placement.plan import PAGE_TOKENS
from runtime.cpu.emitter import CACHE_LINE, F32, I64, Emitter, Pointer, Value, Variable
from runtime.cpu.lowerings import Lowering
from runtime.cpu.tiles import add_outer_product, load_floats


class Arguments(NamedTuple):
    variant: Value  # rows to score against keys; negated, rows to mix values for
    rows: Value  # float32 [row][padded head] queries, or [row][SPAN_TOKENS] probabilities
    out: Value  # float32 [row][SPAN_TOKENS] scores, or [row][padded head] mixed values
    pages: Value  # the address of this head in each page; the last is repeated once more
    ahead: Value  # the same for the pages whose keys are read next
    tokens: Value


def emit_attention(emitter: Emitter, lowering: Lowering, head_size: int, arguments: Sequence[Value]) -> None:
    given, most = Arguments(*arguments), len(lowering.float_tile)
    for variant in emitter.cases(given.variant, [rows for rows in range(-most, most + 1) if rows]):
        (_score if variant > 0 else _mix)(emitter, lowering, head_size, abs(variant), given)


def _entry(addresses: Value, index: Value) -> Pointer:
    return Pointer((Pointer(addresses) + index * 8).load(I64))


def _zeros(emitter: Emitter, lowering: Lowering, rows: int, vectors: int) -> list[list[Variable]]:
    return [[Variable(emitter.number(0, F32, lowering.lanes)) for _ in range(vectors)] for _ in range(rows)]


def _store(sums: list[list[Variable]], first: Pointer, row_floats: int) -> None:
    for row, totals in enumerate(sums):
        for vector, total in enumerate(variable.get() for variable in totals):
            (first + 4 * (row * row_floats + vector * total.lanes)).store(total)


def _score(emitter: Emitter, lowering: Lowering, head_size: int, rows: int, given: Arguments) -> None:
    """Lanes are tokens. Prefetches the values of the same pages."""
    lanes, vectors = lowering.lanes, lowering.float_tile[rows - 1]
    passes = PAGE_TOKENS // (lanes * vectors)
    together = 2 if passes == 1 and rows * vectors < 8 else 1  # pages; enough sums to hide their latency
    tokens = together * PAGE_TOKENS
    with (
        emitter.loop(given.tokens + (tokens - 1) >> tokens.bit_length() - 1) as step,
        emitter.loop(passes) as part,
    ):
        pages = [_entry(given.pages, step * together + index) for index in range(together)]
        sums, first = _zeros(emitter, lowering, rows, together * vectors), part * (lanes * vectors)
        with emitter.loop(head_size) as dimension:
            keys = []
            for page in pages:
                (page + (part * head_size + dimension) * (CACHE_LINE // passes)).prefetch(2)
                line = page + ((dimension + head_size) * PAGE_TOKENS + first) * 2
                keys += [load_floats(line + 2 * lanes * vector, "F16", lowering) for vector in range(vectors)]
            queries = Pointer(given.rows) + dimension * 4
            add_outer_product(sums, keys, [queries + 4 * row * padded_head(head_size) for row in range(rows)])
        _store(sums, Pointer(given.out) + (step * tokens + first) * 4, SPAN_TOKENS)


def _mix(emitter: Emitter, lowering: Lowering, head_size: int, rows: int, given: Arguments) -> None:
    """Lanes are dimensions; those past the head's end hold rubbish. Prefetches the next keys."""
    lanes, width = lowering.lanes, padded_head(head_size)
    most_sums = lowering.float_tile[-1] * len(lowering.float_tile)
    vectors = max(
        count for count in (1, 2, 4, 8) if count * rows <= most_sums and width % (count * lanes) == 0
    )
    passes = width // (vectors * lanes)
    with emitter.loop(passes) as part:
        sums, first = _zeros(emitter, lowering, rows, vectors), part * (lanes * vectors)
        with emitter.loop(given.tokens + (PAGE_TOKENS - 1) >> PAGE_TOKENS.bit_length() - 1) as index:
            page, next_keys = (
                _entry(given.pages, index),
                _entry(given.ahead, index) + 2 * PAGE_TOKENS * head_size,
            )
            with emitter.loop((given.tokens - index * PAGE_TOKENS).apply("smin", PAGE_TOKENS)) as token:
                for offset in range(0, 2 * lanes * vectors, CACHE_LINE):
                    (next_keys + (part * PAGE_TOKENS + token) * (2 * head_size // passes) + offset).prefetch(
                        2
                    )
                line = page + (token * head_size + first) * 2
                values = [
                    load_floats(line + 2 * lanes * vector, "F16", lowering) for vector in range(vectors)
                ]
                shares = Pointer(given.rows) + (index * PAGE_TOKENS + token) * 4
                add_outer_product(sums, values, [shares + 4 * row * SPAN_TOKENS for row in range(rows)])
        _store(sums, Pointer(given.out) + first * 4, width)
