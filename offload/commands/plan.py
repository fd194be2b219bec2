"""`offload plan`: where a model would go, and how fast it would run."""

import json

from offload.commands import options


def plan(
    model: options.ModelArgument,
    context: options.Context = None,
    vram: options.Vram = None,
    ram: options.Ram = None,
    reserve: options.Reserve = None,
    gpu_layers: options.GpuLayers = None,
    kv_type: options.KvType = "f16",
    quant: options.Quant = None,
    parallel: options.Parallel = 1,
    kv_tokens: options.KvTokens = None,
    threads: options.Threads = None,
    hardware: options.Hardware = None,
    as_json: options.Json = False,
) -> None:
    """Show the placement, memory and predicted speed; load nothing.

    MODEL may also be a folder with just a config.json, or a named shape such as qwen3-32b.
    """
    from offload import planning
    from offload.commands.plan_view import show_plan

    made = planning.plan(
        model,
        context=context,
        vram=vram,
        ram=ram,
        reserve=reserve,
        gpu_layers=gpu_layers,
        kv_type=kv_type,
        quant=quant,
        parallel=parallel,
        kv_tokens=kv_tokens,
        threads=threads,
        hardware=hardware,
    )
    if as_json:
        print(json.dumps(made.to_json()))
    else:
        show_plan(made)
    planning.require_fit(made)
