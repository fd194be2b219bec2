"""The plan against what the virtual GPU counts, which knows nothing of it."""

import gc
from contextlib import closing

import pytest
import torch

from placement.cpu_scratch import LOAD_SLICE_BYTES
from placement.plan import CPU
from placement.planner import best_plan
from placement.request import Request
from placement.spec import tensors_of
from runtime.device import Lane
from runtime.loading import load
from tests.support.specs import make_gpu, make_hardware, make_spec
from tests.support.split_models import RandomModel, cache_limits, dense, fill_context, mixture
from tests.support.virtual_gpu import ForeignOperandError, VirtualDriver, VirtualGpus

pytestmark = pytest.mark.split

STREAMING = {"stream_from": 8, "stream_device": "cuda:0"}


CASES = {
    "dense": (dense, "000000", {"context": 160, "parallel": 1}),
    "two GPUs, streamed": (dense, "c1ccc0", STREAMING),
    "experts, cached and streamed": (mixture, "c0c0c0", STREAMING | {"context": 64, "parallel": 1}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_full_context_stays_within_the_plan_and_the_plan_within_2_percent(case):
    model, where, limits = CASES[case]
    limits, gpus = limits | (cache_limits(model(), 3) if model is mixture else {}), VirtualGpus(kernels=None)
    with model().load(where, gpus, **limits) as executor:
        fill_context(executor)
    for device in executor.plan.devices[1:]:
        planned_bytes = device.total_bytes - device.bytes_of("overhead")  # the driver's own is not simulated
        peak_bytes = gpus.drivers[device.name].memory.peak_bytes
        assert device.arena()[1] < peak_bytes <= planned_bytes <= 1.02 * peak_bytes


@pytest.mark.parametrize("experts", [0, 2])
def test_temporaries_stay_within_their_buffer_when_every_slice_is_full(experts):
    """A type with a table takes the most to dequantize, and these steps need several slices of rows."""
    model = RandomModel(make_spec(1, 256, 8, 8, 32, 512, 4096, experts, weight_type="MXFP4"))
    gpus = VirtualGpus(kernels=None)
    with model.load("c000", gpus, context=129, parallel=1, chunk=128, logit_rows=128) as executor:
        fill_context(executor)
    device = executor.plan.devices[1]
    temporary_bytes = gpus.drivers["cuda:0"].memory.peak_bytes - device.arena()[1]
    assert 0.4 < temporary_bytes / device.bytes_of("temporary") <= 1


def test_a_model_of_90_percent_of_both_budgets_is_planned_loaded_and_run():
    """Of the budgets less the allowances for driver, Python and loader, which would dwarf a small model."""
    model = RandomModel(make_spec(24, 512, 8, 2, 64, 1536, 512, weight_type="F16"))
    model_bytes = sum(t.packed_bytes for block in model.spec.parts.values() for t in tensors_of(block))
    allowed = {device.name: device.bytes_of("overhead") for device in dense().plan("ccc000").devices}
    allowed[CPU] += 2 * LOAD_SLICE_BYTES
    room_bytes = int(model_bytes / 0.9 / 2)
    request = Request(64, allowed["cuda:0"] + room_bytes, allowed[CPU] + room_bytes, threads=1)
    plan, gpus = best_plan(model.spec, make_hardware(make_gpu()), request), VirtualGpus(kernels=None)
    assert plan.fits
    with closing(load(model.checkpoint, plan, gpus)) as executor:
        fill_context(executor)
    gpu = next(device for device in plan.devices if device.name != CPU)
    peak_bytes = gpus.drivers["cuda:0"].memory.peak_bytes
    assert peak_bytes <= gpu.total_bytes - allowed["cuda:0"] <= 1.02 * peak_bytes


def test_closing_frees_everything():
    gpus = VirtualGpus()
    gc.disable()  # so that it does not depend on a collection
    try:
        with mixture().load("c1c0c0", gpus, **STREAMING, **cache_limits(mixture(), 3), chunk=8) as executor:
            assert gpus.pinned
        assert [driver.memory.used_bytes for driver in gpus.opened] == [0, 0]
    finally:
        gc.enable()
    assert not gpus.pinned
    assert gpus.count("abandoned") == 0
    executor.close()


class TestTheVirtualGpu:
    @staticmethod
    def run(driver, work):
        driver.run(work)
        driver.synchronize(Lane.COMPUTE)

    def test_fresh_memory_is_poisoned(self):
        assert VirtualDriver(64).allocate(64).view(torch.float16).isnan().all()

    def test_temporaries_count_against_its_capacity(self):
        driver = VirtualDriver(1000)
        arena = driver.allocate(400)
        self.run(driver, lambda: arena + 1)
        assert (driver.memory.used_bytes, driver.memory.peak_bytes) == (400, 800)
        with pytest.raises(torch.OutOfMemoryError):
            self.run(driver, lambda: arena + 1 + arena)

    def test_operands_from_elsewhere_are_refused(self):
        driver, in_ram = VirtualDriver(1000), torch.zeros(8, dtype=torch.uint8)
        here, on_another = driver.allocate(8), VirtualDriver(1000).allocate(8)
        for work in (lambda: here + in_ram, lambda: here + on_another, lambda: here + torch.arange(8)):
            with pytest.raises(ForeignOperandError):
                self.run(driver, work)

    def test_work_waits_until_it_is_waited_for(self):
        driver, in_ram = VirtualDriver(1000), torch.zeros(8, dtype=torch.uint8)
        driver.copy(Lane.KV, in_ram, driver.allocate(8))
        driver.synchronize(Lane.COMPUTE)
        assert not in_ram.any()
        driver.synchronize(Lane.KV)
        assert in_ram.all()
