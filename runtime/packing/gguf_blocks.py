"""Where each GGUF block type keeps the bits of its codes, scales and factors.

A field is a list of bit numbers, lowest first; `~n` is bit n inverted. Numbers past the end of the block
name the results of table look-ups.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from placement.weight_types import WeightType

Bits = list[int]


def bits(byte: int, count: int, skip: int = 0) -> Bits:
    return list(range(8 * byte + skip, 8 * byte + skip + count))


def negated(number: Bits) -> Bits:
    """Flip the top bit: negates a float, and turns a signed byte into a biased one."""
    return [*number[:-1], ~number[-1]]


def plane(byte: int, width: int, run: int, count: int) -> list[Bits]:
    """Fields of `width` bits. Each `run` bytes hold `run` fields lowest, the next above them, and so on."""
    per_byte = 8 // width
    return [
        bits(byte + i // (run * per_byte) * run + i % run, width, i // run % per_byte * width)
        for i in range(count)
    ]


def dense(byte: int, width: int, count: int, skip: int = 0) -> list[Bits]:
    return [bits(byte, width, skip + i * width) for i in range(count)]


def joined(low: list[Bits], high: list[Bits]) -> list[Bits]:
    return [a + b for a, b in zip(low, high, strict=True)]


@dataclass
class Block:
    kind: WeightType
    codes: list[Bits] = field(default_factory=list)
    scales: list[Bits] = field(default_factory=list)  # each group's scale, then each minimum
    factor: Bits = field(default_factory=lambda: bits(0, 16))
    min_factor: Bits = field(default_factory=list)
    lookups: list[tuple[np.ndarray, Bits]] = field(default_factory=list)

    def look_up(self, table: np.ndarray, width: int, index: Bits) -> list[Bits]:
        """The row of `table` at `index`, as fields of `width` bits."""
        first = 8 * self.kind.file_block_bytes + 32 * len(self.lookups)
        words = (table.astype(np.int64) << width * np.arange(table.shape[1])).sum(axis=1)
        self.lookups.append((words.astype(np.uint32), index))
        return dense(0, width, table.shape[1], first)

    def grid(self, width: int, indices: Sequence[Bits]) -> list[Bits]:
        """Each index picks several magnitudes from the type's grid; these are their ranks."""
        from gguf import quants

        codec = getattr(quants, self.kind.name)
        codec.init_grid()
        ranks = np.searchsorted(codec.grid_map, codec.grid.reshape(codec.grid_shape))
        return [rank for index in indices for rank in self.look_up(ranks, width, index)]

    def parity_signs(self, words: Sequence[int]) -> list[Bits]:
        """Eight signs from each seven bits that start at these bit numbers; the eighth makes them even."""
        seven = np.arange(128)[:, None] >> np.arange(7) & 1
        table = np.column_stack([seven, seven.sum(axis=1) & 1])
        return [sign for first in words for sign in self.look_up(table, 1, bits(0, 7, first))]


def _legacy(block: Block) -> None:
    """Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL: factors, then any fifth bits, then nibbles."""
    nibbles = block.kind.file_block_bytes - 16
    block.codes = plane(nibbles, 4, 16, 32)
    if len(block.kind.planes) == 2:
        block.codes = joined(block.codes, dense(nibbles - 4, 1, 32))
    if block.kind.has_min:
        block.min_factor = bits(2, 16)


def _q8_0(block: Block) -> None:
    block.codes = [negated(code) for code in dense(2, 8, 32)]


def _q2_k(block: Block) -> None:
    block.scales = plane(0, 4, 16, 32)
    block.codes = plane(16, 2, 32, 256)
    block.factor, block.min_factor = bits(80, 16), negated(bits(82, 16))


def _q3_k(block: Block) -> None:
    block.codes = joined(plane(32, 2, 32, 256), plane(0, 1, 32, 256))
    block.scales = joined(plane(96, 4, 8, 16), plane(104, 2, 4, 16))
    block.factor = bits(108, 16)


def _q4_k(block: Block) -> None:
    """And Q5_K, whose fifth bits come before the nibbles."""
    block.min_factor = negated(bits(2, 16))
    for byte, nibble in ((4, 0), (8, 4)):
        block.scales += [bits(byte + i, 6) for i in range(4)]
        block.scales += [bits(12 + i, 4, nibble) + bits(byte + i, 2, 6) for i in range(4)]
    block.codes = plane(block.kind.file_block_bytes - 128, 4, 32, 256)
    if len(block.kind.planes) == 2:
        block.codes = joined(block.codes, plane(16, 1, 32, 256))


