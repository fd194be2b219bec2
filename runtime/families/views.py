"""Cutting and turning stored tensors into those of a spec, by extents alone: no weight is read."""

from dataclasses import dataclass, replace
from itertools import chain
from math import prod

from placement.weight_types import WEIGHT_TYPES
from probes.errors import ModelError
from runtime.checkpoint import Change, Extent, runs_of_rows


@dataclass(frozen=True)
class View:
    shape: tuple[int, ...]
    extents: tuple[Extent, ...]

    def rows(self, first: int, count: int, period: int | None = None) -> "View":
        """`count` rows from `first` on, in each `period` rows; by default in each matrix of a stack."""
        *stack, rows, columns = self.shape
        period = period or rows
        runs = (range(start, start + count) for start in range(first, prod(stack) * rows, period))
        extents = chain.from_iterable(runs_of_rows(self.extents, columns, runs))
        return View((*stack, rows // period * count, columns), tuple(extents))

    def alternate_rows(self, first: int) -> "View":
        *stack, rows, columns = self.shape
        extents = (extent.part(range(first, extent.rows, 2), columns) for extent in self.extents)
        return View((*stack, rows // 2, columns), tuple(extents))

    def columns(self, first: int, count: int) -> "View":
        (extent,) = self.extents
        kind = WEIGHT_TYPES[extent.type]
        if first % kind.block or count % kind.block:
            raise ModelError(f"{extent.path}: {kind.name} rows cannot be cut into runs of {count} weights")
        offset, stride = extent.offset + kind.file_row_bytes(first), kind.file_row_bytes(self.shape[-1])
        return View((*self.shape[:-1], count), (replace(extent, offset=offset, stride=stride),))

    def stacked(self, matrices: int) -> "View":
        return replace(self, shape=(matrices, self.shape[0] // matrices, self.shape[1]))

    def transposed(self) -> "View":
        """Each matrix turned. None is divided between extents."""
        *stack, rows, columns = self.shape
        runs = (range(start, start + rows) for start in range(0, prod(stack) * rows, rows))
        extents = (
            replace(
                it,
                rows=columns,
                stride=WEIGHT_TYPES[it.type].file_row_bytes(columns),
                transposed=range(columns),
            )
            for (it,) in runs_of_rows(self.extents, columns, runs)
        )
        return View((*stack, columns, rows), tuple(extents))

    def changed(self, change: Change) -> "View":
        return replace(self, extents=tuple(replace(extent, change=change) for extent in self.extents))

    def flat(self) -> "View":
        return replace(self, shape=(prod(self.shape),))
