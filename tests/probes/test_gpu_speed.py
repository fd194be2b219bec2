import dataclasses
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from probes import gpu_process, gpu_speed, machine
from probes.errors import OffloadError
from probes.hardware import Gpu
from tests.support.fake_nvml import FakeCard

MIB = 2**20
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_every_rate_is_measured_on_the_cpu_device():
    rates = gpu_speed.measure_rates(torch.device("cpu"), MIB)
    gpu = Gpu("cpu", "test", MIB, MIB, **rates)
    assert all(getattr(gpu, field.name) > 0 for field in dataclasses.fields(Gpu) if field.name in rates)
    assert {"pageable_upload_gbps", "pageable_download_gbps"} < set(rates)


@pytest.mark.parametrize(("free_mib", "context_mib"), [(1536, 300), (1536, 550), (2500, 500), (24000, 450)])
def test_a_card_gives_up_at_most_half_of_what_is_free(driver, monkeypatch, free_mib, context_mib):
    card = FakeCard("a", free=free_mib * MIB)
    driver.cards, buffers = [card], []

    def make_context(_):
        card.free -= context_mib * MIB
        return card.free

    def measure_rates(_, buffer_bytes):
        buffers.append(buffer_bytes)
        card.link = (4, 8)
        return {}

    monkeypatch.setattr(gpu_speed, "free_bytes", make_context)
    monkeypatch.setattr(gpu_speed, "measure_rates", measure_rates)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    rates = gpu_speed.measure_card({"device": "cuda:0", "uuid": "a"})
    assert rates == {"pcie_generation": 4, "pcie_lanes": 8, "context_bytes": context_mib * MIB}
    assert 128 * MIB < buffers[0] <= (free_mib / 2 - context_mib) * MIB


def test_a_card_is_described_from_properties_that_torch_has(monkeypatch):
    values = {"name": "RTX 3050 Laptop", "uuid": "a", "total_memory": 4096 * MIB, "is_integrated": 0}
    values |= {"major": 8, "minor": 6, "memory_clock_rate": 6_001_000, "memory_bus_width": 128}
    values |= {"pci_domain_id": 0, "pci_bus_id": 10, "pci_device_id": 0}
    if torch.version.cuda:
        assert set(values) <= set(dir(torch._C._CudaDeviceProperties))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(**values))
    monkeypatch.setattr(torch.version, "hip", None)
    record = gpu_speed._describe("cuda", 1)
    assert (record["device"], record["pci"], record["peak_read_gbps"]) == ("cuda:1", "0000:0a:00.0", 192.0)


def test_the_version_file_agrees_with_torch():
    version, backend = gpu_process.torch_build()
    assert version == torch.__version__
    assert (backend == "cuda") == bool(torch.version.cuda)


def test_the_measuring_process_answers_and_ignores_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise SystemExit('ran a file from the current folder')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    assert len(gpu_process.ask_torch("free", [])) == len(gpu_speed.list_devices())


def test_a_torch_that_cannot_be_imported_is_reported(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9: not found')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(OffloadError, match=r"^ImportError: libcudnn"):
        gpu_process.ask_torch("measure", [])


@pytest.mark.gpu
@needs_cuda
def test_real_cards_agree_with_torch(own_cache):
    hardware = machine.probe()
    assert len(hardware.gpus) == torch.cuda.device_count(), hardware.unused_gpus
    for gpu in hardware.gpus:
        free_bytes, total_bytes = torch.cuda.mem_get_info(gpu.device)
        assert gpu.name == torch.cuda.get_device_name(gpu.device)
        assert gpu.total_bytes - gpu.reserved_bytes == pytest.approx(total_bytes, rel=0.05)
        assert gpu.free_bytes - gpu.context_bytes == pytest.approx(free_bytes, abs=1024 * MIB)


@pytest.mark.gpu
@needs_cuda
def test_probing_real_cards_keeps_torch_out_of_the_process(own_cache):
    code = "import sys, probes.machine as m; assert m.probe().gpus and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
