"""`offload bench`: predicted speed beside measured."""

import json
from typing import Annotated

import typer

from offload.commands import options

MOST_ROUNDS = 100


def bench(
    model: options.ModelArgument,
    prompt_tokens: Annotated[str, typer.Option(metavar="N", help="Tokens of the timed prompt.")] = "512",
    new_tokens: Annotated[str, typer.Option(metavar="N", help="Tokens of the timed answer.")] = "128",
    depth: Annotated[str, typer.Option(metavar="N", help="Tokens already in the context.")] = "0",
    rounds: Annotated[int, typer.Option(metavar="N", min=1, max=MOST_ROUNDS, help="Timings to take.")] = 3,
    context: options.Context = None,
    vram: options.Vram = None,
    ram: options.Ram = None,
    reserve: options.Reserve = None,
    gpu_layers: options.GpuLayers = None,
    kv_type: options.KvType = "f16",
    quant: options.Quant = None,
    parallel: options.Parallel = 1,
    draft: options.Draft = "auto",
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Time the first token, prefill and decode beside their predictions.

    The difference is remembered, and corrects later plans on this machine.
    """
    from dataclasses import asdict

    from offload import benchmark
    from offload.commands.bench_view import show_comparison
    from offload.console import say
    from offload.launch import load
    from offload.options import parse_tokens
    from placement.workload import Workload

    workload = Workload(
        parse_tokens("--prompt-tokens", prompt_tokens),
        parse_tokens("--new-tokens", new_tokens),
        parse_tokens("--depth", depth, least=0),
    )
    with load(
        model,
        context=benchmark.choose_context(model, context, workload),
        vram=vram,
        ram=ram,
        reserve=reserve,
        gpu_layers=gpu_layers,
        kv_type=kv_type,
        quant=quant,
        parallel=parallel,
        draft=draft,
        threads=threads,
    ) as loaded:
        comparison = benchmark.compare(loaded, workload, rounds, say)
    benchmark.learn_from(comparison)
    if as_json:
        print(json.dumps({"model": loaded.plan.spec.name, **asdict(workload), **comparison.to_json()}))
    else:
        show_comparison(comparison, workload)
