"""A model on disk: its spec, and where the rows of each tensor lie."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from placement.spec import ModelSpec
from placement.weight_types import WEIGHT_TYPES
from probes.errors import ModelError


class Change(NamedTuple):
    """From a vector's stored values to those in use: scale * (exp(x) or x) + shift."""

    scale: float = 1.0
    shift: float = 0.0
    exponential: bool = False


@dataclass(frozen=True)
class Extent:
    """Rows of one tensor in one file. A vector's values fill its rows evenly; most have a single row."""

    path: Path
    offset: int  # bytes from the start of the file
    rows: int
    type: str  # as stored; differs from the spec's type when the tensor is quantized while loading
    stride: int = 0  # bytes from one stored row to the next; 0 where they follow each other
    transposed: range | None = None  # the rows are these columns of a stored matrix, which has a stride
    scales: "Extent | None" = None  # MXFP4 in safetensors: `offset` has only the codes, and this the scales
    change: Change | None = None

    def part(self, rows: range, columns: int) -> "Extent":
        """Some of the rows, which have `columns` values each."""
        if self.transposed is not None:
            return replace(
                self, rows=len(rows), transposed=self.transposed[rows.start : rows.stop : rows.step]
            )
        stride = self.stride or WEIGHT_TYPES[self.type].file_row_bytes(columns)
        return replace(
            self,
            offset=self.offset + rows.start * stride,
            rows=len(rows),
            stride=self.stride if rows.step == 1 else stride * rows.step,
            scales=self.scales and self.scales.part(rows, columns),
        )


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    # By tensor name, in row order. No expert of a stack is divided between extents.
    extents: Mapping[str, tuple[Extent, ...]]
    multimodal: bool = False  # its files also hold encoders of images or sound, which are left out
    stamps: Mapping[Path, tuple[int, ...]] = field(default_factory=dict)  # of its files, as they were opened

    def stamped(self) -> "Checkpoint":
        paths = {extent.path for extents in self.extents.values() for extent in extents}
        return replace(self, stamps={path: _stamp(path) for path in paths})

    def require_unchanged(self) -> None:
        """Files are opened again for each slice, so a replaced one would mix two models."""
        for path, stamp in self.stamps.items():
            if _stamp(path) != stamp:
                raise ModelError(f"{path} changed while it was being loaded; run again once it is complete")


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def runs_of_rows(extents: Sequence[Extent], columns: int, runs: Iterable[range]) -> Iterator[list[Extent]]:
    """The extents of each run of consecutive rows."""
    starts = [0, *accumulate(extent.rows for extent in extents)]
    for run in runs:
        touched = range(bisect_right(starts, run.start) - 1, bisect_right(starts, run.stop - 1))
        yield [
            extents[at].part(
                range(extents[at].rows)[max(run.start - starts[at], 0) : run.stop - starts[at]], columns
            )
            for at in touched
        ]
