"""A model on disk: its spec, and where the rows of each tensor lie."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from placement.spec import ModelSpec


@dataclass(frozen=True)
class Extent:
    """Consecutive rows of one tensor in one file. A vector is a single row."""

    path: Path
    offset: int  # bytes from the start of the file
    rows: int
    type: str  # as stored; differs from the spec's type when the tensor is quantized while loading


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    # By tensor name, in row order. No expert of a stack is divided between extents.
    extents: Mapping[str, tuple[Extent, ...]]
