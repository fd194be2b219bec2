"""Run a language model that is too big for your GPU, as fast as your machine allows."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from probes.errors import ContextError, DoesNotFitError, ModelError, OffloadError, UsageError

if TYPE_CHECKING:
    from offload.advising import advise
    from offload.answer import Answer, Piece
    from offload.launch import load
    from offload.model import Model
    from offload.planning import plan
    from probes.machine import probe

__all__ = [
    "Answer",
    "ContextError",
    "DoesNotFitError",
    "Model",
    "ModelError",
    "OffloadError",
    "Piece",
    "UsageError",
    "advise",
    "load",
    "plan",
    "probe",
]

# Imported on first use, so that `offload --help` is quick.
_HOMES = {
    "Answer": "offload.answer",
    "Piece": "offload.answer",
    "Model": "offload.model",
    "advise": "offload.advising",
    "load": "offload.launch",
    "plan": "offload.planning",
    "probe": "probes.machine",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'offload' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
