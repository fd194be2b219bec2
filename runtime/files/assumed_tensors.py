"""The tensors that a GGUF file of some design would hold, for a spec without weights."""

from pathlib import Path

from placement.spec import ModelSpec
from runtime.families.builder import build_spec
from runtime.families.design import Design, Family
from runtime.files.stored_tensors import StoredTensor, StoredTensors


class AssumedTensors(StoredTensors):
    """Makes up each tensor that is asked for. An extent's path is the name of its stored tensor."""

    def __init__(self, family: Family, weight_type: str, expert_type: str | None = None) -> None:
        super().__init__(family.architecture, {}, family.gguf_names)
        self._weight_type, self._expert_type = weight_type, expert_type or weight_type
        self.stored: dict[str, StoredTensor] = {}

    def has(self, name: str, usually: bool = False) -> bool:
        return usually

    def _use(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        kind = self._expert_type if name.endswith("_exps.weight") else self._weight_type
        return self.stored.setdefault(name, StoredTensor(name, Path(name), 0, kind, shape))


def spec_without_weights(
    name: str, family: Family, design: Design, weight_type: str, expert_type: str | None = None
) -> ModelSpec:
    return build_spec(name, family.architecture, design, AssumedTensors(family, weight_type, expert_type))
