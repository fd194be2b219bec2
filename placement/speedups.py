"""What would make a plan that fits faster: other options, or other hardware."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from placement import changes
from placement.capacity import Setup, Trials, speeds
from placement.changes import CARD_GIB, GIB, LOSSES, Change, Quantization, Suggestion
from placement.fixes import shorter_contexts, smaller_kv_types
from placement.plan import CPU, Plan
from placement.planner import best_plan, choose_threads
from probes.hardware import Gpu, Holder

WORTHWHILE = 1.05  # a smaller gain is within the cost model's error
FASTER_RAM = 1.5  # about DDR5-4800 over DDR4-3200
LEAST_CONTEXT = 2048  # that is worth a gain in speed
RAM_STEPS_GIB = (4, 8, 16, 32, 64, 128, 256, 512, 1024)


def find_speedups(
    trials: Trials, quantizations: Sequence[Quantization], ram_holders: Sequence[Holder]
) -> list[Suggestion]:
    """The least loss of quality first, and the fastest first among equals."""
    planned = (
        Suggestion(change, plan)
        for change in _option_changes(trials, quantizations, ram_holders)
        if (plan := trials.fitting(change.setup))
    )
    faster = [
        it for it in planned if speeds(it.plan).decode_tps >= WORTHWHILE * speeds(trials.plan).decode_tps
    ]
    return sorted(faster, key=lambda it: (LOSSES.index(it.change.loss), -speeds(it.plan).decode_tps))


def find_upgrades(trials: Trials, first_card: Gpu) -> list[Suggestion]:
    """Hardware that makes the plan faster, or makes it fit. `first_card` is for a machine that has none."""
    # Kernel rates that were measured here say nothing of faster RAM. So both sides are planned from
    # estimates, and the ratio is applied to the plan's own prediction.
    plan, estimates = trials.plan, Trials(trials.plan, best_plan)
    known, estimated = speeds(plan), speeds(estimates.planned(trials.setup))
    factors = known.prefill_tps / estimated.prefill_tps, known.decode_tps / estimated.decode_tps
    upgrades = []
    for change in _hardware_changes(estimates, first_card):
        if better := estimates.fitting(change.setup):
            predicted = speeds(better).scaled(*factors)
            gain = max(predicted.decode_tps / known.decode_tps, predicted.prefill_tps / known.prefill_tps)
            if gain >= WORTHWHILE or not plan.fits:
                upgrades.append(Suggestion(change, replace(better, predicted=predicted)))
    return sorted(upgrades, key=lambda it: -speeds(it.plan).decode_tps)


def all_in_vram(plan: Plan) -> bool:
    return all(device != CPU or part.kind == "embedding" for part, device in plan.placement.items())


def _option_changes(
    trials: Trials, quantizations: Sequence[Quantization], ram_holders: Sequence[Holder]
) -> Iterator[Change]:
    setup = trials.setup
    request, gpus = setup.request, setup.hardware.gpus
    if gpus and not all_in_vram(trials.plan):
        if request.gpu_layers is not None:
            yield changes.free_placement(setup)
        else:
            yield from _context_that_stays_in_vram(trials)
        if request.vram_bytes is not None:
            yield changes.vram_cap(setup, -(-max(gpu.total_bytes for gpu in gpus) // GIB) * GIB)
        if request.reserve_bytes:
            yield changes.no_reserve(setup)
        if request.parallel > 1:
            yield changes.parallel(setup, 1)
        yield from changes.closings(setup, ram_holders)
    if request.threads:
        yield changes.threads(
            setup, choose_threads(setup.spec, setup.hardware, replace(request, threads=None))
        )
    yield from (changes.kv_type(setup, name) for name in smaller_kv_types(setup)[:1])
    yield from (changes.quantization(setup, smaller) for smaller in quantizations[:2])


def _context_that_stays_in_vram(trials: Trials) -> Iterator[Change]:
    setup = trials.setup
    whole = setup.asking(gpu_layers=len(setup.spec.layers) + 1)
    contexts = [tokens for tokens in shorter_contexts(trials.plan.context) if tokens >= LEAST_CONTEXT]
    if found := trials.first_fitting(contexts, lambda tokens: whole.asking(context=tokens)):
        change = changes.context(setup, found)
        yield replace(change, summary=f"{change.summary}, so that all of it fits in VRAM")


def _hardware_changes(trials: Trials, first_card: Gpu) -> Iterator[Change]:
    setup: Setup = trials.setup
    gpus = setup.hardware.gpus
    if trials.plan.fits and all_in_vram(trials.plan):
        return
    if trials.plan.fits:
        yield changes.faster_ram(setup, FASTER_RAM)
    elif found := trials.first_fitting(RAM_STEPS_GIB, lambda gib: changes.more_ram(setup, gib).setup):
        yield changes.more_ram(setup, found)
    if any(gpu.unified_memory for gpu in gpus):
        return
    if len(gpus) < 2:
        yield changes.added_card(setup, gpus[0] if gpus else first_card)
    if gpus and setup.request.vram_bytes is None:
        larger = [gib for gib in CARD_GIB if gib * GIB > 1.1 * max(gpu.total_bytes for gpu in gpus)]
        for change in (changes.card_size(setup, gib) for gib in larger[:2]):
            yield change
            if trials.fits(change.setup.asking(gpu_layers=len(setup.spec.layers) + 1)):
                return  # it holds the whole model, so a larger card adds nothing
