"""What fills each device: a stacked bar over its whole memory, and the figures."""

from rich.text import Text

from offload.console import format_bytes
from offload.views.canvas import NOTHING, Canvas, Ink, bold, faint, rows
from offload.views.layers import LABEL_CELLS
from placement.capacity import Setup
from placement.plan import CPU, DevicePlan, Plan

SHORT, FREE = "short by", "free"
INKS = {
    "weights": Ink("#4493f8", "W"),
    "KV cache": Ink("#bc8cff", "K"),
    "recurrent state": Ink("#f778ba", "R"),
    "draft model": Ink("#56d4bc", "D"),
    "expert cache": Ink("#e3b341", "E"),
    "scratch": Ink("#9ecbff", "s"),
    "driver, Python": Ink("#b08968", "d"),
    SHORT: Ink("#f85149", "!"),
    FREE: NOTHING,
    "margin, limits": Ink("#8b949e", "-", glyph="░"),
    "other programs": Ink("#6e7681", "x"),
}


def show_memory(canvas: Canvas, plan: Plan) -> None:
    sizes = {device.name: _sizes(plan, device) for device in plan.devices}
    captions = {
        device.name: f"{format_bytes(device.total_bytes)} of {format_bytes(_capacity(plan, device.name)[0])}"
        for device in plan.devices
    }
    cells = canvas.inner - LABEL_CELLS - 2 - max(map(len, captions.values()))
    bars = [
        (
            _name(device.name).ljust(LABEL_CELLS - 2),
            canvas.bar(_stack(sizes[device.name], device.budget_bytes), cells),
            Text(captions[device.name], "bold #f85149" if device.shortfall_bytes else ""),
        )
        for device in plan.devices
    ]
    figures: list[list[Text | str]] = [["", *(bold(_name(name)) for name in sizes)]]
    for label, ink in INKS.items():
        if any(device[label] for device in sizes.values()):
            cells_of_row = (format_bytes(it[label]) if it[label] else faint("-") for it in sizes.values())
            figures.append([canvas.key(ink, label), *cells_of_row])
    canvas.section("Memory", rows(bars, "llr"), " ", rows(figures, "l" + "r" * len(sizes)))


def _name(device: str) -> str:
    return "RAM" if device == CPU else device


def _capacity(plan: Plan, device: str) -> tuple[int, int]:
    """All of its memory, and what was free of it."""
    hardware = Setup.of(plan).hardware
    cards = {gpu.device: (gpu.total_bytes, gpu.free_bytes) for gpu in hardware.gpus}
    return cards.get(device, (hardware.cpu.ram_total_bytes, hardware.cpu.ram_available_bytes))


def _sizes(plan: Plan, device: DevicePlan) -> dict[str, int]:
    total_bytes, free_bytes = _capacity(plan, device.name)
    cache_bytes = sum(it.aligned_bytes for it in device.buffers if it.name.startswith("slots."))
    sizes = (
        device.bytes_of("weights"),
        device.bytes_of("kv"),
        device.bytes_of("state"),
        device.bytes_of("draft"),
        cache_bytes,
        device.bytes_of("scratch", "temporary") - cache_bytes,
        device.bytes_of("overhead"),
        device.shortfall_bytes,
        max(device.budget_bytes - device.total_bytes, 0),
        max(free_bytes - device.budget_bytes, 0),
        max(total_bytes - free_bytes, 0),
    )
    return dict(zip(INKS, sizes, strict=True))


def _stack(sizes: dict[str, int], budget_bytes: int) -> list[tuple[Ink, float]]:
    """What lies past the budget is drawn as the shortfall, whatever its kind."""
    stack: list[tuple[Ink, float]] = []
    labels = list(sizes)
    for label in labels[: labels.index(SHORT)]:
        stack.append((INKS[label], within_bytes := min(sizes[label], budget_bytes)))
        budget_bytes -= within_bytes
    return stack + [(INKS[label], sizes[label]) for label in labels[labels.index(SHORT) :]]
