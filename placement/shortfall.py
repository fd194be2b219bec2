"""Says in one line why a plan does not fit, and what would make it."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from placement.plan import CPU, Plan
from placement.planner import best_plan, might_fit
from placement.reasons import describe_holders
from placement.request import Request
from probes.hardware import Hardware
from probes.units import format_bytes

SMALLEST_CONTEXT = 512  # that is worth suggesting


def describe_shortfall(plan: Plan) -> str:
    shortfalls = (
        f"{'RAM' if device.name == CPU else device.name} is short by {format_bytes(device.shortfall_bytes)} "
        f"(needs {format_bytes(device.total_bytes)}, may use {format_bytes(device.budget_bytes)})"
        for device in plan.devices
        if device.shortfall_bytes
    )
    sentences = [f"{plan.spec.name} does not fit with a context of {plan.context:,}: {', '.join(shortfalls)}"]
    if plan.hardware and plan.request:
        sentences += (
            f"On {gpu.device}, {describe_holders(gpu)}" for gpu in plan.hardware.gpus if gpu.holders
        )
        fixes = list(_tried_fixes(plan, plan.hardware, plan.request))
        fallback = "Choose a smaller model or quantization, or close other programs"
        sentences.append(f"It fits {', or '.join(fixes)}" if fixes else fallback)
    return ". ".join(sentences)


def _tried_fixes(plan: Plan, hardware: Hardware, request: Request) -> Iterator[str]:
    """Single changes to the command line, each of which has been planned and fits."""
    request = replace(request, context=plan.context, workload=None)

    def fits(changed: Request) -> bool:
        hopeful = changed != request and might_fit(
            plan.spec, hardware, changed, changed.context or plan.context
        )
        return hopeful and best_plan(plan.spec, hardware, changed).fits

    if request.gpu_layers:
        fewer = range(min(request.gpu_layers - 1, len(plan.spec.layers)), 0, -1)

        def cards_suffice(layers: int) -> bool:
            devices = best_plan(plan.spec, hardware, replace(request, gpu_layers=layers)).devices
            return not any(device.shortfall_bytes for device in devices if device.name != CPU)

        first = bisect_left(fewer, True, key=cards_suffice)
        if first < len(fewer) and fits(replace(request, gpu_layers=fewer[first])):
            yield f"with --gpu-layers {fewer[first]}"
    lifted = {
        "--gpu-layers": replace(request, gpu_layers=None),
        "--ram": replace(request, ram_bytes=None),
        "--vram": replace(request, vram_bytes=None),
        "--reserve": replace(request, reserve_bytes=0),
        "--parallel": replace(request, parallel=1),
    }
    yield from (f"without {flag}" for flag, changed in lifted.items() if fits(changed))
    shorter = [size for power in range(24, 0, -1) if SMALLEST_CONTEXT <= (size := 1 << power) < plan.context]
    first = bisect_left(shorter, True, key=lambda context: fits(replace(request, context=context)))
    if first < len(shorter):
        yield f"with --context {shorter[first]}"
