"""Turns weights as files hold them into the packed layout of `placement.weight_types`."""

import numpy as np

from placement.weight_types import WeightType, tile_count
from runtime.cpu import repack
from runtime.cpu.compiler import entry_point
from runtime.packing.moves import moves_for


def pack(file_rows: np.ndarray, kind: WeightType, columns: int, out: np.ndarray | None = None) -> np.ndarray:
    """Pack uint8 [rows][bytes of a row in the file] into uint8 tiles. Releases the GIL."""
    rows, size_bytes = len(file_rows), tile_count(len(file_rows)) * kind.tile_bytes(columns)
    source = np.ascontiguousarray(file_rows).reshape(rows, kind.file_row_bytes(columns))
    out = (np.empty(size_bytes, np.uint8) if out is None else out).reshape(size_bytes)
    matrix = (source.ctypes.data, rows, columns // kind.block, kind.file_block_bytes, out.ctypes.data)
    if not kind.quantized:
        entry_point(repack.transpose_tiles, 5)(*matrix)
        return out
    program = moves_for(kind)
    registers = np.empty((program.registers, 32), np.uint32)
    entry_point(repack.repack_tiles, 7)(*matrix, program.record.ctypes.data, registers.ctypes.data)
    return out
