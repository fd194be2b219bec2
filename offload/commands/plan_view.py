"""A plan as text: placement, memory, predicted speed and reasons."""

from collections.abc import Iterable, Mapping
from itertools import groupby

from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from offload.console import format_bytes, plain, stdout
from placement.plan import Plan
from placement.reasons import KIND_NAMES
from placement.workload import Prediction

MEMORY_ROWS = {
    "weights": "weights_bytes",
    "KV cache": "kv_bytes",
    "recurrent state": "state_bytes",
    "scratch": "scratch_bytes",
    "overhead": "overhead_bytes",
    "draft model": "draft_bytes",
    "total": "total_bytes",
    "budget": "budget_bytes",
    "short by": "shortfall_bytes",
}


def show_plan(plan: Plan) -> None:
    stdout.print(Text.assemble((title(plan), "bold"), ": ", _verdict(plan)))
    _section("Placement", _placement(plan))
    _section("Memory", _memory(plan))
    if plan.fits and plan.predicted:
        _section("Predicted speed", _speed(plan.predicted))
    _section("Why", _rows((topic, plain(text)) for topic, text in plan.reasons))


def title(plan: Plan) -> str:
    machine = ""
    if plan.hardware:
        machine = f" on {plan.hardware.name}" + " (estimated figures)" * plan.hardware.estimated
    return plain(plan.spec.name + machine)


def _verdict(plan: Plan) -> tuple[str, str]:
    return ("fits", "green") if plan.fits else ("does not fit", "bold red")


def _section(heading: str, table: Table) -> None:
    stdout.print(Text(f"\n{heading}", "bold"))
    stdout.print(Padding(table, (0, 0, 0, 2), expand=False))


def _rows(rows: Iterable[tuple[str, ...]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="cyan", no_wrap=True)
    for row in rows:
        table.add_row(*row)
    return table


def _placement(plan: Plan) -> Table:
    rows = []
    for device in plan.devices:
        held = [part for part in plan.spec.parts if plan.placement[part] == device.name]
        phrases = []
        for kind, name in KIND_NAMES.items():
            if layers := [part.layer for part in held if part.kind == kind and part.layer is not None]:
                phrases.append(f"{name} of {len(layers)} layer{'s' * (len(layers) > 1)} ({_ranges(layers)})")
        if ends := [part.kind for part in held if part.layer is None]:
            phrases.append(" and ".join(ends))
        if device.name == plan.limits.expert_cache_device:
            phrases.append("a cache of the experts in RAM")
        if device.name == plan.limits.stream_device:
            phrases.append("prefill of the layers in RAM")
        rows.append((device.name, "\n".join(phrases) or "nothing"))
    return _rows(rows)


def _ranges(numbers: list[int]) -> str:
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda at: at[1] - at[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _memory(plan: Plan) -> Table:
    table = Table(box=None, padding=(0, 2, 0, 0), header_style="cyan")
    table.add_column()
    for device in plan.devices:
        table.add_column(device.name, justify="right")
    devices = [device.to_json() for device in plan.devices]
    for label, key in MEMORY_ROWS.items():
        sizes = [device[key] for device in devices]
        if key == "scratch_bytes" and plan.limits.expert_cache_bytes:
            cached = [
                plan.limits.expert_cache_bytes * (d.name == plan.limits.expert_cache_device)
                for d in plan.devices
            ]
            table.add_row("expert cache", *map(_size, cached))
            sizes = [max(size - cache_bytes, 0) for size, cache_bytes in zip(sizes, cached, strict=True)]
        if any(sizes):
            table.add_row(label, *map(_size, sizes), style={"total": "bold", "short by": "red"}.get(label))
    return table


def _size(size_bytes: int) -> str:
    return format_bytes(size_bytes) if size_bytes else "-"


def _speed(predicted: Prediction) -> Table:
    workload = predicted.workload
    table = _rows(
        [
            ("decode", f"{predicted.decode_tps:,.1f} tok/s  ({_shares(predicted.decode_seconds)})"),
            ("prefill", f"{predicted.prefill_tps:,.0f} tok/s  ({_shares(predicted.prefill_seconds)})"),
        ]
    )
    request = f"{workload.prompt_tokens:,} prompt and {workload.new_tokens:,} new tokens"
    table.add_row("request", f"{predicted.seconds:,.1f} s for {request}, at depth {workload.depth:,}")
    return table


def _shares(seconds: Mapping[str, float]) -> str:
    shares = sorted(((value / sum(seconds.values()), name) for name, value in seconds.items()), reverse=True)
    return "time: " + ", ".join(f"{name} {share:.0%}" for share, name in shares if share >= 0.005)
