"""From a MODEL argument to files on this machine, or to a spec for planning."""

from os import PathLike
from pathlib import Path

from offload.shapes import find_shape, shape_spec
from placement.spec import ModelSpec
from runtime.files import entry_file
from runtime.files.formats import read_spec
from runtime.files.quantization_mixes import as_mix


def fetch(model: str | PathLike[str]) -> Path:
    path = Path(model).expanduser()
    entry_file(path)
    return path


def describe(model: str | PathLike[str], quant: str | None = None) -> ModelSpec:
    if isinstance(model, str) and not Path(model).exists() and (shape := find_shape(model)):
        return shape_spec(shape, quant)
    spec = read_spec(entry_file(Path(model).expanduser()))
    return as_mix(spec, quant) if quant else spec
