"""Where the model is: a strip of its layers for each kind of part, and the same in words."""

from collections.abc import Iterator
from itertools import groupby

from rich.text import Text

from offload.views.canvas import Canvas, device_ink, faint, rows
from placement.plan import Plan
from placement.reasons import KIND_NAMES
from placement.spec import EMBEDDING, HEAD

LABEL_CELLS = 14  # "feed-forward" and a gap
TICK_CELLS = 8  # the least between two layer numbers


def show_layers(canvas: Canvas, plan: Plan) -> None:
    layers = len(plan.spec.layers)
    room = max(canvas.inner - LABEL_CELLS, 8)
    cells = room // layers * layers if room // layers * layers > 0.8 * room else room
    shown_layers = [int((cell + 0.5) * layers / cells) for cell in range(cells)]
    strips: list[tuple[Text | str, Text]] = []
    for kind, name in KIND_NAMES.items():
        homes = {part.layer: device for part, device in plan.placement.items() if part.kind == kind}
        if homes and None not in homes:
            runs = ((device, len(list(run))) for device, run in groupby(map(homes.get, shown_layers)))
            painted = (canvas.paint(device_ink(device), n) if device else " " * n for device, n in runs)
            strips.append((name.ljust(LABEL_CELLS - 2), Text.assemble(*painted)))
    strips.append((faint("layer"), faint(_ticks(layers, cells))))
    holdings = [
        (
            canvas.key(device_ink(device.name), device.name.ljust(LABEL_CELLS - 4)),
            ", ".join(_holdings(plan, device.name)) or "nothing",
        )
        for device in plan.devices
    ]
    canvas.section("Placement", rows(strips), rows(holdings))


def _ticks(layers: int, cells: int) -> str:
    stride = next(1 << power for power in range(32) if (cells << power) >= TICK_CELLS * layers)
    last, ticks = str(layers - 1), ""
    for layer in range(0, layers - 1, stride):
        if (at := round(layer * cells / layers)) + 2 * len(last) < cells:
            ticks = ticks.ljust(at) + str(layer)
    return ticks + last.rjust(cells - len(ticks))


def _holdings(plan: Plan, device: str) -> Iterator[str]:
    for kind, name in KIND_NAMES.items():
        held = (part for part, home in plan.placement.items() if home == device and part.kind == kind)
        if layers := sorted(part.layer for part in held if part.layer is not None):
            yield f"{name} {_ranges(layers)}"
    yield from (part.kind for part in (EMBEDDING, HEAD) if plan.placement[part] == device)
    if device == plan.limits.expert_cache_device:
        yield "a cache of RAM's experts"
    if device == plan.limits.stream_device:
        yield "prefill of RAM's layers"
    if any(other.name == device and other.bytes_of("draft") for other in plan.devices):
        yield "the draft model"


def _ranges(numbers: list[int]) -> str:
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda at: at[1] - at[0]))
    return " ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
