"""What would make a plan fit: the mildest setting of each lever, those that keep the answers intact first."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from placement import changes
from placement.capacity import Setup, Trials, Value
from placement.changes import Change, Quantization, Suggestion
from placement.kv_types import KV_TYPES
from placement.plan import CPU
from probes.hardware import Holder

CAP_STEP_BYTES = 256 << 20
CONTEXT_STEP = 1024
SHORT_CONTEXTS = (512, 256)


def find_fixes(
    trials: Trials, quantizations: Sequence[Quantization] = (), ram_holders: Sequence[Holder] = ()
) -> list[Suggestion]:
    """Single changes. Where none is enough, they are tried on top of more and more concessions."""
    single = partial(_single_fixes, trials, quantizations=quantizations, ram_holders=ram_holders)
    if fixes := list(single(trials.setup)):
        return fixes
    for conceded in _concessions(trials.setup):
        if plan := trials.fitting(conceded.setup):
            return [Suggestion(conceded, plan)]
        if fixes := list(single(conceded.setup)):
            return [Suggestion(conceded.then(fix.change), fix.plan) for fix in fixes]
    return []


def smaller_kv_types(setup: Setup) -> list[str]:
    """fp8 is left out: it saves hardly more than q8, and loses more."""
    current, size = KV_TYPES[setup.request.kv_type], 128
    return [name for name in ("q8", "q4") if KV_TYPES[name].head_bytes(size) < current.head_bytes(size)]


def _single_fixes(
    trials: Trials, setup: Setup, quantizations: Sequence[Quantization], ram_holders: Sequence[Holder]
) -> Iterator[Suggestion]:
    def mildest(change: Callable[[Setup, Value], Change], values: Sequence[Value]) -> list[Suggestion]:
        found = trials.first_fitting(values, lambda value: change(setup, value).setup)
        return [] if found is None else tried(change(setup, found))

    def tried(*candidates: Change) -> list[Suggestion]:
        return [Suggestion(change, plan) for change in candidates if (plan := trials.fitting(change.setup))]

    request, hardware = setup.request, setup.hardware
    if request.gpu_layers:
        yield from tried(*_most_gpu_layers(trials, setup))
    if request.gpu_layers is not None and hardware.gpus:
        yield from tried(changes.free_placement(setup))
    if request.drafting and request.drafting.required:
        yield from tried(changes.no_draft_model(setup))
    yield from mildest(changes.parallel, range(request.parallel - 1, 0, -1))
    yield from mildest(changes.context, shorter_contexts(request.context or 0))
    yield from tried(*changes.closings(setup, ram_holders))
    if request.reserve_bytes:
        yield from tried(changes.no_reserve(setup))
    if request.vram_bytes is not None and hardware.gpus:
        most_bytes = max(gpu.free_bytes for gpu in hardware.gpus)
        yield from mildest(changes.vram_cap, _larger_caps(request.vram_bytes, most_bytes))
    if request.ram_bytes is not None:
        yield from mildest(changes.ram_cap, _larger_caps(request.ram_bytes, hardware.cpu.ram_available_bytes))
    yield from mildest(changes.kv_type, smaller_kv_types(setup))
    yield from mildest(changes.quantization, quantizations)


def shorter_contexts(context: int) -> list[int]:
    """Round numbers, longest first."""
    longest = (context - 1) // CONTEXT_STEP * CONTEXT_STEP
    return [*range(longest, 0, -CONTEXT_STEP), *(tokens for tokens in SHORT_CONTEXTS if tokens < context)]


def _most_gpu_layers(trials: Trials, setup: Setup) -> Iterator[Change]:
    """Fewer layers relieve the cards and burden RAM, so only the cards decide."""

    def cards_suffice(layers: int) -> bool:
        devices = trials.planned(setup.asking(gpu_layers=layers)).devices
        return not any(device.shortfall_bytes for device in devices if device.name != CPU)

    fewer = range(min((setup.request.gpu_layers or 0) - 1, len(setup.spec.layers)), -1, -1)
    yield changes.gpu_layers(setup, fewer[bisect_left(fewer, True, hi=len(fewer) - 1, key=cards_suffice)])


def _larger_caps(cap_bytes: int, most_bytes: int) -> range:
    first_bytes = (cap_bytes // CAP_STEP_BYTES + 1) * CAP_STEP_BYTES
    return range(first_bytes, most_bytes + CAP_STEP_BYTES, CAP_STEP_BYTES)


def _concessions(setup: Setup) -> Iterator[Change]:
    """Each includes those before it."""
    request, conceded = setup.request, None
    steps: list[tuple[bool, Callable[[Setup], Change]]] = [
        (request.gpu_layers is not None and bool(setup.hardware.gpus), changes.free_placement),
        (bool(request.drafting and request.drafting.required), changes.no_draft_model),
        (request.parallel > 1, partial(changes.parallel, users=1)),
        (request.reserve_bytes > 0, changes.no_reserve),
        ((request.context or 0) > 2048, partial(changes.context, tokens=2048)),
        ("q8" in smaller_kv_types(setup), partial(changes.kv_type, name="q8")),
    ]
    for applies, step in steps:
        if applies:
            conceded = conceded.then(step(conceded.setup)) if conceded else step(setup)
            yield conceded
