"""A llama-server command line."""

import shlex
from collections.abc import Iterator
from typing import NamedTuple

from offload.exports.fitting import deal
from offload.exports.ggml import BATCH, GgmlMemory
from offload.exports.settings import Settings, Source
from placement.capacity import Setup
from placement.plan import CPU, Plan


class Split(NamedTuple):
    counts: list[int]  # of layers on each card; they are the last layers, and the head counts as one
    ram_feed_forwards: int  # of the model's first layers, wherever the rest of those is
    vram_bytes: int


def export(plan: Plan, source: Source) -> Settings:
    source, memory, users = source.as_gguf(), GgmlMemory(plan), plan.limits.parallel
    split = next(_splits(plan, memory), Split([], 0, 0))
    words = ["llama-server", "-hf" if source.kind == "hub" else "-m", source.file]
    words += ["-c", str(memory.context * users), "-np", str(users), "-t", str(plan.limits.threads)]
    words += ["-ub", str(BATCH), "-fa", "on", "-ngl", str(sum(split.counts))]
    if len(split.counts) > 1:
        words += ["-ts", ",".join(map(str, split.counts))]
    if Setup.of(plan).hardware.gpus and not split.counts:
        words += ["-dev", "none"]  # or prompts would still go through the GPU
    if split.ram_feed_forwards:
        words += _keeping_in_ram(plan, split.ram_feed_forwards)
    if memory.cache_type != "f16":
        words += ["-ctk", memory.cache_type, "-ctv", memory.cache_type]
    return Settings(shlex.join(words), [*source.notes, *memory.notes(split.vram_bytes)])


def _splits(plan: Plan, memory: GgmlMemory) -> Iterator[Split]:
    """Those that fit, from most in VRAM to least."""
    layers = len(plan.spec.layers)
    homes = {(part.kind, device == CPU) for part, device in plan.placement.items()}
    by_parts = ("experts", True) in homes or ("attention", True) not in homes
    if Setup.of(plan).request.gpu_layers is not None:
        by_parts = False
    trials = [(layers - memory.most_layers, count) for count in range(layers + 1 if by_parts else 1)]
    kept = layers if by_parts and ("experts", True) in homes else 0
    trials += [(first, kept) for first in range(layers - memory.most_layers + 1, layers + 1)]
    for first, in_ram in trials:
        sizes = [
            memory.layer_bytes[layer] - memory.feed_forward_bytes[layer] * (layer < in_ram)
            for layer in range(first, layers)
        ] + [memory.head_bytes]
        if counts := deal(sizes, memory.budgets(all_in_vram=not first and not in_ram)):
            yield Split(counts, in_ram, sum(sizes))


def _keeping_in_ram(plan: Plan, count: int) -> list[str]:
    if all(layer.feed_forward.router for layer in plan.spec.layers[:count]):
        return ["--n-cpu-moe", str(count)]
    layers = "|".join(map(str, range(count)))
    return ["-ot", rf"blk\.({layers})\.ffn_(gate|up|down|gate_up)(_exps)?\.weight=CPU"]
