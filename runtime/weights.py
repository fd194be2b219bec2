"""Reads a checkpoint's tensors onto their devices, packed, in bounded slices."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from placement.cpu_scratch import LOAD_SLICE_BYTES
from placement.plan import Plan
from placement.spec import Tensor, tensors_of
from placement.weight_types import TILE_ROWS, WEIGHT_TYPES, tile_count
from probes.errors import ModelError
from runtime.checkpoint import Checkpoint, Extent
from runtime.device import Device
from runtime.packing import pack

_QUANTIZING_COPIES = 16  # bytes of numpy temporaries for each stored byte


@dataclass(frozen=True)
class _Slice:
    """Whole tiles of one matrix, or all of a vector."""

    tensor: Tensor
    device: Device
    runs: tuple[Extent, ...]
    offset_bytes: int  # in the packed tensor


def load_weights(
    checkpoint: Checkpoint, plan: Plan, devices: Mapping[str, Device], on_bytes: Callable[[int], None]
) -> None:
    homes = {
        (tensor, plan.placement[part]): None
        for part, block in plan.spec.parts.items()
        for tensor in tensors_of(block)
    }
    slices = [piece for tensor, device in homes for piece in _slices(tensor, devices[device], checkpoint)]
    pool = ThreadPoolExecutor(plan.limits.threads)
    try:
        for size_bytes in pool.map(_load_slice, slices):
            on_bytes(size_bytes)
    finally:
        pool.shutdown(cancel_futures=True)


def read_vector(checkpoint: Checkpoint, tensor: Tensor) -> np.ndarray:
    return _vector(tensor, checkpoint.extents[tensor.name])


def _slices(tensor: Tensor, device: Device, checkpoint: Checkpoint) -> Iterator[_Slice]:
    extents = checkpoint.extents[tensor.name]
    if tensor.is_vector:
        yield _Slice(tensor, device, extents, 0)
        return
    tile_bytes = tensor.weight_type.tile_bytes(tensor.columns)
    stored = WEIGHT_TYPES[extents[0].type]
    working_bytes = stored.tile_bytes(tensor.columns) * (
        1 if stored.name == tensor.type else _QUANTIZING_COPIES
    )
    step = TILE_ROWS * max(1, LOAD_SLICE_BYTES // working_bytes)
    for expert in range(tensor.experts):
        for row in range(0, tensor.rows, step):
            runs = _rows_of(extents, tensor.columns, expert * tensor.rows + row, min(step, tensor.rows - row))
            yield _Slice(
                tensor,
                device,
                tuple(runs),
                (expert * tile_count(tensor.rows) + row // TILE_ROWS) * tile_bytes,
            )


def _rows_of(extents: tuple[Extent, ...], columns: int, first: int, count: int) -> Iterator[Extent]:
    for extent in extents:
        start, end = max(first, 0), min(first + count, extent.rows)
        if start < end:
            offset = extent.offset + start * WEIGHT_TYPES[extent.type].file_row_bytes(columns)
            yield Extent(extent.path, offset, end - start, extent.type)
        first -= extent.rows


def _load_slice(piece: _Slice) -> int:
    tensor = piece.tensor
    if tensor.is_vector:
        data = _vector(tensor, piece.runs)
    else:
        parts = [_encode(_read(run, tensor.columns), run.type, tensor.type) for run in piece.runs]
        data = pack(
            parts[0] if len(parts) == 1 else np.concatenate(parts), tensor.weight_type, tensor.columns
        )
    piece.device.write(tensor.name, piece.offset_bytes, data)
    return data.nbytes


def _read(extent: Extent, columns: int) -> np.ndarray:
    rows = np.empty((extent.rows, WEIGHT_TYPES[extent.type].file_row_bytes(columns)), np.uint8)
    with extent.path.open("rb") as file:
        file.seek(extent.offset)
        if file.readinto(rows.data) != rows.nbytes:
            raise ModelError(f"{extent.path} was cut short while it was being read; download it again")
    return rows


def _vector(tensor: Tensor, extents: tuple[Extent, ...]) -> np.ndarray:
    columns = tensor.elements // sum(extent.rows for extent in extents)
    return np.concatenate([_floats(_read(extent, columns), extent.type).reshape(-1) for extent in extents])


def _floats(rows: np.ndarray, stored: str) -> np.ndarray:
    import gguf

    return gguf.dequantize(rows, gguf.GGMLQuantizationType[stored])


def _encode(rows: np.ndarray, stored: str, wanted: str) -> np.ndarray:
    if stored == wanted:
        return rows
    import gguf

    return gguf.quantize(_floats(rows, stored), gguf.GGMLQuantizationType[wanted]).view(np.uint8)
