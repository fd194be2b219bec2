"""How the builders of a spec get its tensors."""

from dataclasses import dataclass
from typing import Protocol

from placement.spec import Linear, Tensor
from runtime.families.design import Design
from runtime.families.views import View


class TensorSource(Protocol):
    def has(self, name: str, usually: bool = False) -> bool:
        """Without files, the answer is `usually`."""

    def view(self, name: str, shape: tuple[int, ...]) -> View: ...

    def keep(self, name: str, view: View) -> Tensor:
        """Make the view a tensor of the spec."""

    def discard(self, name: str) -> None:
        """The files may hold this tensor, to no effect."""


@dataclass(frozen=True)
class LayerTensors:
    design: Design
    source: TensorSource
    index: int

    def name(self, role: str, kind: str = "weight") -> str:
        return f"blk.{self.index}.{role}.{kind}"

    def has(self, role: str, usually: bool = False) -> bool:
        return self.source.has(self.name(role), usually)

    def view(self, role: str, *shape: int) -> View:
        return self.source.view(self.name(role), shape)

    def piece(self, role: str, word: str, view: View) -> Tensor:
        return self.source.keep(f"{self.name(role)}:{word}", view)

    def weight(self, role: str, *shape: int) -> Tensor:
        return self.source.keep(self.name(role), self.view(role, *shape))

    def bias(self, role: str, *shape: int) -> Tensor:
        name = self.name(role, "bias")
        return self.source.keep(name, self.source.view(name, shape).flat())

    def linear(self, role: str, *shape: int) -> Linear:
        weight = self.weight(role, *shape)
        return Linear(weight, self.bias(role, *shape[:-1]) if role in self.design.biased else None)

    def split(self, role: str, columns: int, repeats: int = 1, **rows: int) -> list[Linear]:
        """The pieces of a matrix that has, `repeats` times over, the rows of each keyword in turn."""
        period, first, pieces = sum(rows.values()), 0, []
        whole = self.view(role, repeats * period, columns)
        for word, count in rows.items():
            pieces.append(Linear(self.piece(role, word, whole.rows(first, count, period))))
            first += count
        return pieces
