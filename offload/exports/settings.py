"""What an export starts from and what it yields."""

from pathlib import Path
from typing import NamedTuple

from offload.hub import hub_entry
from offload.ollama import ollama_path
from offload.sources import origin
from probes.errors import UsageError
from runtime.files import entry_file
from runtime.files.formats import CONFIG_NAME

STAND_IN = "MODEL.gguf"


class Settings(NamedTuple):
    text: str  # in the engine's own form, and nothing else
    notes: list[str]


class Source(NamedTuple):
    """The model as another program can be told of it."""

    kind: str  # "path", "hub", "ollama", or "absent" for a shape or a quantization that is not at hand
    name: str
    is_gguf: bool

    @classmethod
    def of(cls, model: str, quant: str | None) -> "Source":
        kind, name = origin(model)
        if kind == "shape" or quant:
            return cls("absent", STAND_IN, True)
        if kind == "ollama":
            return cls(kind, _printable(name), True)
        if kind == "hub":
            repo, _, tag = name.partition(":")
            return cls(kind, name, hub_entry(repo, tag or None).path.name != CONFIG_NAME)
        entry = entry_file(Path(name)).path
        is_gguf = entry.name != CONFIG_NAME
        return cls(kind, _printable(str(entry if is_gguf else entry.parent)), is_gguf)

    @property
    def file(self) -> str:
        return _printable(str(ollama_path(self.name))) if self.kind == "ollama" else self.name

    @property
    def notes(self) -> list[str]:
        return [f"Put the path of the model's GGUF file in place of {STAND_IN}."] * (self.kind == "absent")

    def as_gguf(self) -> "Source":
        return self if self.is_gguf else Source("absent", STAND_IN, True)


def _printable(name: str) -> str:
    if not name.isprintable():
        raise UsageError(f"{name!r} holds a control character, which no setting can carry safely; rename it")
    return name
