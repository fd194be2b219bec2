"""Packed tiles to float32 in plain torch, from the description in placement/weight_types.py."""

import torch

from placement.weight_types import SLAB, TILE_ROWS, WORD_BYTES, WeightType

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Dequantizer:
    """Serves one type on one device, where it keeps the type's small tables."""

    def __init__(self, kind: WeightType, device: torch.device):
        def table(values: list[float] | list[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        self._kind = kind
        self._bits = table(list(range(8)), torch.uint8)
        self._shifts = table(list(range(8)), torch.int32)
        self._levels = table(list(kind.table), torch.int8)
        self._scales = table([_scale(kind, stored) for stored in range(1 << kind.scale_bits)])
        self._powers = table([2.0 ** (byte - 128) for byte in range(256 * (kind.factor == "e8m0"))])

    def __call__(self, tiles: torch.Tensor) -> torch.Tensor:
        """uint8 [tiles, tile bytes] -> float32 [tiles * 32, columns]"""
        kind, count = self._kind, len(tiles)
        if not kind.quantized:
            rows = tiles.view(FLOATS[kind.name]).view(count, -1, TILE_ROWS).transpose(1, 2)
            return rows.to(torch.float32, memory_format=torch.contiguous_format).reshape(
                count * TILE_ROWS, -1
            )
        blocks = tiles.view(count, -1, kind.tile_block_bytes)
        levels = self._codes(blocks)
        if kind.table:
            levels = _look_up(self._levels, levels)
        elif kind.zero:
            levels = levels.sub_(kind.zero).view(torch.int8)
        scales = self._factors(blocks)
        stored = self._scale_items(blocks) if kind.scale_bits else None
        if stored is not None:
            scales = scales * _look_up(self._scales, stored[..., : kind.groups])
        # Everything so far was a byte a weight or less. One pass writes the floats.
        weights = torch.empty_like(levels, dtype=torch.float32)
        if kind.has_min:
            minimums = _halves(blocks, kind.min_factor_offset)
            if stored is not None:
                minimums = minimums * stored[..., kind.groups :]
            torch.addcmul(minimums.unsqueeze(-1), levels, scales.unsqueeze(-1), out=weights)
        else:
            torch.mul(levels, scales.unsqueeze(-1), out=weights)
        return weights.view(count * TILE_ROWS, -1)

    def _codes(self, blocks: torch.Tensor) -> torch.Tensor:
        """uint8 [tile, row, block, group, weight], worked out a quad at a time."""
        kind = self._kind
        words = (
            blocks[..., kind.codes_offset :]
            .view(torch.int32)
            .unflatten(-1, (kind.block // SLAB, -1, TILE_ROWS))
        )
        words = words.permute(0, 4, 1, 2, 3).unsqueeze(-1)  # [tile, row, block, slab, word, 1]

        def plane(low: int, bits: int) -> torch.Tensor:
            quads = words.new_empty((*words.shape[:4], bits, 8 // bits))
            torch.bitwise_right_shift(words[..., low : low + bits, :], self._shifts[::bits], out=quads)
            return (quads.bitwise_and_(0x01010101 * ((1 << bits) - 1)) if bits < 8 else quads).flatten(-2)

        codes, low = plane(0, kind.planes[0]), kind.planes[0]
        for bits in kind.planes[1:]:
            codes.add_(plane(low, bits), alpha=1 << low)
            low += bits
        return codes.view(torch.uint8).view(len(blocks), TILE_ROWS, -1, kind.groups, kind.group)

    def _factors(self, blocks: torch.Tensor) -> torch.Tensor:
        """unit * factor: [tile, row, block, 1]"""
        kind = self._kind
        if kind.factor == "f16":
            factors = _halves(blocks, kind.factor_offset)
            return factors if kind.unit == 1 else factors * kind.unit
        if kind.factor == "e8m0":
            exponents = blocks[..., kind.factor_offset : kind.min_factor_offset].transpose(1, 2)
            return _look_up(self._powers, exponents).unsqueeze(-1) * kind.unit
        return self._scales.new_full((1, 1, 1, 1), kind.unit)

    def _scale_items(self, blocks: torch.Tensor) -> torch.Tensor:
        """The stored scales, then the minimums: uint8 [tile, row, block, item]"""
        kind, items = self._kind, self._kind.groups * (1 + self._kind.has_min)
        words = blocks[..., : kind.scale_words * WORD_BYTES].unflatten(-1, (-1, TILE_ROWS, 4))
        bits = (words.permute(0, 3, 1, 2, 4).unsqueeze(-1) >> self._bits).bitwise_and_(1).flatten(3)
        fields = bits[..., : items * kind.scale_bits].unflatten(-1, (items, kind.scale_bits))
        return (fields << self._bits[: kind.scale_bits]).sum(-1, dtype=torch.uint8)


def _scale(kind: WeightType, stored: int) -> float:
    if kind.scale_form == "e4m3":
        exponent, mantissa = stored >> 3 & 15, stored & 7
        return (8 + mantissa) << (exponent - 1) if exponent else mantissa
    return 2 * stored + 1 if kind.scale_form == "odd" else stored - kind.scale_zero


def _halves(blocks: torch.Tensor, offset: int) -> torch.Tensor:
    """One float16 for each row of each block, as float32 [tile, row, block, 1]."""
    halves = blocks[..., offset : offset + 2 * TILE_ROWS].view(torch.float16)
    return halves.float().transpose(1, 2).unsqueeze(-1)


def _look_up(table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, indices.reshape(-1).int()).view(indices.shape)
