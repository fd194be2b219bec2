"""Names what holds a machine back, and what to do about it."""

from collections.abc import Iterator

from probes.hardware import Cpu, Gpu, Hardware, describe_holders
from probes.units import format_bytes

_AS_GOOD = 0.95  # rounds differ by a few percent


def findings(hardware: Hardware) -> list[str]:
    """One sentence or two for each, the cards first."""
    cards = [finding for gpu in hardware.gpus for finding in _gpu_findings(gpu)]
    disk = []
    if 0 < hardware.disk_read_gbps < 0.3:
        disk = [f"The disk needs {10 / hardware.disk_read_gbps:.0f} s to load 10 GB; keep models on an SSD"]
    return [*hardware.unused_gpus, *cards, *_ram_findings(hardware.cpu), *_core_findings(hardware.cpu), *disk]


def enough_threads(cpu: Cpu) -> int:
    """The fewest threads that read RAM about as fast as any number does."""
    return next(threads for threads, gbps in cpu.read_gbps if gbps >= _AS_GOOD * cpu.best_read_gbps)


def _gpu_findings(gpu: Gpu) -> Iterator[str]:
    if 0 < gpu.read_gbps < 0.7 * gpu.peak_read_gbps:
        yield (
            f"{gpu.device} reads its memory at {gpu.read_gbps / gpu.peak_read_gbps:.0%} of what it should; "
            "look for another program using it, a power limit or a laptop on battery"
        )
    if gpu.unified_memory:
        return
    held_bytes = gpu.total_bytes - gpu.reserved_bytes - gpu.free_bytes
    if held_bytes > max(2**30, 0.1 * gpu.total_bytes):
        who = describe_holders(gpu.holders) if gpu.holders else "programs that cannot be seen from here"
        yield f"{format_bytes(held_bytes)} of {gpu.device} is held by {who}; free it and more of a model fits"
    # Eight lanes get no word: many cards wire only eight, and claim sixteen.
    if 0 < gpu.pcie_lanes <= 4 and gpu.pcie_lanes != gpu.pcie_card_lanes:
        could = f" of its x{gpu.pcie_card_lanes}" if gpu.pcie_card_lanes else ""
        yield (
            f"{gpu.device}'s link runs at x{gpu.pcie_lanes}{could}, which slows loading and long prompts; "
            "try the slot nearest the CPU, without a riser"
        )
    if 0 < gpu.pcie_generation < min(4, gpu.pcie_card_generation):
        yield (
            f"{gpu.device} can do PCIe {gpu.pcie_card_generation}.0 but runs at {gpu.pcie_generation}.0; "
            "the slot, the CPU or a firmware setting limits it"
        )
    if gpu.upload_gbps < 0.5 * gpu.peak_link_gbps:
        yield (
            f"{gpu.device} uploads at {gpu.upload_gbps / gpu.peak_link_gbps:.0%} of its link's speed; "
            "the slot may hang off the chipset, or RAM may be the limit"
        )


def _ram_findings(cpu: Cpu) -> Iterator[str]:
    if cpu.ram_total_bytes < cpu.ram_installed_bytes:
        yield (
            f"A container or service limit allows {format_bytes(cpu.ram_total_bytes)} of the "
            f"{format_bytes(cpu.ram_installed_bytes)} of RAM"
        )
    if cpu.ram_available_bytes < cpu.ram_total_bytes / 2:
        held = format_bytes(cpu.ram_total_bytes - cpu.ram_available_bytes)
        yield f"Other programs hold {held} of RAM, page cache aside; close some to fit a larger model"
    # Where the measurement beats the firmware's account, the account is wrong.
    if cpu.best_read_gbps <= cpu.peak_read_gbps:
        if cpu.ram_channels == 1:
            yield "RAM uses one channel; a module on the second would nearly double the CPU's decode speed"
        if cpu.ram_mts < 0.9 * cpu.ram_rated_mts:
            yield (
                f"RAM runs at {cpu.ram_mts} MT/s but is rated for {cpu.ram_rated_mts}; "
                "if the CPU allows it, turn on XMP or EXPO in the firmware"
            )
    if cpu.numa_nodes > 1:
        yield f"RAM is divided among {cpu.numa_nodes} NUMA nodes; try `numactl --interleave=all`"


def _core_findings(cpu: Cpu) -> Iterator[str]:
    if cpu.cores < cpu.physical_cores:
        by_quota = cpu.quota_cpus and max(1, int(cpu.quota_cpus)) == cpu.cores
        cause = f"A quota of {cpu.quota_cpus:g} CPUs" if by_quota else "CPU affinity"
        yield f"{cause} leaves {cpu.cores} of the {cpu.physical_cores} cores; more threads would only stall"
    if (threads := enough_threads(cpu)) < cpu.cores:
        yield f"Threads past {threads} add nothing to RAM bandwidth; they speed up prompts, not decoding"
    if not cpu.instruction_sets:
        yield "The CPU has neither AVX2 nor Arm's dot product, so its kernels are slow; a VM may hide them"
