"""Emits the innermost loops of attention: a few query rows against the cached pages of one span."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from placement.cpu_scratch import SPAN_TOKENS, padded_head
from placement.plan import PAGE_TOKENS
from runtime.cpu.cache_reader import CacheReader, PageHalf
from runtime.cpu.emitter import CACHE_LINE, F32, I64, Emitter, Pointer, Value, Variable
from runtime.cpu.lowerings import Lowering
from runtime.cpu.tiles import add_outer_product

_LATENT_TOKENS = 4  # scored at once against their values


class HeadShape(NamedTuple):
    kv_type: str
    key_size: int
    value_size: int
    latent: bool  # a query goes on with a part that meets the values

    @property
    def keys(self) -> PageHalf:
        return PageHalf(self.kv_type, self.key_size)

    @property
    def values(self) -> PageHalf:
        return PageHalf(self.kv_type, self.value_size)

    @property
    def query_floats(self) -> int:
        return padded_head(self.key_size) + self.latent * padded_head(self.value_size)


class Arguments(NamedTuple):
    variant: Value  # rows to score against keys; negated, rows to mix values for
    rows: Value  # float32 [row][query_floats] queries padded with zeros, or [row][SPAN_TOKENS] shares
    out: Value  # float32 [row][SPAN_TOKENS] scores, or [row][padded value size] mixed values
    pages: Value  # the address of this head in each page; the last is repeated once more
    ahead: Value  # the same for the pages that are scored next
    tokens: Value


def emit_attention(
    emitter: Emitter, lowering: Lowering, shape: HeadShape, arguments: Sequence[Value]
) -> None:
    given, most = Arguments(*arguments), len(lowering.float_tile)
    for variant in emitter.cases(given.variant, [rows for rows in range(-most, most + 1) if rows]):
        tile = _Tile(emitter, lowering, shape, abs(variant), given)
        if variant < 0:
            tile.mix()
        else:
            tile.score_keys()
            if shape.latent:
                tile.score_values()


class _Tile:
    def __init__(self, emitter: Emitter, lowering: Lowering, shape: HeadShape, rows: int, given: Arguments):
        self._emitter, self._lowering, self._shape, self._rows, self._given = (
            emitter,
            lowering,
            shape,
            rows,
            given,
        )
        self._most_sums = lowering.float_tile[-1] * len(lowering.float_tile)

    def score_keys(self) -> None:
        """Lanes are tokens. Prefetches the values of the same pages."""
        emitter, shape, given, rows = self._emitter, self._shape, self._given, self._rows
        lanes, vectors = self._lowering.lanes, self._lowering.float_tile[rows - 1]
        passes = PAGE_TOKENS // (lanes * vectors)
        together = 2 if passes == 1 and rows * vectors < 8 else 1  # pages; enough sums to hide their latency
        readers = [CacheReader(emitter, self._lowering, shape.keys) for _ in range(together)]
        with self._loop_over_tokens(together * PAGE_TOKENS) as step:
            pages = [_entry(given.pages, step * together + index) for index in range(together)]
            for reader, page in zip(readers, pages, strict=True):
                reader.enter_page(page + shape.values.size_bytes)
            with emitter.loop(passes) as part:
                sums, first = self._zeros(rows, together * vectors), part * (lanes * vectors)
                with emitter.loop(shape.key_size) as dimension:
                    for page in () if shape.latent else pages:
                        _prefetch(
                            page,
                            shape.values.size_bytes,
                            part * shape.key_size + dimension,
                            passes * shape.key_size,
                        )
                    keys = [
                        reader.keys(dimension, first + lanes * vector)
                        for reader in readers
                        for vector in range(vectors)
                    ]
                    queries = Pointer(given.rows) + dimension * 4
                    add_outer_product(
                        sums, keys, [queries + 4 * row * shape.query_floats for row in range(rows)]
                    )
                _store(sums, Pointer(given.out) + (step * (together * PAGE_TOKENS) + first) * 4, SPAN_TOKENS)

    def score_values(self) -> None:
        """Add the latent part of each score. Lanes are dimensions, and are summed at the end."""
        emitter, shape, given, lanes = self._emitter, self._shape, self._given, self._lowering.lanes
        reader, most_rows = (
            CacheReader(emitter, self._lowering, shape.values),
            self._most_sums // _LATENT_TOKENS,
        )
        with self._loop_over_tokens(PAGE_TOKENS) as index:
            reader.enter_page(_entry(given.pages, index))
            with emitter.loop(PAGE_TOKENS // _LATENT_TOKENS) as step:
                token = step * _LATENT_TOKENS
                for first_row in range(0, self._rows, most_rows):
                    rows = range(first_row, min(first_row + most_rows, self._rows))
                    sums = self._zeros(len(rows), _LATENT_TOKENS)
                    with emitter.loop(-(-shape.value_size // lanes)) as vector:
                        values = [
                            reader.values(vector * lanes, token + offset) for offset in range(_LATENT_TOKENS)
                        ]
                        if shape.value_size % lanes:
                            inside = (emitter.vector(I64, range(lanes)) + vector * lanes).compare(
                                "<", shape.value_size
                            )
                            values = [inside.choose(it, 0) for it in values]
                        for row, totals in zip(rows, sums, strict=True):
                            start = Pointer(given.rows) + 4 * (
                                row * shape.query_floats + padded_head(shape.key_size)
                            )
                            query = (start + vector * (4 * lanes)).load(F32, lanes)
                            for total, value in zip(totals, values, strict=True):
                                total.set(value.multiply_add(query, total.get()))
                    for row, totals in zip(rows, sums, strict=True):
                        scores = Pointer(given.out) + (index * PAGE_TOKENS + token + row * SPAN_TOKENS) * 4
                        scores.store(
                            scores.load(F32, _LATENT_TOKENS) + _sum_lanes([it.get() for it in totals])
                        )

    def mix(self) -> None:
        """Lanes are dimensions. Prefetches what the next pages are scored against."""
        emitter, shape, given, rows = self._emitter, self._shape, self._given, self._rows
        lanes, width = self._lowering.lanes, padded_head(shape.value_size)
        vectors = max(
            count
            for count in (1, 2, 4, 8)
            if count * rows <= self._most_sums and width % (count * lanes) == 0
        )
        passes, reader = width // (vectors * lanes), CacheReader(emitter, self._lowering, shape.values)
        skipped_bytes = 0 if shape.latent else shape.values.size_bytes
        ahead_bytes = shape.values.size_bytes + shape.keys.size_bytes - skipped_bytes
        with emitter.loop(passes) as part:
            sums, first = self._zeros(rows, vectors), part * (lanes * vectors)
            with self._loop_over_tokens(PAGE_TOKENS) as index:
                reader.enter_page(_entry(given.pages, index))
                ahead = _entry(given.ahead, index) + skipped_bytes
                with emitter.loop((given.tokens - index * PAGE_TOKENS).apply("smin", PAGE_TOKENS)) as token:
                    _prefetch(ahead, ahead_bytes, part * PAGE_TOKENS + token, passes * PAGE_TOKENS)
                    values = [reader.values(first + lanes * vector, token) for vector in range(vectors)]
                    shares = Pointer(given.rows) + (index * PAGE_TOKENS + token) * 4
                    add_outer_product(sums, values, [shares + 4 * row * SPAN_TOKENS for row in range(rows)])
            _store(sums, Pointer(given.out) + first * 4, width)

    def _loop_over_tokens(self, step: int) -> AbstractContextManager[Value]:
        return self._emitter.loop(self._given.tokens + (step - 1) >> step.bit_length() - 1)

    def _zeros(self, rows: int, vectors: int) -> list[list[Variable]]:
        zero = self._emitter.number(0, F32, self._lowering.lanes)
        return [[Variable(zero) for _ in range(vectors)] for _ in range(rows)]


def _entry(addresses: Value, index: Value) -> Pointer:
    return Pointer((Pointer(addresses) + index * 8).load(I64))


def _prefetch(start: Pointer, size_bytes: int, turn: Value, turns: int) -> None:
    """One turn's share of a range, into the second-level cache."""
    share = -(-size_bytes // turns)
    for offset in range(0, share, CACHE_LINE):
        (start + turn * share + offset).prefetch(2)


def _store(sums: list[list[Variable]], first: Pointer, row_floats: int) -> None:
    for row, totals in enumerate(sums):
        for vector, total in enumerate(variable.get() for variable in totals):
            (first + 4 * (row * row_floats + vector * total.lanes)).store(total)


def _sum_lanes(vectors: list[Value]) -> Value:
    """Lane i of the result is the sum of vector i."""
    count = len(vectors)
    while len(vectors) > 1 or vectors[0].lanes > count:
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        lanes = vectors[0].lanes * min(len(vectors), 2)
        vectors = [a.shuffle(range(0, lanes, 2), b) + a.shuffle(range(1, lanes, 2), b) for a, b in pairs]
    return vectors[0]