def _q6_k(block: Block) -> None:
    block.codes = joined(plane(0, 4, 64, 256), plane(128, 2, 32, 256))
    block.scales = [negated(scale) for scale in dense(192, 8, 16)]
    block.factor = bits(208, 16)


def _iq4_xs(block: Block) -> None:
    block.scales = joined(dense(4, 4, 8), dense(2, 2, 8))
    block.codes = plane(8, 4, 16, 256)


def _mxfp4(block: Block) -> None:
    block.factor, block.codes = bits(0, 8), plane(1, 4, 16, 32)


def _nvfp4(block: Block) -> None:
    byte = np.arange(256)[:, None]
    magnitudes = np.where(byte == 0x7F, 0, byte & 0x7F)  # GGUF reads the NaN pattern as zero
    block.scales = [block.look_up(magnitudes, 8, scale)[0] for scale in dense(0, 8, 4)]
    block.factor, block.codes = [], plane(4, 4, 8, 64)


def _tq1_0(block: Block) -> None:
    trits = (np.arange(256)[:, None] * 3 ** np.arange(5) % 256 * 3) >> 8
    for first, run, digits in ((0, 32, 5), (32, 16, 5), (48, 4, 4)):
        decoded = [block.look_up(trits, 2, byte) for byte in dense(first, 8, run)]
        block.codes += [byte[digit] for digit in range(digits) for byte in decoded]
    block.factor = bits(52, 16)


def _tq2_0(block: Block) -> None:
    block.factor, block.codes = bits(64, 16), plane(0, 2, 32, 256)


def _iq3_s(block: Block) -> None:
    block.codes = joined(block.grid(3, joined(dense(2, 8, 64), dense(66, 1, 64))), dense(74, 1, 256))
    block.scales = dense(106, 4, 8)


def _signs_and_scales(block: Block, words: range) -> list[Bits]:
    """The "XXS" types end each group with a word of 4 x 7 sign bits and a scale."""
    block.scales = [bits(byte, 4, 28) for byte in words]
    return block.parity_signs([8 * byte + 7 * i for byte in words for i in range(4)])


def _iq3_xxs(block: Block) -> None:
    block.codes = joined(block.grid(3, dense(2, 8, 64)), _signs_and_scales(block, range(66, 98, 4)))


def _iq2_xxs(block: Block) -> None:
    indices = [index for byte in range(2, 66, 8) for index in dense(byte, 8, 4)]
    block.codes = joined(block.grid(2, indices), _signs_and_scales(block, range(6, 66, 8)))


def _iq2_xs(block: Block) -> None:
    words = dense(2, 16, 32)
    block.codes = joined(
        block.grid(2, [word[:9] for word in words]), block.parity_signs([word[9] for word in words])
    )
    block.scales = dense(66, 4, 16)


def _iq2_s(block: Block) -> None:
    block.codes = joined(block.grid(2, joined(dense(2, 8, 32), dense(66, 2, 32))), dense(34, 1, 256))
    block.scales = dense(74, 4, 16)


def _iq1_s(block: Block) -> None:
    words = dense(34, 16, 8)
    high = [word[3 * i : 3 * i + 3] for word in words for i in range(4)]
    shifts = [word[15:] for word in words for _ in range(32)]
    block.codes = joined(block.grid(2, joined(dense(2, 8, 32), high)), shifts)
    block.scales = [word[12:15] for word in words]


def _iq1_m(block: Block) -> None:
    nibbles, words = dense(32, 4, 32), dense(48, 16, 4)
    shifts = [nibble[3:] for nibble in nibbles for _ in range(8)]
    block.codes = joined(block.grid(2, joined(dense(0, 8, 32), [nibble[:3] for nibble in nibbles])), shifts)
    block.scales = [word[3 * i : 3 * i + 3] for word in words for i in range(4)]
    block.factor = [bit for word in words for bit in word[12:]]


_DESCRIPTIONS: dict[str, Callable[[Block], None]] = {
    **dict.fromkeys(("Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL"), _legacy),
    **dict.fromkeys(("Q4_K", "Q5_K"), _q4_k),
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
    "TQ1_0": _tq1_0,
    "TQ2_0": _tq2_0,
    "IQ3_S": _iq3_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
}


def describe(kind: WeightType) -> Block:
    block = Block(kind)
    _DESCRIPTIONS[kind.name](block)
    return block
