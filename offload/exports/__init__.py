"""A plan's nearest equivalent in another engine, fitted again with that engine's own overheads."""

from offload.exports import accelerate, llama_cpp, ollama, vllm
from offload.exports.settings import Settings, Source
from placement.plan import Plan

ENGINES = {"llama.cpp": llama_cpp, "ollama": ollama, "accelerate": accelerate, "vllm": vllm}


def export(engine: str, plan: Plan, model: str, quant: str | None = None) -> Settings:
    """`model` and `quant` are as the plan was asked for."""
    return ENGINES[engine].export(plan, Source.of(model, quant))
