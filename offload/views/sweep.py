"""Speed against VRAM, GPU layers or context, as bars."""

from collections.abc import Sequence

from rich.text import Text

from offload.console import format_bytes
from offload.views.canvas import GAUGE, Canvas, Ink, bold, faint, rate, rows
from placement.capacity import speeds
from placement.sweeps import Point

TITLES = {"vram": "VRAM of each card", "gpu-layers": "GPU layers", "context": "context"}
PREFILL = Ink("#bc8cff", "=", "▒")
FIGURE_CELLS = 7


def show_sweep(canvas: Canvas, axis: str, points: Sequence[Point]) -> None:
    labels = [_label(axis, point.value) for point in points]
    marker_cells = 2
    cells = (canvas.inner - marker_cells - max(map(len, labels)) - 4) // 2 - FIGURE_CELLS - 1
    fitting = [speeds(point.plan) for point in points if point.plan.fits]
    most_decode_tps = max((it.decode_tps for it in fitting), default=1)
    most_prefill_tps = max((it.prefill_tps for it in fitting), default=1)
    lines: list[list[Text | str]] = [["", faint("decode, tok/s"), faint("prefill, tok/s")]]
    for label, point in zip(labels, points, strict=True):
        style, predicted = bold if point.is_current else Text, speeds(point.plan)
        line: list[Text | str] = [style(canvas.either("▸ ", "> ") * point.is_current + label)]
        if point.plan.fits:
            for ink, tps, most_tps in (
                (GAUGE, predicted.decode_tps, most_decode_tps),
                (PREFILL, predicted.prefill_tps, most_prefill_tps),
            ):
                bar = canvas.paint(ink, max(round(cells * tps / most_tps), 1))
                line.append(bar + " " + style(rate(tps)))
        else:
            short_bytes = sum(device.shortfall_bytes for device in point.plan.devices)
            line.append(Text(f"short by {format_bytes(short_bytes)}", "#f85149"))
        lines.append(line)
    canvas.section(f"Predicted speed by {TITLES[axis]}", rows(lines, "rll"))


def _label(axis: str, value: int | None) -> str:
    if value is None:
        return "auto"
    return format_bytes(value).replace(".0 ", " ") if axis == "vram" else f"{value:,}"
