"""Says what another engine's out-of-memory failure means, and what to change in that engine."""

from collections.abc import Iterator
from dataclasses import asdict
from math import ceil
from typing import Any

from offload.oom_logs import Failure
from probes.units import format_bytes

CROWDED_BYTES = 3 << 29  # held outside PyTorch; more than its driver context and a desktop take
PURPOSES = {
    None: "",
    "model": " for the model and its context",
    "weights": " for the weights",
    "KV cache": " for the KV cache",
    "compute buffer": " for its compute buffer",
    "working memory": " while computing, after the model had loaded",
}
# How each engine spells a setting.
SETTINGS = {
    "llama.cpp": {
        "layers": "-ngl",
        "context": "-c",
        "batch": "-ub",
        "cache": "-fa on -ctk q8_0 -ctv q8_0",
        "flash": "-fa on",
        "export": "llama.cpp",
    },
    "Ollama": {
        "layers": "num_gpu",
        "context": "num_ctx",
        "batch": "num_batch",
        "cache": "OLLAMA_FLASH_ATTENTION=1 OLLAMA_KV_CACHE_TYPE=q8_0",
        "flash": "OLLAMA_FLASH_ATTENTION=1",
        "export": "ollama",
    },
}


def explanation(failure: Failure) -> dict[str, Any]:
    extra = {
        "shortfall_bytes": failure.shortfall_bytes,
        "cause": cause(failure),
        "remedies": remedies(failure),
    }
    return asdict(failure) | extra


def cause(failure: Failure) -> str:
    size = "more memory" if failure.wanted_bytes is None else format_bytes(failure.wanted_bytes)
    place = "the GPU" if failure.device == "GPU" else failure.device
    text = f"{failure.engine} could not get {size} from {place}{PURPOSES[failure.purpose]}."
    if failure.free_bytes is not None:
        total = f" of {format_bytes(failure.total_bytes)}" if failure.total_bytes else ""
        text += f" {format_bytes(failure.free_bytes)}{total} was free"
        if failure.shortfall_bytes:
            text += f", so it is short by at least {format_bytes(failure.shortfall_bytes)}."
        else:
            text += ", which looks enough: a limit, fragmentation or another program got in the way."
    return text


def remedies(failure: Failure) -> list[str]:
    """The likeliest to help first."""
    is_torch = failure.engine == "PyTorch"
    engine = "accelerate" if is_torch else SETTINGS[failure.engine]["export"]
    return [
        *(_torch_remedies(failure) if is_torch else _ggml_remedies(failure)),
        f"For settings sized to this machine: offload plan MODEL --export {engine}",
    ]


def _torch_remedies(failure: Failure) -> Iterator[str]:
    if failure.device == "RAM":
        yield "Load the weights in 16 bits (dtype=torch.bfloat16), or shorten the input or the batch."
        yield 'Let layers go to disk: device_map="auto" with an offload_folder.'
        return
    if failure.wanted_bytes and failure.total_bytes and failure.wanted_bytes > failure.total_bytes:
        yield "That one request is larger than the card, so no freeing helps: it has to shrink."
    elif (outside_bytes := failure.held.get("other programs, driver", 0)) > CROWDED_BYTES:
        yield f"{format_bytes(outside_bytes)} is held outside PyTorch; nvidia-smi names the programs."
    if (cached_bytes := failure.held.get("unused cache", 0)) >= (failure.wanted_bytes or 1):
        yield (
            f"PyTorch holds {format_bytes(cached_bytes)} in unused pieces, more than it asked for; "
            "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        )
    yield 'If it failed while loading, keep layers in RAM: device_map="auto" with a lower max_memory.'
    yield "If it failed while generating, shorten the prompt or the batch."


def _ggml_remedies(failure: Failure) -> Iterator[str]:
    names = SETTINGS[failure.engine]
    if failure.purpose == "compute buffer":
        yield f"Use smaller batches ({names['batch']} 128) and flash attention ({names['flash']})."
    if failure.device != "RAM":
        count = _layers_to_try(failure)
        how = f"lower {names['layers']}" if count is None else f"try {names['layers']} {count}"
        yield f"Put fewer layers on the GPU: {how}."
    if failure.purpose != "weights":
        now = f", now {failure.context:,}" if failure.context else ""
        yield f"Shorten the context ({names['context']}{now}); the KV cache shrinks with it."
        yield f"Halve the KV cache at a slight loss of quality: {names['cache']}"
    if failure.device == "RAM":
        yield "Close other programs, or unload other models."
    if failure.purpose in ("weights", "model"):
        yield "Use a smaller quantization of the model."


def _layers_to_try(failure: Failure) -> int | None:
    """Enough fewer to free the shortfall and a GiB, taking the layers to be alike."""
    if not (failure.layers and failure.shortfall_bytes and failure.held):
        return None
    layers, used_bytes = failure.layers[0], sum(failure.held.values())
    used_bytes += (failure.wanted_bytes or 0) * (failure.purpose == "KV cache")
    return max(layers - ceil(layers * (failure.shortfall_bytes + (1 << 30)) / used_bytes), 0)
