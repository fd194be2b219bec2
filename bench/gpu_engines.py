"""Times offload's plan, simpler plans and other engines on one model under one cap on VRAM.

The engines cannot share a card, so they run one after another; each figure is a median of rounds.
"""

import time
from collections.abc import Iterator
from contextlib import closing
from statistics import median

import numpy as np

from bench import gpu_peers
from bench.gpu_machines import Machine, weight_bytes
from bench.gpu_peers import PEER_PROMPT_TOKENS, Speeds, median_seconds
from placement.memory import allocate
from placement.plan import CPU, Limits, Plan
from placement.planner import best_plan
from placement.request import Request
from placement.spec import EMBEDDING, FeedForward, Part, tensors_of
from placement.workload import Workload
from probes.units import format_bytes
from runtime.checkpoint import Checkpoint
from runtime.executor import Executor
from runtime.loading import load
from runtime.step import Span

RANDOM = np.random.default_rng(0)


def feed(executor: Executor, position: int, count: int) -> None:
    limits, end = executor.plan.limits, position + count
    for first in range(position, end, limits.chunk):
        tokens = RANDOM.integers(executor.plan.spec.vocabulary, size=min(limits.chunk, end - first)).tolist()
        for logits in executor.run([Span(tokens, first, range(limits.sequence_pages))]):
            if not np.isfinite(logits).all():
                raise SystemExit(f"the logits at position {first} are not finite")


def decode_tps(executor: Executor, depth: int, new_tokens: int) -> float:
    positions = iter(range(depth, depth + new_tokens + 1))
    return 1 / median_seconds(lambda: feed(executor, next(positions), 1), most_rounds=new_tokens)


def speeds(executor: Executor, prompt_tokens: int, new_tokens: int) -> Speeds:
    prefill_tps = prompt_tokens / median_seconds(lambda: feed(executor, 0, prompt_tokens))
    return Speeds(decode_tps(executor, 0, new_tokens), prefill_tps, prompt_tokens)


def token_bytes(plan: Plan, depth: int = 0) -> dict[str, float]:
    """What one token reads on each device, with no expert cache."""
    read = {device.name: 0.0 for device in plan.devices}
    for part, block in plan.spec.parts.items():
        used = block.router.used if isinstance(block, FeedForward) and block.router else 1
        for tensor in tensors_of(block) if part != EMBEDDING else ():
            read[plan.placement[part]] += tensor.packed_bytes * min(1, used / tensor.experts)
    for device in plan.devices:
        read[device.name] += device.bytes_of("kv") * depth / plan.context
    return read


def sweep_threads(machine: Machine) -> None:
    """The CPU's kernels alone, on a few layers."""
    cpu, checkpoint = machine.hardware.cpu, machine.checkpoint(*machine.sweep_model, 4)
    spec, prompt_tokens = checkpoint.spec, min(machine.prompt_tokens, 256)
    print(f"{cpu.name} ({', '.join(cpu.instruction_sets)}), {len(spec.layers)} layers of {spec.name}\n")
    print("| Threads | Decode GB/s | Share of the best plain read | Prefill tok/s |\n|---|---|---|---|")
    for threads in sorted({min(1 << power, cpu.cores) for power in range(11)}):
        limits = Limits(context=prompt_tokens + machine.new_tokens, threads=threads)
        plan = allocate(spec, limits, dict.fromkeys(spec.parts, CPU), {CPU: cpu.ram_available_bytes})
        with closing(load(checkpoint, plan)) as executor:
            result = speeds(executor, prompt_tokens, machine.new_tokens)
        gbps = result.decode_tps * token_bytes(plan)[CPU] / 1e9
        print(f"| {threads} | {gbps:.1f} | {gbps / cpu.best_read_gbps:.0%} | {result.prefill_tps:.0f} |")


def compare(machine: Machine, shape: str, quant: str, cap: str) -> None:
    if not machine.hardware.gpus:
        raise SystemExit("there is no usable GPU; `offload probe` says why")
    checkpoint, (gpu,) = machine.checkpoint(shape, quant, None), machine.hardware.gpus
    spec, workload = checkpoint.spec, Workload(machine.prompt_tokens, 256, 0)
    request = Request(machine.depth + 2 * machine.new_tokens, machine.cap_bytes(cap, spec), workload=workload)
    plan = best_plan(spec, machine.hardware, request)
    if machine.open_accelerator:
        print("On the virtual GPU: every speed below is meaningless.")
    print(f"{shape} {quant}, {len(spec.layers)} layers, {format_bytes(weight_bytes(spec))}, on {gpu.name}")
    print(
        f"Bandwidths in GB/s: VRAM {gpu.read_gbps:.0f}, RAM {machine.hardware.cpu.best_read_gbps:.0f}, "
        f"PCIe {gpu.upload_gbps:.1f}\n"
    )
    if not plan.fits:
        raise SystemExit("the model does not fit this machine")
    with closing(load(checkpoint, plan, machine.open_accelerator)) as executor:
        ours = speeds(executor, machine.prompt_tokens, machine.new_tokens)
        for line in _findings(machine, executor, ours):
            print(f"- {line}")
    print("\n| Engine | Decode tok/s | offload's lead | Prefill tok/s | Prompt | offload's lead |")
    print("|---|---|---|---|---|---|")
    print(f"| offload | {ours.decode_tps:.1f} | | {ours.prefill_tps:.0f} | {ours.prompt_tokens} | |")
    for name, theirs in _others(machine, checkpoint, plan, request):
        if isinstance(theirs, str):
            print(f"| {name} | {theirs} | | | | |")
        else:
            print(
                f"| {name} | {theirs.decode_tps:.1f} | {ours.decode_tps / theirs.decode_tps:.2f}x "
                f"| {theirs.prefill_tps:.0f} | {theirs.prompt_tokens} "
                f"| {ours.prefill_tps / theirs.prefill_tps:.2f}x |"
            )


