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
from runtime.families.views import View

BYTES = "U8"  # the safetensors type of MXFP4 codes and scales
_MXFP4 = WEIGHT_TYPES["MXFP4"]


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    offset: int
    type: str  # a key of WEIGHT_TYPES, or the file's word for a type that is not one
    shape: tuple[int, ...]  # outermost first

    @property
    def file_bytes(self) -> int:
        if self.type == BYTES:
            return prod(self.shape)
        return prod(self.shape[:-1]) * WEIGHT_TYPES[self.type].file_row_bytes(self.shape[-1])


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

    def has(self, name: str, usually: bool = False) -> bool:
        return self._find(name) is not None

    def view(self, name: str, shape: tuple[int, ...]) -> View:
        form = self._find(name) or stored_forms(name, self._names)[0]
        if form.per_expert:
            pieces = [self._use(form.name.format(expert=index), shape[1:]) for index in range(shape[0])]
            if len({piece.type for piece in pieces}) > 1:
                raise ModelError(f"{self._label}: the experts of {name} are stored in different types")
            return View(shape, tuple(Extent(it.path, it.offset, prod(shape[1:-1]), it.type) for it in pieces))
        if form.half is None:
            return self._whole(form, shape)
        *stack, rows, columns = (*shape, 1) if name.endswith(".bias") else shape
        both = self._whole(form, (*stack, 2 * rows, columns))
        return both.alternate_rows(form.half) if form.alternating else both.rows(form.half * rows, rows)

    def keep(self, name: str, view: View) -> Tensor:
        self.extents[name], first = view.extents, view.extents[0]
        # Blocks run along the stored rows, so only floats can hold the exact values of a turned matrix.
        turned = first.transposed is not None and WEIGHT_TYPES[first.type].quantized
        return Tensor(name, "F32" if turned else first.type, view.shape)

    def discard(self, name: str) -> None:
        if form := self._find(name):
            self._unused.pop(form.name, None)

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

    def _whole(self, form: Stored, shape: tuple[int, ...]) -> View:
        rows, columns = prod(shape[:-1]), shape[-1]
        if form.scales:
            blocks = (*shape[:-1], -(-columns // _MXFP4.block))
            codes = self._use_bytes(form.name, (*blocks, _MXFP4.block // 2))
            scales = self._use_bytes(form.scales, blocks)
            beside = Extent(scales.path, scales.offset, rows, _MXFP4.name, stride=blocks[-1])
            return View(
                shape, (Extent(codes.path, codes.offset, rows, _MXFP4.name, columns // 2, None, beside),)
            )
        if form.transposed:
            shape = (*shape[:-2], columns, shape[-2])
        whole = self._use(form.name, shape)
        view = View(
            shape, (Extent(whole.path, whole.offset, prod(shape[:-1]), whole.type, change=form.change),)
        )
        return view.transposed() if form.transposed else view

    def _use(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        tensor = self._of_shape(name, shape)
        if tensor.type not in WEIGHT_TYPES or shape[-1] % WEIGHT_TYPES[tensor.type].block:
            raise self._unreadable(tensor)
        return tensor

    def _use_bytes(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if (tensor := self._of_shape(name, shape)).type != BYTES:
            raise self._unreadable(tensor)
        return tensor

    def _of_shape(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        """Formats differ in whether they keep dimensions of size one."""
        if (tensor := self._tensors.get(name)) is None:
            raise ModelError(f"{self._label} lacks tensor {name}, which its settings call for")
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise ModelError(
                f"{self._label}: tensor {name} has shape {tensor.shape}, but the settings call for {shape}"
            )
        self._unused.pop(name, None)
        return tensor

    def _unreadable(self, tensor: StoredTensor) -> ModelError:
        return ModelError(
            f"{self._label}: tensor {tensor.name} has weight type {quoted(tensor.type)}, which offload does "
            "not read; use a 16-bit checkpoint or a GGUF file"
        )
