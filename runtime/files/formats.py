"""Joins a format's header to the family that understands it."""

from pathlib import Path

from placement.spec import ModelSpec
from probes.errors import ModelError
from runtime.checkpoint import Checkpoint
from runtime.families import family_of_config, family_of_gguf
from runtime.families.builder import build_spec, spec_without_weights
from runtime.families.design import Design, Family
from runtime.families.settings import Settings, printable, quoted
from runtime.families.tensor_names import GGUF_NAMES
from runtime.files.gguf_header import SHARD_NAME, read_gguf
from runtime.files.model_file import ModelFile, read_json
from runtime.files.safetensors_header import has_weights, read_safetensors, weight_files
from runtime.files.stored_tensors import StoredTensors, by_name

CONFIG_NAME = "config.json"
_FLOAT_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def read_checkpoint(entry: ModelFile) -> Checkpoint:
    """`entry` is a GGUF file, or the config.json of a folder."""
    return _read_folder(entry) if entry.path.name == CONFIG_NAME else _read_gguf(entry)


def read_spec(entry: ModelFile) -> ModelSpec:
    """The spec alone, for which a config.json without its weights is enough."""
    if entry.path.name == CONFIG_NAME:
        config, family, design = _read_config(entry)
        if family.safetensors_names is None or not has_weights(entry):
            dtype = config.text("dtype", config.text("torch_dtype", "bfloat16"))
            if dtype not in _FLOAT_TYPES:
                raise config.unsupported("dtype", dtype)
            expert_type = "MXFP4" if _quantization_method(config) else None
            return spec_without_weights(
                _folder_name(entry.path.parent), family.architecture, design, _FLOAT_TYPES[dtype], expert_type
            )
    return read_checkpoint(entry).spec


def _read_gguf(file: ModelFile) -> Checkpoint:
    header, label = read_gguf(file), str(file.path)
    metadata = Settings(label, header.metadata)
    if (kind := metadata.text("general.type", "model")) != "model":
        raise ModelError(
            f"{label} is of type {quoted(kind)}, not a language model; give the model's own file"
        )
    family = family_of_gguf(metadata)
    tensors = by_name(header.tensors)
    settings = metadata.under(f"{family.architecture}.")
    design = family.from_gguf(settings, {name: tensor.shape for name, tensor in tensors.items()})
    settings.check_all_read()
    if file.path.suffix.lower() != ".gguf":  # such as a blob in Ollama's store
        name = metadata.text("general.name", file.path.name)
    else:
        name = shard["stem"] if (shard := SHARD_NAME.fullmatch(file.path.name)) else file.path.stem
    return _assemble(name, family, design, StoredTensors(label, tensors, GGUF_NAMES))


def _read_folder(file: ModelFile) -> Checkpoint:
    (_, family, design), folder = _read_config(file), file.path.parent
    if family.safetensors_names is None:
        raise ModelError(f"{folder}: offload reads {family.architecture} weights only from a GGUF file")
    tensors = by_name(read_safetensors(weight_files(file)))
    wanted = {name: tensor for name, tensor in tensors.items() if not family.is_unused(name)}
    stored = StoredTensors(str(folder), wanted, family.safetensors_names)
    return _assemble(_folder_name(folder), family, design, stored)


def _read_config(file: ModelFile) -> tuple[Settings, Family, Design]:
    config = Settings(str(file.path), read_json(file))
    family = family_of_config(config)
    method = _quantization_method(config)
    if method and (method, family.architecture) != ("mxfp4", "gpt-oss"):
        raise ModelError(
            f"{file.path.parent} is already quantized ({quoted(method)}) in a form that offload does not "
            "read; use a GGUF version or the 16-bit checkpoint"
        )
    return config, family, family.from_config(config)


def _quantization_method(config: Settings) -> str | None:
    if config.has("quantization"):
        return "mlx"
    if config.has("quantization_config"):
        return config.section("quantization_config").text("quant_method", "unnamed method")
    return None


def _assemble(name: str, family: Family, design: Design, stored: StoredTensors) -> Checkpoint:
    spec = build_spec(printable(name), family.architecture, design, stored)
    stored.check_all_used()
    return Checkpoint(spec, stored.extents)


def _folder_name(folder: Path) -> str:
    folder = folder.absolute()
    if folder.parent.name == "snapshots":  # the hub's cache: models--ORG--NAME/snapshots/COMMIT
        return folder.parent.parent.name.rpartition("--")[2]
    return folder.name