def _findings(machine: Machine, executor: Executor, ours: Speeds) -> Iterator[str]:
    plan, (gpu,) = executor.plan, machine.hardware.gpus
    limits, devices = plan.limits, {device.name: device for device in plan.devices}
    gbps = {CPU: machine.hardware.cpu.best_read_gbps, gpu.device: gpu.read_gbps}
    in_ram = [part for part, device in plan.placement.items() if device == CPU and part.layer is not None]
    yield f"{len(in_ram)} of {2 * len(plan.spec.layers)} parts of layers in RAM; chunks of {limits.chunk}"
    if executor.expert_hit_rate is not None:
        yield f"Cache of {format_bytes(limits.expert_cache_bytes)}: {executor.expert_hit_rate:.0%} hits"
    if plan.predicted:
        errors = plan.predicted.decode_tps / ours.decode_tps, plan.predicted.prefill_tps / ours.prefill_tps
        yield "Predicted over measured speed: decode {:.2f}, prefill {:.2f}".format(*errors)
    if in_ram:
        streamed_bytes = sum(t.packed_bytes for part in in_ram for t in tensors_of(plan.spec.parts[part]))
        link_tps = min(limits.chunk, ours.prompt_tokens) * gpu.upload_gbps * 1e9 / streamed_bytes
        way = "streamed" if limits.stream_from else "not streamed"
        yield f"Prefill, {way}: {ours.prefill_tps / link_tps:.0%} of the PCIe limit of {link_tps:.0f} tok/s"
    for depth in (0, machine.depth):
        feed(executor, 0, depth)
        tps = decode_tps(executor, depth, machine.new_tokens)
        least_seconds = sum(size / gbps[name] / 1e9 for name, size in token_bytes(plan, depth).items())
        line = f"Decode at depth {depth}: {tps:.1f} tok/s, {tps * least_seconds:.0%} of the bandwidth limit"
        if executor.expert_hit_rate is None:
            line += f", taking {1 / tps / _own_seconds(executor):.2f} times the devices' own time"
        yield line
    if gpu.device in devices:
        used_bytes, planned = machine.used_vram_bytes(), devices[gpu.device]
        yield (
            f"VRAM in use: {format_bytes(used_bytes)}, {used_bytes / planned.total_bytes:.1%} of the plan "
            f"and {used_bytes / planned.budget_bytes:.1%} of the budget"
        )


def _own_seconds(executor: Executor) -> float:
    """The latest step again, each device running its segments back to back with nothing crossing."""
    segments, rounds = [*executor._resident.segments, executor._head], []
    for _ in range(5):
        start = time.perf_counter()
        for name, device in executor._devices.items():
            for segment in segments:
                if segment.device == name:
                    segment.submit(executor._step)
            device.wait()
        rounds.append(time.perf_counter() - start)
    return median(rounds)


def _others(
    machine: Machine, checkpoint: Checkpoint, plan: Plan, request: Request
) -> Iterator[tuple[str, Speeds | str]]:
    """Each with its speeds, or with the reason that it did not run."""
    spec, gpu, budgets = plan.spec, machine.hardware.gpus[0].device, request.budgets(machine.hardware)
    prompt_tokens = min(machine.prompt_tokens, PEER_PROMPT_TOKENS)
    plain = Limits(plan.context, chunk=prompt_tokens, threads=plan.limits.threads)

    def timed(simpler: Plan) -> Speeds | str:
        if not simpler.fits:
            return "does not fit"
        with closing(load(checkpoint, simpler, machine.open_accelerator)) as executor:
            return speeds(executor, prompt_tokens, machine.new_tokens)

    def whole_layers(count: int) -> Plan:
        """As llama.cpp counts: the head, then layers from the last."""

        def home(part: Part) -> str:
            from_end = len(spec.layers) - (len(spec.layers) if part.layer is None else part.layer)
            return gpu if part != EMBEDDING and from_end < count else CPU

        return allocate(spec, plain, {part: home(part) for part in spec.parts}, budgets)

    layers = next((count for count in range(len(spec.layers) + 1, 0, -1) if whole_layers(count).fits), 0)
    yield f"{layers} whole layers, no streaming or cache", timed(whole_layers(layers))
    if spec.layers[-1].feed_forward.router:
        placement = {part: CPU if part.kind in ("embedding", "experts") else gpu for part in spec.parts}
        yield "All experts on the CPU", timed(allocate(spec, plain, placement, budgets))
    path = checkpoint.extents[spec.embedding.name][0].path
    yield "llama-cpp-python", gpu_peers.llama_cpp(path, layers, plain)
    yield "accelerate", gpu_peers.accelerate(spec, {} if machine.open_accelerator else budgets, prompt_tokens)
