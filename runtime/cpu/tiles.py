"""Emits the innermost loops of a matrix product: one tile of 32 rows against a few tokens.

Every variant adds a row's terms in the same order, so a result never depends on which one made it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from placement.cpu_scratch import SLAB_RECORD_BYTES
from placement.weight_types import SLAB, TILE_ROWS, WORD_BYTES, WeightType
from runtime.cpu.emitter import CACHE_LINE, F32, I16, I32, I64, Emitter, Pointer, Value, Variable
from runtime.cpu.lowerings import Dot, Lowering
from runtime.cpu.narrow_floats import widen_bfloat, widen_half
from runtime.cpu.weight_reader import (
    QUADS,
    PackedReader,
    PanelReader,
    byte_range,
    panel_slab_bytes,
    row_passes,
    takes_centres,
    term_count,
)

# A variant above zero multiplies that many tokens by the weights as they are stored.
PANEL = 0  # multiply the lowering's panel_tile of tokens by a panel
UNPACK = -1  # write the weights as a panel to `sums`

# A quantized slab of activations: 32 int8, then its float32 scale, then sums over the first half, the
# second and the whole: as float32 times the scale, and as int32 negated; then the float32 centre, which
# adds to every value.
SCALE_OFFSET, SUMS_OFFSET, NEGATED_SUMS_OFFSET, CENTRE_OFFSET = 32, 36, 48, 60


class Arguments(NamedTuple):
    variant: Value
    weights: Value
    blocks: Value
    inputs: Value  # an address for each token
    input_offset: Value  # bytes
    sums: Value  # float32 [token][32], added to
    ahead: Value  # weights to prefetch
    ahead_step: Value  # bytes of them for each slab or float column, were the rows done in one pass


def emit_product(emitter: Emitter, lowering: Lowering, kind: WeightType, arguments: Sequence[Value]) -> None:
    given = Arguments(*arguments)
    tile = lowering.packed_tile if kind.quantized else lowering.float_tile
    for variant in emitter.cases(given.variant, range(UNPACK if kind.quantized else 1, len(tile) + 1)):
        if variant == UNPACK:
            _unpack(PackedReader(emitter, lowering, kind), given)
            continue
        tokens, vectors = lowering.panel_tile if variant == PANEL else (variant, tile[variant - 1])
        passes = row_passes(lowering, vectors)
        inputs = [
            Pointer((Pointer(given.inputs) + 8 * t).load(I64) + given.input_offset) for t in range(tokens)
        ]
        ahead = _Prefetcher(given, passes)
        with emitter.loop(passes) as row_pass:
            row = row_pass * (TILE_ROWS // passes)
            first = Pointer(given.sums) + row * 4
            places = [
                [first + (t * WORD_BYTES + v * lowering.lanes * 4) for v in range(vectors)]
                for t in range(tokens)
            ]
            sums = [[Variable(place.load(F32, lowering.lanes)) for place in token] for token in places]
            if kind.quantized:
                reader = (PanelReader if variant == PANEL else PackedReader)(emitter, lowering, kind)
                _quantized_pass(reader, given, row, inputs, sums, ahead)
            else:
                with emitter.loop(given.blocks) as column:
                    ahead.fetch(kind.tile_block_bytes)
                    weights = Pointer(given.weights) + (column * TILE_ROWS + row) * kind.file_block_bytes
                    step = lowering.lanes * kind.file_block_bytes
                    loaded = [_load_floats(weights + v * step, kind.name, lowering) for v in range(vectors)]
                    add_outer_product(sums, loaded, [token + column * 4 for token in inputs])
            for token_places, token_sums in zip(places, sums, strict=True):
                for place, total in zip(token_places, token_sums, strict=True):
                    place.store(total.get())


def _load_floats(source: Pointer, type_name: str, lowering: Lowering) -> Value:
    if type_name == "F32":
        return source.load(F32, lowering.lanes)
    bits = source.load(I16, lowering.lanes)
    return widen_bfloat(bits) if type_name == "BF16" else widen_half(bits, not lowering.emulated)


def add_outer_product(
    sums: list[list[Variable]], vectors: Sequence[Value], scalars: Sequence[Pointer]
) -> None:
    for row, scalar in zip(sums, scalars, strict=True):
        factor = scalar.load(F32)
        for total, vector in zip(row, vectors, strict=True):
            total.set(vector.multiply_add(factor, total.get()))


class _Prefetcher:
    """Spreads the prefetch of what comes next evenly over a call's passes."""

    def __init__(self, given: Arguments, passes: int):
        self._address, self._passes = Variable(given.ahead), passes
        self._step = given.ahead_step + (passes - 1) >> passes.bit_length() - 1

    def fetch(self, most_bytes: int) -> None:
        address = self._address.get()
        for offset in range(0, -(-most_bytes // self._passes), CACHE_LINE):
            (Pointer(address) + offset).prefetch()
        self._address.set(address + self._step)


def _quantized_pass(
    reader: PanelReader,
    given: Arguments,
    row: Value,
    inputs: list[Pointer],
    sums: list[list[Variable]],
    ahead: _Prefetcher,
) -> None:
    emitter, kind = reader.emitter, reader.kind
    stored_bytes = kind.tile_block_bytes * SLAB // kind.block
    with emitter.loop(given.blocks) as block:
        reader.enter_block(Pointer(given.weights) + block * reader.block_bytes, row, len(sums[0]))
        with emitter.loop(reader.slabs) as slab:
            # A panel serves at least four calls, which share the prefetch.
            ahead.fetch(stored_bytes if isinstance(reader, PackedReader) else stored_bytes // 4)
            reader.enter_slab(slab)
            offset = (block * reader.slabs + slab) * SLAB_RECORD_BYTES
            records = [token + offset for token in inputs]
            for group in range(SLAB // kind.group):
                _add_group(reader, group, records, sums)
            if takes_centres(kind):
                weight_sums = [reader.weight_sum(vector) for vector in range(len(sums[0]))]
                add_outer_product(sums, weight_sums, [record + CENTRE_OFFSET for record in records])


def _add_group(reader: PanelReader, group: int, records: list[Pointer], sums: list[list[Variable]]) -> None:
    kind, lowering, vectors = reader.kind, reader.lowering, range(len(sums[0]))
    bias, largest = byte_range(kind, lowering)
    groups, sum_offset = SLAB // kind.group, 8 if kind.group == SLAB else 4 * group
    # Starting from -bias * sum(activations) takes the bias out of the weights.
    starts = [
        (record + NEGATED_SUMS_OFFSET + sum_offset).load(I32).broadcast(lowering.lanes) * bias
        for record in records
    ]
    dots = [[Dot(lowering, start, largest) for _ in vectors] for start in starts]
    for quad in range(group * QUADS // groups, (group + 1) * QUADS // groups):
        weights = [reader.quad(quad, vector) for vector in vectors]
        for record, token_dots in zip(records, dots, strict=True):
            activations = (record + 4 * quad).load(I32).broadcast(lowering.lanes)
            for dot, vector_weights in zip(token_dots, weights, strict=True):
                dot.add(vector_weights, activations)
    for record, token_dots, token_sums in zip(records, dots, sums, strict=True):
        for vector, dot, total in zip(vectors, token_dots, token_sums, strict=True):
            scaled = dot.total().to_float() * reader.term(group, vector)
            total.set(scaled.multiply_add((record + SCALE_OFFSET).load(F32), total.get()))
            if kind.has_min:
                minimum = reader.term(groups + group, vector)
                total.set(minimum.multiply_add((record + SUMS_OFFSET + sum_offset).load(F32), total.get()))


def _unpack(reader: PackedReader, given: Arguments) -> None:
    emitter, kind, lanes = reader.emitter, reader.kind, reader.lowering.lanes
    with emitter.loop(given.blocks) as block, emitter.loop(TILE_ROWS // lanes) as vector:
        reader.enter_block(Pointer(given.weights) + block * reader.block_bytes, vector * lanes, 1)
        with emitter.loop(reader.slabs) as slab:
            reader.enter_slab(slab)
            target = (
                Pointer(given.sums)
                + (block * reader.slabs + slab) * panel_slab_bytes(kind)
                + vector * (4 * lanes)
            )
            items = [reader.term(term, 0) for term in range(term_count(kind))]
            items += [reader.quad(quad, 0) for quad in range(QUADS)]
            for index, item in enumerate(items + ([reader.weight_sum(0)] if takes_centres(kind) else [])):
                (target + index * WORD_BYTES).store(item)
