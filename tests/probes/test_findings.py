from dataclasses import replace

import pytest

from probes.findings import findings
from probes.hardware import Cpu, Gpu, Hardware, Holder, pcie_peak_gbps

GIB = 2**30
CPU = Cpu("cpu", 4, ("avx2",), ((1, 12), (2, 22), (3, 32), (4, 40)), 90, 32 * GIB, 28 * GIB, physical_cores=4)
CPU = replace(CPU, ram_installed_bytes=32 * GIB, ram_channels=2, ram_mts=3200, ram_rated_mts=3200)
GPU = Gpu("cuda:0", "card", 12 * GIB, 11 * GIB, 330, 25000, 25, 24, 9, peak_read_gbps=360)
GPU = replace(GPU, pcie_generation=4, pcie_lanes=16, pcie_card_generation=4, pcie_card_lanes=16)
SLOW = ((1, 10), (4, 20))


@pytest.mark.parametrize(
    ("cpu", "gpu"),
    [
        ({}, {}),
        ({"ram_channels": 1}, {}),  # the measurement shows that the firmware is wrong
        ({}, {"pcie_lanes": 8, "upload_gbps": 13}),
        ({}, {"pcie_lanes": 4, "pcie_card_lanes": 4}),
        ({}, {"unified_memory": True, "free_bytes": GIB}),
    ],
)
def test_a_sound_machine_has_no_findings(cpu, gpu):
    assert findings(Hardware("", replace(CPU, **cpu), (replace(GPU, **gpu),))) == []


@pytest.mark.parametrize(
    ("cpu", "gpu", "words"),
    [
        ({}, {"pcie_lanes": 4, "upload_gbps": 6.5}, "x4 of its x16"),
        ({}, {"pcie_generation": 3, "upload_gbps": 12}, "runs at 3.0"),
        ({}, {"upload_gbps": 6.3}, "uploads at 20%"),
        ({}, {"read_gbps": 180}, "at 50%"),
        ({}, {"free_bytes": 2 * GIB, "holders": (Holder(7, "ollama", 9 * GIB),)}, "ollama (pid 7, 9.0 GiB)"),
        ({}, {"free_bytes": 2 * GIB}, "10.0 GiB of cuda:0 is held by programs that cannot be seen"),
        ({"read_gbps": ((1, 20), (2, 39), (4, 40))}, {}, "Threads past 2 add nothing"),
        ({"read_gbps": SLOW, "ram_channels": 1}, {}, "one channel"),
        ({"read_gbps": SLOW, "ram_mts": 2133}, {}, "rated for 3200"),
        ({"ram_available_bytes": 4 * GIB}, {}, "hold 28.0 GiB"),
        ({"physical_cores": 8}, {}, "affinity leaves 4 of the 8"),
        ({"numa_nodes": 2}, {}, "2 NUMA nodes"),
        ({"instruction_sets": ()}, {}, "AVX2"),
    ],
)
def test_each_fault_is_named_once(cpu, gpu, words):
    (finding,) = findings(Hardware("", replace(CPU, **cpu), (replace(GPU, **gpu),)))
    assert words in finding


def test_link_rates_are_those_of_the_standard():
    rates = [pcie_peak_gbps(generation, 16) for generation in range(1, 6)]
    assert rates == pytest.approx([4, 8, 15.754, 31.508, 63.015], rel=1e-4)
