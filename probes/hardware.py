"""A machine as the planner sees it. Bandwidths are in 10^9 bytes a second.

Fields with a default describe and diagnose; there, zero or empty means unknown.
"""

import re
from dataclasses import dataclass

from probes.units import format_bytes


@dataclass(frozen=True)
class Cpu:
    name: str
    cores: int  # usable: the least of affinity, container quota and physical cores
    instruction_sets: tuple[str, ...]  # of "avx2", "avx_vnni", "avx512_vnni", "neon_dot"
    read_gbps: tuple[tuple[int, float], ...]  # (threads, RAM read bandwidth), ascending in threads
    core_gflops: float  # float32 matrix throughput of one core
    ram_total_bytes: int  # installed, or the container's limit where that is less
    ram_available_bytes: int  # free and reclaimable, within every container limit
    physical_cores: int = 0  # of the whole machine
    efficiency_cores: int = 0  # among the physical cores
    quota_cpus: float = 0.0  # the container's share of CPU time
    numa_nodes: int = 1
    ram_installed_bytes: int = 0
    ram_channels: int = 0  # in use, of 64 bits each
    ram_mts: int = 0  # million transfers a second, as configured
    ram_rated_mts: int = 0  # what the modules say they can do

    @property
    def best_read_gbps(self) -> float:
        return max(gbps for _, gbps in self.read_gbps)

    @property
    def peak_read_gbps(self) -> float:
        return ram_peak_gbps(self.ram_channels, self.ram_mts)


@dataclass(frozen=True)
class Holder:
    """A process that has memory on a card."""

    pid: int
    name: str  # empty where it cannot be seen, as from inside a container
    used_bytes: int  # zero on Windows, whose driver does not say


@dataclass(frozen=True)
class Gpu:
    device: str  # torch's name for it, such as "cuda:0"
    name: str
    total_bytes: int
    free_bytes: int  # before the probing process makes a context, so a plan must count `context_bytes`
    read_gbps: float
    half_gflops: float  # float16 matrix throughput
    upload_gbps: float  # from pinned RAM
    download_gbps: float
    latency_us: float  # one small transfer, waited for
    context_bytes: int = 0  # measured cost of a context, with torch's matrix library loaded
    reserved_bytes: int = 0  # kept by the driver; in `total_bytes`, never in `free_bytes`
    holders: tuple[Holder, ...] = ()  # largest first
    unified_memory: bool = False  # its memory IS the RAM: `free_bytes` and available RAM are one pool
    compute_capability: str = ""  # NVIDIA only, such as "8.6"
    peak_read_gbps: float = 0.0
    pageable_upload_gbps: float = 0.0
    pageable_download_gbps: float = 0.0
    pcie_generation: int = 0  # under load; an idle link slows down
    pcie_lanes: int = 0
    pcie_card_generation: int = 0  # the most that the card could use
    pcie_card_lanes: int = 0
    triton_fault: str = ""  # what keeps Triton from a card that suits it; the runtime knows, not the probe

    @property
    def why_no_triton(self) -> str:
        """Empty if the card gets the Triton kernels, and not those of plain torch."""
        if not self.device.startswith("cuda"):
            return "offload's Triton kernels are for CUDA and ROCm"
        if re.match(r"[1-7]\.", self.compute_capability):
            return f"Triton needs compute capability 8.0, and it has {self.compute_capability}"
        return self.triton_fault

    @property
    def peak_link_gbps(self) -> float:
        return pcie_peak_gbps(self.pcie_generation, self.pcie_lanes)


@dataclass(frozen=True)
class Hardware:
    name: str
    cpu: Cpu
    gpus: tuple[Gpu, ...] = ()
    estimated: bool = False  # figures come from data sheets, not from a probe
    disk_read_gbps: float = 0.0  # measured by a full probe only
    sources: tuple[str, ...] = ()  # of an estimate's figures
    unused_gpus: tuple[str, ...] = ()  # for each card that is present but not in `gpus`, the reason


def describe_holders(holders: tuple[Holder, ...]) -> str:
    """For a message: `ollama (pid 812, 9.1 GiB), Xorg (pid 77, 240 MiB)`."""
    named = [
        f"{holder.name or 'a process'} (pid {holder.pid}"
        + (f", {format_bytes(holder.used_bytes)})" if holder.used_bytes else ")")
        for holder in holders[:3]
    ]
    return ", ".join(named) + (f" and {len(holders) - 3} more" if len(holders) > 3 else "")


def ram_peak_gbps(channels: int, mts: int) -> float:
    return channels * mts * 8 / 1000


def pcie_peak_gbps(generation: int, lanes: int) -> float:
    """One direction, after line encoding: 8b/10b to 2.0, then 128b/130b at 8 GT/s, doubling each time."""
    lane_gbps = 0.25 * generation if generation < 3 else 2 ** (generation - 3) * 128 / 130
    return lanes * lane_gbps
