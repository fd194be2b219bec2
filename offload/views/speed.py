"""Where the time goes, and what bounds it."""

from collections.abc import Mapping

from rich.text import Text

from offload.views.canvas import Canvas, Ink, bold, device_ink, duration, faint, rate, rows
from offload.views.layers import LABEL_CELLS
from placement.bottlenecks import Bottlenecks
from placement.cost import TRANSFERS
from placement.workload import Prediction

NOTABLE_SHARE = 0.15  # for a resource to be named after the first


def show_speed(canvas: Canvas, predicted: Prediction, bottlenecks: Bottlenecks) -> None:
    workload = predicted.workload
    phases = (
        ("decode", predicted.decode_tps, predicted.decode_seconds, bottlenecks.decode),
        ("prefill", predicted.prefill_tps, predicted.prefill_seconds, bottlenecks.prefill),
    )
    caption_cells = max(len(f"{rate(tps)} tok/s") for _, tps, _, _ in phases)
    lines: list[tuple[Text | str, Text]] = []
    for name, tps, seconds, bounds in phases:
        bar = time_bar(canvas, seconds, canvas.inner - LABEL_CELLS - 2 - caption_cells)
        lines += [
            (name.ljust(LABEL_CELLS - 2), bar + bold(f"{rate(tps)} tok/s".rjust(caption_cells + 2))),
            ("", Text(f"{duration(1 / tps)} a token:  ") + time_shares(canvas, seconds)),
            ("", _bound(bounds)),
        ]
    request = f"{workload.prompt_tokens:,} prompt and {workload.new_tokens:,} new tokens"
    lines.append(
        ("request", Text(duration(predicted.seconds)) + faint(f" for {request} at depth {workload.depth:,}"))
    )
    canvas.section("Predicted speed", rows(lines))


def time_bar(canvas: Canvas, seconds: Mapping[str, float], cells: int) -> Text:
    return canvas.bar(((_ink(name), seconds[name]) for name in _longest_first(seconds)), cells)


def time_shares(canvas: Canvas, seconds: Mapping[str, float]) -> Text:
    shares = ((name, seconds[name] / sum(seconds.values())) for name in _longest_first(seconds))
    return Text("  ").join(
        canvas.key(_ink(name), f"{'link' if name == TRANSFERS else name} {share:.0%}")
        for name, share in shares
        if share >= 0.01
    )


def _longest_first(seconds: Mapping[str, float]) -> list[str]:
    return sorted((name for name in seconds if seconds[name] > 0), key=lambda name: -seconds[name])


def _ink(name: str) -> Ink:
    return Ink("#db61a2", "=") if name == TRANSFERS else device_ink(name)


def _bound(shares: Mapping[str, float]) -> Text:
    (first, first_share), *others = shares.items()
    then = "".join(f", then {name} ({share:.0%})" for name, share in others[:1] if share >= NOTABLE_SHARE)
    return Text.assemble(faint("bound by "), bold(first), faint(f" ({first_share:.0%} of the time){then}"))
