"""Every weight type as data, and the one packed layout that all devices read.

A quantized weight is `unit * factor * scale * level + min_factor * minimum`. The level belongs to the
weight, scale and minimum to its group, and the two factors to its block; a term that a type lacks is 1,
or 0 for `min_factor`. Repacking a GGUF block into these terms changes no value.

A matrix is stored as tiles of 32 rows, the last padded with zeros, and a tile as its blocks from left to
right. Within a block every item is stored for all 32 rows side by side, so a vector lane or a GPU thread
owns a row and nothing is summed across lanes:

    scale words   uint32 [scale_words][32]   each group's scale, then each minimum, as one bit string
    factor        float16 [32], or uint8 [32] for "e8m0"
    min_factor    float16 [32]
    codes         uint32 [block / 32 slabs][sum(planes) words][32]

A slab is 32 weights of a row, that is 8 quads. Each plane of b bits takes b words of the slab. Byte j of
its word w holds that plane's bits of weight j of quads w * 8 / b and up, the first in the lowest bits.

A floating-point tile is simply [columns][32].
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

TILE_ROWS = 32
SLAB = 32
WORD_BYTES = 4 * TILE_ROWS  # one uint32 for each row of a tile


@dataclass(frozen=True)
class WeightType:
    name: str
    ggml_id: int
    block: int  # weights
    file_block_bytes: int
    planes: tuple[int, ...] = ()  # bits of a code in each plane, lowest first; none for floating point
    zero: int = 0  # level = code - zero, unless there is a table
    table: tuple[int, ...] = ()  # level = table[code]
    group: int = SLAB  # weights that share a scale
    scale_bits: int = 0
    # From stored bits s. "plain": s - scale_zero. "odd": 2s + 1. "e4m3": that float, times 512.
    scale_form: Literal["plain", "odd", "e4m3"] = "plain"
    scale_zero: int = 0
    factor: Literal["f16", "e8m0", "none"] = "f16"  # "e8m0": byte e stands for 2 ** (e - 128)
    unit: float = 1.0
    has_min: bool = False  # minimums are unsigned and as wide as the scales

    @property
    def quantized(self) -> bool:
        return bool(self.planes)

    @property
    def groups(self) -> int:
        return self.block // self.group

    @property
    def scale_words(self) -> int:
        return -(-self.groups * self.scale_bits * (1 + self.has_min) // 32)

    @property
    def factor_offset(self) -> int:
        return self.scale_words * WORD_BYTES

    @property
    def min_factor_offset(self) -> int:
        return self.factor_offset + {"f16": 2, "e8m0": 1, "none": 0}[self.factor] * TILE_ROWS

    @property
    def codes_offset(self) -> int:
        return self.min_factor_offset + 2 * self.has_min * TILE_ROWS

    @property
    def slab_bytes(self) -> int:
        return sum(self.planes) * WORD_BYTES

    @cached_property
    def tile_block_bytes(self) -> int:
        """Packed bytes of one block of all 32 rows."""
        if not self.quantized:
            return self.file_block_bytes * TILE_ROWS
        return self.codes_offset + self.block // SLAB * self.slab_bytes

    def tile_bytes(self, columns: int) -> int:
        return columns // self.block * self.tile_block_bytes

    def file_row_bytes(self, columns: int) -> int:
        return columns // self.block * self.file_block_bytes


def tile_count(rows: int) -> int:
    return -(-rows // TILE_ROWS)


def _signed(*magnitudes: int) -> tuple[int, ...]:
    """A table whose top code bit is the sign."""
    return magnitudes + tuple(-value for value in magnitudes)


_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1 = _signed(0, 1, 2, 3, 4, 6, 8, 12)
_IQ3 = WeightType(
    "IQ3_S", 21, 256, 110, (4,), table=_signed(1, 3, 5, 7, 9, 11, 13, 15), scale_bits=4, scale_form="odd"
)
_IQ2 = replace(_IQ3, planes=(2, 1), table=_signed(8, 25, 43, 0), unit=1 / 8)
_IQ1 = replace(_IQ2, table=(-7, 1, 9, 0, -9, -1, 7, 0), scale_bits=3)

WEIGHT_TYPES = {
    kind.name: kind
    for kind in (
        WeightType("F32", 0, 1, 4),
        WeightType("F16", 1, 1, 2),
        WeightType("BF16", 30, 1, 2),
        WeightType("Q4_0", 2, 32, 18, (4,), zero=8),
        WeightType("Q4_1", 3, 32, 20, (4,), has_min=True),
        WeightType("Q5_0", 6, 32, 22, (4, 1), zero=16),
        WeightType("Q5_1", 7, 32, 24, (4, 1), has_min=True),
        WeightType("Q8_0", 8, 32, 34, (8,), zero=128),
        WeightType("Q2_K", 10, 256, 84, (2,), group=16, scale_bits=4, has_min=True),
        WeightType("Q3_K", 11, 256, 110, (2, 1), zero=4, group=16, scale_bits=6, scale_zero=32),
        WeightType("Q4_K", 12, 256, 144, (4,), scale_bits=6, has_min=True),
        WeightType("Q5_K", 13, 256, 176, (4, 1), scale_bits=6, has_min=True),
        WeightType("Q6_K", 14, 256, 210, (4, 2), zero=32, group=16, scale_bits=8, scale_zero=128),
        WeightType("IQ4_NL", 20, 32, 18, (4,), table=_NON_LINEAR),
        WeightType("IQ4_XS", 23, 256, 136, (4,), table=_NON_LINEAR, scale_bits=6, scale_zero=32),
        WeightType("MXFP4", 39, 32, 17, (4,), table=_E2M1, factor="e8m0"),
        WeightType(
            "NVFP4", 40, 64, 36, (4,), table=_E2M1, group=16, scale_bits=8, scale_form="e4m3",
            factor="none", unit=1 / 1024,
        ),
        WeightType("TQ1_0", 34, 256, 54, (2,), zero=1),
        WeightType("TQ2_0", 35, 256, 66, (2,), zero=1),
        _IQ3,
        replace(
            _IQ3, name="IQ3_XXS", ggml_id=18, file_block_bytes=98, unit=1 / 4,
            table=_signed(4, 12, 20, 28, 36, 44, 52, 62),
        ),
        replace(_IQ2, name="IQ2_XXS", ggml_id=16, file_block_bytes=66),
        replace(_IQ2, name="IQ2_XS", ggml_id=17, file_block_bytes=74, group=16),
        replace(_IQ2, name="IQ2_S", ggml_id=22, file_block_bytes=82, group=16),
        replace(_IQ1, name="IQ1_S", ggml_id=19, file_block_bytes=50),
        replace(_IQ1, name="IQ1_M", ggml_id=29, file_block_bytes=56, group=16),
    )
}  # fmt: skip
