"""How fast a device's kernels run: measured by the runtime where it can, otherwise estimated from probes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from placement.gpu_scratch import LARGEST_TEMPORARY_BYTES, PEAK_BYTES_PER_WEIGHT
from placement.weight_types import WEIGHT_TYPES, WeightType
from probes.hardware import Cpu, Gpu

ATTENTION = "attention"


class Roofline(NamedTuple):
    """A kernel's time is a norm of its reading time and its arithmetic time.

    `overlap` is the norm's exponent: at 1 the two add up, and a large one leaves only the longer.
    """

    read_gbps: float
    gflops: float
    overlap: float = 3.0

    def seconds(self, read_bytes: float, flops: float) -> float:
        reading, arithmetic = read_bytes / self.read_gbps, flops / self.gflops
        return (reading**self.overlap + arithmetic**self.overlap) ** (1 / self.overlap) / 1e9


@dataclass(frozen=True)
class Rates:
    kernels: Mapping[str, Roofline]  # products by weight type, and ATTENTION
    value_ns: float  # for each activation that an operation reads or writes
    operation_us: float  # the fixed cost of each operation
    expert_tile_ns: float = 0.0  # for each tile of an expert in use, which lies apart from the one before

    def overridden_by(self, measured: "Rates") -> "Rates":
        return replace(measured, kernels={**self.kernels, **measured.kernels})


# Quantized products multiply in int8. This is their arithmetic relative to the core's float32 rate.
INT8_SPEEDUP = {"avx512_vnni": 2.8, "avx_vnni": 2.5, "neon_dot": 2.5, "avx2": 1.6}
PORTABLE_SPEEDUP = 0.3
LAUNCH_US = 12.0  # of a plain torch kernel: half is Python's, measured, and half is assumed for the driver


def read_gbps(cpu: Cpu, threads: int) -> float:
    counts, bandwidths = zip((0, 0.0), *cpu.read_gbps, strict=True)
    return float(np.interp(min(threads, cpu.cores), counts, bandwidths))


def estimate_cpu_rates(cpu: Cpu, threads: int) -> Rates:
    cores = min(threads, cpu.cores)
    bandwidth_gbps, gflops = 0.85 * read_gbps(cpu, threads), cores * cpu.core_gflops
    int8_speedup = max((INT8_SPEEDUP.get(name, 0) for name in cpu.instruction_sets), default=0)
    quantized = Roofline(bandwidth_gbps, gflops * (int8_speedup or PORTABLE_SPEEDUP))
    floating = Roofline(bandwidth_gbps, 0.9 * gflops)
    kernels = {name: quantized if kind.quantized else floating for name, kind in WEIGHT_TYPES.items()}
    kernels[ATTENTION] = Roofline(0.8 * bandwidth_gbps, 0.75 * gflops)
    return Rates(kernels, value_ns=0.2 / cores, operation_us=3.0, expert_tile_ns=40 / cores)


def estimate_gpu_rates(gpu: Gpu) -> Rates:
    if gpu.why_no_triton:
        return _plain_torch_rates(gpu)
    products = Roofline(0.9 * gpu.read_gbps, 0.5 * gpu.half_gflops, overlap=1)  # decodes, then multiplies
    kernels = dict.fromkeys(WEIGHT_TYPES, products)
    kernels[ATTENTION] = Roofline(0.7 * gpu.read_gbps, 0.3 * gpu.half_gflops)
    return Rates(kernels, value_ns=4 / gpu.read_gbps, operation_us=5.0)


def plain_product_cost(kind: WeightType) -> tuple[float, int]:
    """Plain torch expands slices of weights to float32: bytes moved for a weight, and a slice's launches."""
    if not kind.quantized:
        return kind.file_block_bytes + 8, 3
    planes, table, scaled, zero = len(kind.planes) - 1, *map(bool, (kind.table, kind.scale_bits, kind.zero))
    return 13 + 6 * planes + 10 * table + 4 * scaled + 2 * zero, 7 + 3 * planes + 2 * table + 8 * scaled


def _plain_torch_rates(gpu: Gpu) -> Rates:
    """Python launches each kernel, and multiplies in float32. An expert's matrix is a slice of its own."""
    bandwidth_gbps, gflops = 0.7 * gpu.read_gbps, 0.2 * gpu.half_gflops
    slice_weights = LARGEST_TEMPORARY_BYTES // 2 // PEAK_BYTES_PER_WEIGHT
    # Attention moves 7 bytes for each of a float16 cache, and a byte of scores for each 10 flops.
    kernels = {ATTENTION: Roofline(bandwidth_gbps / 7, min(gflops, 10 * bandwidth_gbps), overlap=1)}
    for name, kind in WEIGHT_TYPES.items():
        moved_bytes, launches = plain_product_cost(kind)
        weight_ns = max(moved_bytes / bandwidth_gbps, 1000 * launches * LAUNCH_US / slice_weights)
        kernels[name] = Roofline(kind.file_block_bytes / kind.block / weight_ns, gflops, overlap=1)
    return Rates(kernels, 12 / bandwidth_gbps, operation_us=10 * LAUNCH_US, expert_tile_ns=400 * LAUNCH_US)
