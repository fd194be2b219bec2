"""Plans along one axis: VRAM, GPU layers or context."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from placement import changes
from placement.capacity import Trials, speeds
from placement.plan import Plan
from placement.speedups import all_in_vram
from probes.errors import UsageError

LAYER_STEPS = 8


class Point(NamedTuple):
    value: int | None  # bytes of each card, layers or tokens; None where the planner places the parts
    plan: Plan
    is_current: bool = False

    def to_json(self) -> dict[str, Any]:
        predicted, fits = speeds(self.plan), self.plan.fits
        return {
            "value": self.value,
            "current": self.is_current,
            "fits": fits,
            "decode_tps": predicted.decode_tps if fits else None,
            "prefill_tps": predicted.prefill_tps if fits else None,
        }


def sweep(trials: Trials, axis: str) -> list[Point]:
    """In rising order, the plan itself among them."""
    if axis != "context" and not trials.setup.hardware.gpus:
        raise UsageError(f"--sweep {axis} needs a GPU and none was found; name one, as in --hardware rtx3060")
    current, *others = {"vram": _by_vram, "gpu-layers": _by_gpu_layers, "context": _by_context}[axis](trials)
    points = {point.value: point for point in (*others, current)}
    return sorted(points.values(), key=lambda point: (point.value is None, point.value))


def _by_vram(trials: Trials) -> Iterator[Point]:
    setup = trials.setup
    own_bytes, cap_bytes = max(gpu.total_bytes for gpu in setup.hardware.gpus), setup.request.vram_bytes
    own_bytes = own_bytes if cap_bytes is None else min(own_bytes, cap_bytes)
    yield Point(own_bytes, trials.plan, is_current=True)
    for gib in changes.CARD_GIB:
        if abs(gib * changes.GIB - own_bytes) > 0.05 * own_bytes:  # cards report a little under their size
            yield Point(gib * changes.GIB, plan := trials.planned(changes.card_size(setup, gib).setup))
            if plan.fits and all_in_vram(plan):
                return


def _by_gpu_layers(trials: Trials) -> Iterator[Point]:
    setup, most = trials.setup, len(trials.setup.spec.layers) + 1
    asked = setup.request.gpu_layers
    yield Point(asked, trials.plan, is_current=True)
    counts = {round(most * step / LAYER_STEPS) for step in range(LAYER_STEPS + 1)}
    # The most that the cards hold is the point of interest. RAM is set aside to find it.
    roomy = changes.more_ram(setup, 1 << 20).setup.asking(ram_bytes=None)
    if found := trials.first_fitting(range(most, 0, -1), lambda layers: roomy.asking(gpu_layers=layers)):
        counts = {round(found * step / LAYER_STEPS) for step in range(LAYER_STEPS + 1)}
        counts.add(min(found + 1, most))
    for layers in (*counts, None):
        if layers != asked:
            yield Point(layers, trials.planned(setup.asking(gpu_layers=layers)))


def _by_context(trials: Trials) -> Iterator[Point]:
    trained = trials.setup.spec.trained_context
    yield Point(trials.plan.context, trials.plan, is_current=True)
    for context in sorted({min(1 << power, trained) for power in range(10, 21)} - {trials.plan.context}):
        yield Point(context, plan := trials.planned(trials.setup.asking(context=context)))
        if not plan.fits:
            return
