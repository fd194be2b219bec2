"""The measured rates of the CPU's kernels, remembered for each machine. Reading them needs no numba."""

import time
from collections import Counter
from dataclasses import asdict

from placement.rates import ATTENTION, Rates, Roofline
from placement.spec import ModelSpec, tensors_of
from probes.cache import read_cached, write_cached
from probes.hardware import Cpu
from runtime.fingerprint import kernel_fingerprint

MINOR_SHARE = 0.01  # a type with fewer of the model's weights, such as a router's, is left to the estimate
FRESH_SECONDS = 24 * 3600  # so that rates measured on a busy machine do not stay
LEAST_SPARE_BYTES = 256 << 20  # in less, the trials would be timing the processor's caches


def remembered_rates(spec: ModelSpec, cpu: Cpu, threads: int) -> Rates | None:
    """Whatever is known of the kernels that `spec` uses."""
    if not (entry := read_cached("rates", machine_key(cpu, threads))):
        return None
    known = entry["kernels"]
    kernels = {
        name: Roofline(*known[key]["roofline"]) for name, key in _entry_keys(spec).items() if key in known
    }
    return Rates(kernels, **entry["overheads"])


def are_fresh(spec: ModelSpec, cpu: Cpu, threads: int) -> bool:
    """Whether every kernel that `spec` relies on has been measured lately."""
    entry = read_cached("rates", machine_key(cpu, threads))
    times = {key: kernel["measured_at"] for key, kernel in entry["kernels"].items()} if entry else {}
    return all(0 <= time.time() - times.get(key, 0) < FRESH_SECONDS for key in _entry_keys(spec).values())


def measure_rates(spec: ModelSpec, threads: int, spare_bytes: int) -> Rates | None:
    """Takes under a second once the kernels are compiled. None if RAM is too short for a true result."""
    if spare_bytes < LEAST_SPARE_BYTES:
        return None
    from runtime.rate_trials import run_trials

    return run_trials(main_types(spec), spec.attentions[0], threads, spare_bytes // 2)


def remember_rates(rates: Rates, spec: ModelSpec, cpu: Cpu, threads: int) -> None:
    key, names, overheads = machine_key(cpu, threads), _entry_keys(spec), asdict(rates)
    kernels = (read_cached("rates", key) or {"kernels": {}})["kernels"]
    for name, roofline in overheads.pop("kernels").items():
        kernels[names[name]] = {"roofline": roofline, "measured_at": time.time()}
    write_cached("rates", key, {"kernels": kernels, "overheads": overheads})


def machine_key(cpu: Cpu, threads: int) -> list[object]:
    """Everything that would change how fast the kernels run."""
    return [
        kernel_fingerprint(),
        cpu.name,
        cpu.cores,
        cpu.instruction_sets,
        cpu.ram_channels,
        cpu.ram_mts,
        threads,
    ]


def main_types(spec: ModelSpec) -> list[str]:
    """The types that products read, commonest first."""
    weights: Counter[str] = Counter()
    for part, block in spec.parts.items():
        for tensor in tensors_of(block):
            if part.kind != "embedding" and not tensor.is_vector:
                weights[tensor.type] += tensor.elements
    return [name for name, count in weights.most_common() if count >= MINOR_SHARE * weights.total()]


def _entry_keys(spec: ModelSpec) -> dict[str, str]:
    """Attention's rate depends on the size of a head and on how many share a KV head."""
    attention = spec.attentions[0]
    shape = f"{ATTENTION} {attention.heads}/{attention.kv_heads}x{attention.head_size}"
    return {name: name for name in main_types(spec)} | {ATTENTION: shape}
