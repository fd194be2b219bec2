"""Reading packed weights of any type. `kind` is the WeightType, as a compile-time constant.

A slab is addressed by three tensors that broadcast to [threads, rows]: `tiles`, the byte offset of its tile
from `matrix`; `slab`, its index in the tile; and `row`, within the tile. Four adjacent rows on the last axis
make each load of codes 128 bits wide.
"""

import triton
import triton.language as tl

from placement import weight_types
from placement.weight_types import WeightType

TILE_ROWS = tl.constexpr(weight_types.TILE_ROWS)
SLAB = tl.constexpr(weight_types.SLAB)
WORD_BYTES = tl.constexpr(weight_types.WORD_BYTES)
QUADS = tl.constexpr(weight_types.SLAB // 4)


@triton.constexpr_function
def code_words(kind: WeightType, planes: int | None = None) -> int:
    """Words of a slab in its first planes, which is also the bits of a code in them."""
    return sum(kind.planes[:planes])


@triton.constexpr_function
def plane_count(kind: WeightType) -> int:
    return len(kind.planes)


@triton.constexpr_function
def plane_bits(kind: WeightType, plane: int) -> int:
    return kind.planes[plane]


@triton.constexpr_function
def table_size(kind: WeightType) -> int:
    return len(kind.table)


@triton.constexpr_function
def table_word(kind: WeightType, index: int) -> int:
    """Four entries of the table as bytes, counted from its lowest entry."""
    entries = kind.table[4 * index : 4 * index + 4]
    return int.from_bytes(bytes(entry - min(kind.table) for entry in entries), "little")


@triton.constexpr_function
def byte_zero(kind: WeightType) -> int:
    """The byte of `_quad_bytes` that stands for level 0."""
    return -min(kind.table) if kind.table else kind.zero


@triton.constexpr_function
def is_narrow(kind: WeightType) -> bool:
    """Whether the bytes of `_quad_bytes` stay below 128."""
    return max(kind.table) - min(kind.table) < 128 if kind.table else sum(kind.planes) < 8


@triton.constexpr_function
def has_ptx() -> bool:
    return not triton.knobs.runtime.interpret and tl.target_info.is_cuda()


@triton.jit
def permute_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Byte i of the result is the byte of high:low that nibble i of `selector`, below 8, names."""
    low, high, selector = tl.cast(low, tl.uint32), tl.cast(high, tl.uint32), tl.cast(selector, tl.uint32)
    if has_ptx():
        result = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.uint32, is_pure=True, pack=1
        )
    else:
        both = high.to(tl.uint64) << 32 | low
        result = (both >> ((selector & 15) << 3)).to(tl.uint32) & 255
        for i in tl.static_range(1, 4):
            result |= ((both >> ((selector >> 4 * i & 15) << 3)).to(tl.uint32) & 255) << 8 * i
    return result


@triton.jit
def _items(matrix: tl.tensor, offsets: tl.tensor, row: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Points to each row's item among the 32 that start at byte `offsets`."""
    first = tl.multiple_of(offsets // (dtype.primitive_bitwidth // 8), [8, 8])
    return matrix.to(tl.pointer_type(dtype)) + (first + row)


@triton.jit
def _load_fields(
    kind: tl.constexpr, matrix: tl.tensor, block: tl.tensor, row: tl.tensor, first_group: tl.tensor
) -> tl.tuple:
    """The words that hold a slab's scales, or its minimums, and the bit at which those start."""
    bit = first_group * kind.scale_bits
    span: tl.constexpr = SLAB // kind.group * kind.scale_bits
    words: tl.tuple = (tl.load(_items(matrix, block + bit // 32 * WORD_BYTES, row, tl.uint32)),)
    if 32 // span * span != 32:  # they may straddle two words
        words += (tl.load(_items(matrix, block + (bit + span - 1) // 32 * WORD_BYTES, row, tl.uint32)),)
    return words, bit % 32


@triton.jit
def load_slab(
    kind: tl.constexpr, matrix: tl.tensor, tiles: tl.tensor, slab: tl.tensor, row: tl.tensor
) -> tl.tuple:
    """Every load, and no arithmetic on what is loaded. Returns the words of codes, and for `group_terms`
    the factors and the fields that the type has, those of the scale before those of the minimum."""
    block = tiles + slab.to(tl.uint32) // (kind.block // SLAB) * kind.tile_block_bytes
    slab = slab.to(tl.uint32) % (kind.block // SLAB)
    codes = _items(matrix, block + slab * kind.slab_bytes, row, tl.uint32) + kind.codes_offset // 4
    words: tl.tuple = ()
    factors: tl.tuple = ()
    fields: tl.tuple = ()
    for word in tl.static_range(code_words(kind)):
        words += (tl.load(codes + word * TILE_ROWS),)
    for term in tl.static_range(2 if kind.has_min else 1):
        if kind.factor != "none":
            offset = block + (kind.min_factor_offset if term else kind.factor_offset)
            factors += (
                tl.load(_items(matrix, offset, row, tl.float16 if kind.factor == "f16" else tl.uint8)),
            )
        if kind.scale_bits:
            fields += (
                _load_fields(kind, matrix, block, row, term * kind.groups + slab * (SLAB // kind.group)),
            )
    return words, factors, fields


@triton.jit
def _quad_codes(kind: tl.constexpr, words: tl.tuple, quad: tl.constexpr) -> tl.tensor:
    """The four codes of a quad, one in each byte."""
    codes = _plane_codes(kind, words, quad, 0)
    for plane in tl.static_range(1, plane_count(kind)):
        codes |= _plane_codes(kind, words, quad, plane)
    return codes


@triton.jit
def _plane_codes(kind: tl.constexpr, words: tl.tuple, quad: tl.constexpr, plane: tl.constexpr) -> tl.tensor:
    bits: tl.constexpr = plane_bits(kind, plane)
    below: tl.constexpr = code_words(kind, plane)
    shift: tl.constexpr = quad * bits % 8 - below
    word = words[below + quad * bits // 8]
    return (word >> shift if shift >= 0 else word << -shift) & ((1 << bits) - 1 << below) * 0x01010101


@triton.jit
def _look_up(kind: tl.constexpr, nibbles: tl.tensor) -> tl.tensor:
    """The table's bytes for the four lowest nibbles. The table lives in registers."""
    entries = permute_bytes(table_word(kind, 0), table_word(kind, 1), nibbles & 0x7777)
    if table_size(kind) > 8:
        upper = permute_bytes(table_word(kind, 2), table_word(kind, 3), nibbles & 0x7777)
        entries = permute_bytes(entries, upper, nibbles >> 1 & 0x4444 | 0x3210)
    return entries


@triton.jit
def _quad_bytes(kind: tl.constexpr, words: tl.tuple, quad: tl.constexpr) -> tl.tensor:
    """level + byte_zero(kind) of a quad's four weights, one in each byte."""
    if table_size(kind):
        # Two quads are looked up together, interleaved; the compiler shares that work between them.
        even: tl.constexpr = quad - quad % 2
        pair = _quad_codes(kind, words, even) | _quad_codes(kind, words, even + 1) << 4
        result = permute_bytes(_look_up(kind, pair), _look_up(kind, pair >> 16), 0x6420 + quad % 2 * 0x1111)
    else:
        result = _quad_codes(kind, words, quad)
    return result


@triton.jit
def quad_values(kind: tl.constexpr, words: tl.tuple, quad: tl.constexpr) -> tl.tensor:
    """float32 [threads, rows, 4]. A weight is `value * scale + offset`, by `group_terms`.

    Each byte is dropped into the mantissa of a power of two: one instruction, at four times the rate of
    a conversion. 128 is small enough to stay in the value; `group_terms` takes it out again.
    """
    packed = _quad_bytes(kind, words, quad)
    packed = tl.reshape(packed, (packed.shape[0], packed.shape[1], 1))
    byte = tl.arange(0, 4)[None, None, :]
    if is_narrow(kind):
        values = permute_bytes(packed, 0x43000000, 0x7044 + (byte << 8)).to(tl.float32, bitcast=True)
    else:
        values = permute_bytes(packed, 0x4B000000, 0x7440 + byte).to(tl.float32, bitcast=True)
        values -= 2.0**23 + byte_zero(kind)
    return values


@triton.jit
def _field(kind: tl.constexpr, loaded: tl.tuple, group: tl.constexpr) -> tl.tensor:
    words, bit = loaded
    window = words[0] if len(words) == 1 else words[1].to(tl.uint64) << 32 | words[0]
    return (window >> bit).to(tl.int32) >> group * kind.scale_bits & (1 << kind.scale_bits) - 1


@triton.jit
def _small_float(value: tl.tensor, zero: tl.constexpr) -> tl.tensor:
    return (value | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + zero)


@triton.jit
def group_terms(kind: tl.constexpr, factors: tl.tuple, fields: tl.tuple, group: tl.constexpr) -> tl.tuple:
    """The scale and the offset of a group of the slab, each float32 [threads, rows]."""
    scale = kind.unit
    if kind.factor == "f16":
        scale *= factors[0].to(tl.float32)
    elif kind.factor == "e8m0":
        power = factors[0].to(tl.int32)
        scale *= tl.where(power < 2, (power + 1) << 21, (power - 1) << 23).to(tl.float32, bitcast=True)
    if kind.scale_bits:
        field = _field(kind, fields[0], group)
        if kind.scale_form == "e4m3":
            exponent, mantissa = field >> 3 & 15, field & 7
            field = tl.where(exponent == 0, mantissa, (8 + mantissa) << tl.maximum(exponent - 1, 0))
        elif kind.scale_form == "odd":
            field = 2 * field + 1
        scale *= _small_float(field, kind.scale_zero)
    offset = scale * (-128.0 - byte_zero(kind) if is_narrow(kind) else 0.0)
    if kind.has_min:
        minimum = factors[1].to(tl.float32)
        if kind.scale_bits:
            minimum *= _small_float(_field(kind, fields[1], group), 0)
        offset += minimum
    return scale, offset


@triton.jit
def slab_weights(
    kind: tl.constexpr, matrix: tl.tensor, tiles: tl.tensor, slab: tl.tensor, row: tl.tensor
) -> tl.tensor:
    """float32 [threads, rows, 32]."""
    words, factors, fields = load_slab(kind, matrix, tiles, slab, row)
    shape: tl.constexpr = (words[0].shape[0], words[0].shape[1], 1)
    quads: tl.tuple = ()
    for group in tl.static_range(SLAB // kind.group):
        scale, offset = group_terms(kind, factors, fields, group)
        scale, offset = tl.reshape(scale, shape), tl.reshape(offset, shape)
        for quad in tl.static_range(group * kind.group // 4, (group + 1) * kind.group // 4):
            quads += (quad_values(kind, words, quad) * scale + offset,)
    even = tl.join(tl.join(quads[0], quads[4]), tl.join(quads[2], quads[6]))
    odd = tl.join(tl.join(quads[1], quads[5]), tl.join(quads[3], quads[7]))
    return tl.reshape(tl.permute(tl.join(even, odd), (0, 1, 3, 4, 5, 2)), (shape[0], shape[1], SLAB))


@triton.jit
def float_pointer(kind: tl.constexpr, matrix: tl.tensor) -> tl.tensor:
    if kind.name == "F32":
        typed = matrix.to(tl.pointer_type(tl.float32))
    elif kind.name == "F16":
        typed = matrix.to(tl.pointer_type(tl.float16))
    else:
        typed = matrix.to(tl.pointer_type(tl.bfloat16))
    return typed


@triton.jit
def tile_bytes(kind: tl.constexpr, columns: tl.tensor) -> tl.tensor:
    return columns // kind.block * kind.tile_block_bytes
