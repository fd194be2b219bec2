"""What `offload probe` shows: each measurement beside its theoretical limit, then the findings."""

import os

from rich.console import Group
from rich.constrain import Constrain
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from offload.console import format_bytes, plain
from probes.findings import enough_threads, findings
from probes.hardware import Cpu, Gpu, Hardware, describe_holders


def probe_view(hardware: Hardware) -> Group:
    parts = [*_cpu_section(hardware.cpu), *_ram_section(hardware.cpu)]
    for gpu in hardware.gpus:
        parts += _gpu_section(gpu)
    if not hardware.gpus:
        parts += [_heading("GPU", "none in use: models run on the CPU"), Text()]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        parts += [Text(plain(f"CUDA_VISIBLE_DEVICES={visible} hides any other card."), "dim"), Text()]
    if hardware.disk_read_gbps:
        seconds = 10 / hardware.disk_read_gbps
        parts += [
            _heading("Disk", f"reads {hardware.disk_read_gbps:.2f} GB/s: 10 GB in {seconds:.0f} s"),
            Text(),
        ]
    notes = Table.grid(padding=(0, 1))
    for finding in findings(hardware):
        notes.add_row(Text("!", "bold yellow"), Text(plain(finding) + "."))
    return Group(
        *parts, notes if notes.row_count else Text("Nothing found that slows this machine.", "green")
    )


class _Rows:
    """Label, figure, bar and remark, in columns that line up from section to section."""

    def __init__(self) -> None:
        self._table = Table.grid(padding=(0, 1), expand=True)
        self._table.add_column(width=18, no_wrap=True)
        self._table.add_column(width=13, justify="right", no_wrap=True)
        self._table.add_column(ratio=1)
        self._table.add_column(width=22, style="dim")

    def figure(self, label: str, figure: str) -> None:
        self._table.add_row(label, figure)

    def bar(self, label: str, figure: str, share: float, remark: str) -> None:
        bar = ProgressBar(1, share, complete_style="cyan", finished_style="cyan")
        self._table.add_row(label, figure, bar, remark)

    def rate(self, label: str, gbps: float, peak_gbps: float) -> None:
        if gbps and peak_gbps:
            remark = f"{gbps / peak_gbps:>4.0%} of {peak_gbps:,.1f} GB/s"
            self.bar(label, f"{gbps:,.1f} GB/s", gbps / peak_gbps, remark)
        elif gbps:
            self.figure(label, f"{gbps:,.1f} GB/s")

    def memory(self, label: str, free_bytes: int, total_bytes: int) -> None:
        share = free_bytes / total_bytes
        self.bar(label, format_bytes(free_bytes), share, f"{share:>4.0%} of {format_bytes(total_bytes)}")

    def indented(self) -> Padding:
        return Padding(Constrain(self._table, 98), (0, 0, 1, 2))


def _heading(title: str, *facts: object) -> Text:
    return Text.assemble((title, "bold"), "  ", plain(", ".join(str(fact) for fact in facts if fact)))


def _cpu_section(cpu: Cpu) -> list[Text | Padding]:
    rows = _Rows()
    rows.figure(
        "usable cores", f"{cpu.cores} of {cpu.physical_cores}" if cpu.physical_cores else str(cpu.cores)
    )
    if cpu.efficiency_cores:
        rows.figure("efficiency cores", f"{cpu.efficiency_cores} of {cpu.physical_cores}")
    rows.figure("NUMA nodes", str(cpu.numa_nodes))
    rows.figure("float32, one core", f"{cpu.core_gflops:,.0f} GFLOPS")
    return [_heading("CPU", cpu.name, " ".join(cpu.instruction_sets)), rows.indented()]


def _ram_section(cpu: Cpu) -> list[Text | Padding]:
    rows = _Rows()
    rows.memory("available", cpu.ram_available_bytes, cpu.ram_total_bytes)
    is_peak_known = cpu.peak_read_gbps >= cpu.best_read_gbps
    for threads, gbps in cpu.read_gbps:
        label = f"read, {threads} thread{'s' * (threads > 1)}"
        if is_peak_known:
            rows.rate(label, gbps, cpu.peak_read_gbps)
        else:
            share = gbps / cpu.best_read_gbps
            rows.bar(label, f"{gbps:,.1f} GB/s", share, f"{share:>4.0%} of the best")
    modules = (
        f"{cpu.ram_channels} x {cpu.ram_mts} MT/s" if is_peak_known else "theoretical speed not reported"
    )
    threads = enough_threads(cpu)
    fastest = f"{cpu.best_read_gbps:.0f} GB/s from {threads} thread{'s' * (threads > 1)}"
    return [_heading("RAM", format_bytes(cpu.ram_total_bytes), fastest, modules), rows.indented()]


def _gpu_section(gpu: Gpu) -> list[Text | Padding]:
    rows = _Rows()
    rows.memory("free", gpu.free_bytes, gpu.total_bytes)
    for label, size_bytes in (
        ("driver reserves", gpu.reserved_bytes),
        ("a context takes", gpu.context_bytes),
    ):
        if size_bytes:
            rows.figure(label, format_bytes(size_bytes))
    rows.rate("read", gpu.read_gbps, gpu.peak_read_gbps)
    rows.rate("upload, pinned", gpu.upload_gbps, gpu.peak_link_gbps)
    rows.rate("upload, pageable", gpu.pageable_upload_gbps, gpu.peak_link_gbps)
    rows.rate("download, pinned", gpu.download_gbps, gpu.peak_link_gbps)
    rows.rate("download, pageable", gpu.pageable_download_gbps, gpu.peak_link_gbps)
    rows.figure("small transfer", f"{gpu.latency_us:.1f} us")
    rows.figure("float16", f"{gpu.half_gflops / 1000:,.1f} TFLOPS")
    link = gpu.pcie_lanes and f"PCIe {gpu.pcie_generation}.0 x{gpu.pcie_lanes}"
    parts: list[Text | Padding] = [
        _heading(gpu.device, gpu.name, link, gpu.unified_memory and "shares the RAM")
    ]
    if gpu.holders:
        parts.append(Padding(Text(plain(f"in use by {describe_holders(gpu.holders)}"), "dim"), (0, 0, 0, 2)))
    return [*parts, rows.indented()]
