"""Measures GPUs through torch. It runs as a process of its own, so that its contexts end with it.

`python -m probes.gpu_speed measure|free [UUID...]` prints one line of JSON, with a record for each device
in torch's order. The devices named by UUID are listed but not touched.
"""

import functools
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from probes import nvml
from probes.ram import read_ram

_READ_BYTES = 2**29  # five times the largest second-level cache of a consumer card
_COPY_BYTES = 2**26
_SMALL_COPY_BYTES = 2**14  # one token's activations
_ROUND_S = 0.02


def list_devices() -> list[dict[str, Any]]:
    """Properties only, which makes no context."""
    backend = torch.accelerator.current_accelerator(check_available=True)
    if backend is None:
        return []
    if backend.type == "mps":
        total_bytes = torch.mps.recommended_max_memory()
        return [
            {"device": "mps", "name": "Apple GPU", "uuid": "", "total_bytes": total_bytes, "unified": True}
        ]
    return [_describe(backend.type, index) for index in range(torch.accelerator.device_count())]


def _describe(backend: str, index: int) -> dict[str, Any]:
    card = torch.get_device_module(backend).get_device_properties(index)
    record = {"device": f"{backend}:{index}", "name": card.name, "uuid": str(card.uuid)}
    record["total_bytes"] = card.total_memory
    if backend != "cuda":
        return record | {"unified": getattr(card, "is_integrated_gpu", False)}
    record["unified"] = bool(card.is_integrated)
    record["pci"] = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    if not torch.version.hip:
        record["compute_capability"] = f"{card.major}.{card.minor}"
        # The clock is in kHz, the bus in bits, and the memory transfers twice a cycle.
        record["peak_read_gbps"] = round(2 * card.memory_clock_rate * card.memory_bus_width / 8e6, 1)
    return record


def free_bytes(record: dict[str, Any]) -> int:
    """With this process's context already taken out."""
    if record["unified"]:
        return min(record["total_bytes"], read_ram().available_bytes)
    return torch.get_device_module(record["device"]).mem_get_info(record["device"])[0]


def measure_card(record: dict[str, Any]) -> dict[str, Any]:
    """The measured fields of `Gpu`. Context and buffer together stay within half of what was free."""
    device, uuid = torch.device(record["device"]), record["uuid"]
    before_bytes = nvml.read_free_bytes(uuid)
    if device.index:  # or pinning memory could make a context on card 0, which may be full
        torch.accelerator.set_device_index(device.index)
    now_bytes = free_bytes(record)
    allowed_bytes = min(now_bytes // 3, now_bytes - (before_bytes or 0) // 2 - 2**26)  # cuBLAS loads later
    rates: dict[str, Any] = measure_rates(device, min(_READ_BYTES, max(2**24, allowed_bytes)))
    rates["pcie_generation"], rates["pcie_lanes"] = nvml.read_link(uuid)  # still awake from the copies
    torch.get_device_module(device).empty_cache()
    after_bytes = nvml.read_free_bytes(uuid)
    if before_bytes is not None and after_bytes is not None:
        rates["context_bytes"] = max(0, before_bytes - after_bytes)
    return rates


def measure_rates(device: torch.device, buffer_bytes: int) -> dict[str, float]:
    """Everything on the device lives in one buffer of at most `buffer_bytes`."""
    module = torch.get_device_module(device)

    def wait() -> None:
        module.synchronize(*([] if device.type == "mps" else [device]))

    def giga_rate(amount: int, work: Callable[[], object]) -> float:
        return float(f"{amount / _best_seconds(work, wait) / 1e9:.4g}")

    buffer = torch.empty(buffer_bytes // 2**16 * 2**15, dtype=torch.float16, device=device).normal_()
    # The product goes first, which also lifts the clocks. It grows only on a card that is quick at it.
    half_gflops = 0.0
    for side in (256, 1024, 4096):
        if 3 * side**2 <= buffer.numel() and 2 * side**3 <= max(half_gflops, 1) * 1e9 * 5 * _ROUND_S:
            left, right, out = buffer[: 3 * side**2].view(3, side, side)
            half_gflops = giga_rate(2 * side**3, functools.partial(torch.mm, left, right.T, out=out))
    rates = {
        "half_gflops": half_gflops,
        "read_gbps": giga_rate(buffer.nbytes, buffer.view(torch.float32).sum),
    }

    far = buffer[: min(_COPY_BYTES, read_ram().available_bytes // 8) // 2]
    pageable = torch.ones_like(far, device="cpu")
    pinned = torch.ones(far.shape, dtype=far.dtype, pin_memory=device.type in ("cuda", "xpu"))
    for prefix, near in (("pageable_", pageable), ("", pinned)):
        for name, to, source in (("upload", far, near), ("download", near, far)):
            copy = functools.partial(to.copy_, source, non_blocking=True)
            rates[f"{prefix}{name}_gbps"] = giga_rate(far.nbytes, copy)

    small_far, small_near = far[: _SMALL_COPY_BYTES // 2], pinned[: _SMALL_COPY_BYTES // 2]

    def cross() -> None:
        small_far.copy_(small_near, non_blocking=True)
        wait()

    return rates | {"latency_us": round(_best_seconds(cross, wait) * 1e6, 1)}


def _best_seconds(work: Callable[[], object], wait: Callable[[], None]) -> float:
    """The time of one call, from rounds that queue enough calls to hide the launch and the wait."""

    def seconds_each(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        return (time.perf_counter() - start) / calls

    seconds_each(1)  # loads the kernel
    calls = max(1, int(_ROUND_S / seconds_each(1)))
    return min(seconds_each(calls) for _ in range(3))


def main(task: str, *untouched: str) -> None:
    records = list_devices()
    for record in records:
        if record["uuid"] not in untouched:
            try:
                if task == "measure":
                    record["rates"] = measure_card(record)
                else:
                    record["free_bytes"] = free_bytes(record)
            except RuntimeError as error:  # every error of torch's, out-of-memory included
                record["error"] = str(error).strip().partition("\n")[0]
    print("\n" + json.dumps(records))


if __name__ == "__main__":
    main(*sys.argv[1:])
