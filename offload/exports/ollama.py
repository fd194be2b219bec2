"""An Ollama Modelfile."""

from offload.exports.fitting import deal
from offload.exports.ggml import BATCH, GgmlMemory
from offload.exports.settings import Settings, Source
from placement.plan import Plan
from probes.errors import UsageError


def export(plan: Plan, source: Source) -> Settings:
    source, memory = source.as_gguf(), GgmlMemory(plan)
    gpu_layers, vram_bytes = _gpu_layers(memory)
    name = f"hf.co/{source.name}" if source.kind == "hub" else source.name
    if '"' in name:
        raise UsageError("a Modelfile cannot name a path with a double quote in it; rename the file")
    server = f"OLLAMA_FLASH_ATTENTION=1 OLLAMA_KV_CACHE_TYPE={memory.cache_type}"
    lines = [
        f"# Start the server with: {server} OLLAMA_NUM_PARALLEL={plan.limits.parallel} ollama serve",
        f'FROM "{name}"',
        f"PARAMETER num_ctx {plan.context}",
        f"PARAMETER num_gpu {gpu_layers}",
        f"PARAMETER num_batch {BATCH}",
        f"PARAMETER num_thread {plan.limits.threads}",
    ]
    notes = ["Save this as Modelfile, then: ollama create NAME -f Modelfile", *source.notes]
    if 0 < gpu_layers <= len(plan.spec.layers):
        notes.append("A Modelfile places whole layers only.")
    return Settings("\n".join(lines), [*notes, *memory.notes(vram_bytes)])


def _gpu_layers(memory: GgmlMemory) -> tuple[int, int]:
    """The count and its bytes. It fits whether Ollama's version counts the head first or last."""
    layers = len(memory.layer_bytes)
    everything = [*memory.layer_bytes, memory.head_bytes]
    if memory.most_layers == layers and deal(everything, _budgets(memory, all_in_vram=True)):
        return layers + 1, sum(everything)
    for count in range(memory.most_layers, 0, -1):
        readings = memory.layer_bytes[-count:], everything[-count:]
        if all(deal(sizes, _budgets(memory, all_in_vram=False)) for sizes in readings):
            return count, max(map(sum, readings))
    return 0, 0


def _budgets(memory: GgmlMemory, all_in_vram: bool) -> list[int]:
    """Ollama divides layers among cards by itself, so each of several keeps room for one more."""
    budgets = memory.budgets(all_in_vram)
    return [budget_bytes - max(memory.layer_bytes) * (len(budgets) > 1) for budget_bytes in budgets]
