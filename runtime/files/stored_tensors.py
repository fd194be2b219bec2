"""The tensors that files hold, handed to the spec builder: each once, each of the shape expected."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path

from placement.spec import Tensor
from placement.weight_types import WEIGHT_TYPES
from probes.errors import ModelError
from runtime.checkpoint import Extent
from runtime.families.settings import quoted
from runtime.families.tensor_names import Stored, StoredNames, stored_forms


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    offset: int
    type: str  # a key of WEIGHT_TYPES, or the file's word for a type that is not one
    shape: tuple[int, ...]  # outermost first

    @property
    def row_bytes(self) -> int:
        return WEIGHT_TYPES[self.type].file_row_bytes(self.shape[-1])

    @property
    def file_bytes(self) -> int:
        return prod(self.shape[:-1]) * self.row_bytes


def by_name(tensors: Iterable[StoredTensor]) -> dict[str, StoredTensor]:
    named: dict[str, StoredTensor] = {}
    for tensor in tensors:
        if named.setdefault(tensor.name, tensor) is not tensor:
            raise ModelError(f"{tensor.path} is damaged: it holds tensor {quoted(tensor.name)} a second time")
    return named


def check_spans(path: Path, size: int, spans: Iterable[tuple[int, int]]) -> None:
    """Refuse tensors, given as (first byte, end), that overlap or reach past the end of their file."""
    end = 0
    for start, stop in sorted(spans):
        if start < end:
            raise ModelError(f"{path} is damaged: two of its tensors overlap; download it again")
        end = stop
    if end > size:
        raise ModelError(f"{path} is cut off: it has {size:,} of {end:,} bytes; download it again")


class StoredTensors:
    def __init__(self, label: str, tensors: Mapping[str, StoredTensor], names: StoredNames) -> None:
        self._label, self._tensors, self._names = label, tensors, names
        self._unused = dict(tensors)
        self.extents: dict[str, tuple[Extent, ...]] = {}

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        form = self._find(name) or stored_forms(name, self._names)[0]
        if form.per_expert:
            pieces = [self._use(form.name.format(expert=index), shape[1:]) for index in range(shape[0])]
            extents = [Extent(piece.path, piece.offset, shape[1], piece.type) for piece in pieces]
            if len({piece.type for piece in pieces}) > 1:
                raise ModelError(f"{self._label}: the experts of {name} are stored in different types")
        elif form.half is not None:
            experts, rows, columns = shape
            fused = self._use(form.name, (experts, 2 * rows, columns))
            starts = range(form.half * rows, 2 * rows * experts, 2 * rows)
            extents = [
                Extent(fused.path, fused.offset + start * fused.row_bytes, rows, fused.type)
                for start in starts
            ]
        else:
            whole = self._use(form.name, shape)
            if name.endswith(".bias"):
                shape = (prod(shape),)
            extents = [Extent(whole.path, whole.offset, prod(shape[:-1]), whole.type)]
        self.extents[name] = tuple(extents)
        return Tensor(name, extents[0].type, shape)

    def check_all_used(self) -> None:
        if self._unused:
            others = f" and {len(self._unused) - 1} more" if len(self._unused) > 1 else ""
            raise ModelError(
                f"{self._label} holds tensor {quoted(next(iter(self._unused)))}{others} that its settings "
                "do not account for; it is damaged or a variant that offload does not run"
            )

    def _find(self, name: str) -> Stored | None:
        forms = stored_forms(name, self._names)
        return next((form for form in forms if form.name.format(expert=0) in self._tensors), None)

    def _use(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if (tensor := self._tensors.get(name)) is None:
            raise ModelError(f"{self._label} lacks tensor {name}, which its settings call for")
        if tensor.type not in WEIGHT_TYPES:
            raise ModelError(
                f"{self._label}: tensor {name} has weight type {quoted(tensor.type)}, which offload does not "
                "read; use a 16-bit checkpoint or a GGUF file"
            )
        if tensor.shape != shape:
            raise ModelError(
                f"{self._label}: tensor {name} has shape {tensor.shape}, but the settings call for {shape}"
            )
        self._unused.pop(name, None)
        return tensor
