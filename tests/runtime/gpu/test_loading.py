"""A GPU that lacks the planned memory: loading recovers with less on it, or ends with nothing held."""

import gc
import logging
import threading
from contextlib import closing, suppress

import numpy as np
import pytest
import torch

from placement.gpu_scratch import DRIVER_BYTES
from placement.planner import best_plan
from placement.request import Request
from probes.errors import DoesNotFitError, OffloadError
from runtime.loading import load
from runtime.step import Span
from tests.support.specs import make_gpu, make_hardware, make_spec
from tests.support.split_models import (
    ROUNDING,
    RandomModel,
    cache_limits,
    dense,
    fill_context,
    logits_of,
    mixture,
)
from tests.support.virtual_gpu import CapturableKernels, VirtualDriver, VirtualGpus

pytestmark = pytest.mark.split


@pytest.fixture(scope="module")
def model():
    return RandomModel(make_spec(6, width=1024, weight_type="F32"))


def planner(model, **request):
    """A `replan` that uses the real planner, on a machine whose GPU is worth using for so small a model."""
    hardware = make_hardware(make_gpu(latency_us=0.1), cores=2, read_gbps=0.2, core_gflops=0.2)
    return lambda _device, vram_bytes, _fault="": best_plan(
        model.spec, hardware, Request(96, vram_bytes, parallel=2, **request)
    )


def assert_nothing_held(gpus, threads):
    gc.collect()
    assert not any(driver.memory.used_bytes for driver in gpus.opened)
    assert not gpus.pinned
    assert threading.active_count() == threads


@pytest.mark.parametrize("recovers", [True, False])
def test_running_out_of_memory_at_each_point_of_loading(recovers, monkeypatch):
    model, threads = mixture(), threading.active_count()
    helping = {"stream_from": 8, "stream_device": "cuda:0"} | cache_limits(model, 2)
    plan, smaller = model.plan("c1ccc0", chunk=4, **helping), model.plan("cccc0c")
    for _ in range(2):  # the first load checks kernels too
        with closing(load(model.checkpoint, plan, whole := VirtualGpus(watched=False))):
            points = whole.behaviour.fallible_calls
    assert points > 40

    collect, asked = gc.collect, []
    monkeypatch.setattr(gc, "collect", lambda: collect(1))  # a full one takes longer than a load
    replan = (lambda *request: asked.append(request) or smaller) if recovers else None
    for point in range(1, points + 1):
        gpus = VirtualGpus(failures={point}, watched=False)
        with (
            suppress(() if recovers else DoesNotFitError),
            closing(load(model.checkpoint, plan, gpus, replan=replan)) as executor,
        ):
            if executor.plan is smaller:
                assert model.error(executor) < ROUNDING
            else:
                assert gpus.count("captures") < whole.count("captures")  # the one failure that is borne
        assert_nothing_held(gpus, threads)
    planned_bytes = {device.name: device.total_bytes for device in plan.devices}
    assert {name for name, *_ in asked} == ({"cuda:0", "cuda:1"} if recovers else set())
    assert all(budget_bytes < planned_bytes[name] for name, budget_bytes, _ in asked)


def test_memory_taken_since_planning_means_a_little_less_on_the_gpu(model, caplog):
    replan = planner(model)
    plan = replan("cuda:0", 1 << 30)
    planned = next(device for device in plan.devices if device.name == "cuda:0")
    free_bytes = planned.total_bytes - DRIVER_BYTES - (5 << 20)
    gpus = VirtualGpus(capacity_bytes={"cuda:0": free_bytes}, watched=False)
    with closing(load(model.checkpoint, plan, gpus, replan=replan)) as executor:
        with model.load("c" * 14) as on_cpu:
            np.testing.assert_allclose(fill_context(executor), fill_context(on_cpu), atol=ROUNDING)
        assert 0.8 * free_bytes < gpus.opened[-1].memory.used_bytes <= free_bytes
    (note,) = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert "Loading again" in note


def test_a_card_that_always_fails_is_left_out(model, monkeypatch):
    def fail(self, work):
        raise torch.AcceleratorError("CUDA error: out of memory\nFor debugging consider ...")

    monkeypatch.setattr(VirtualDriver, "run", fail)
    replan, gpus = planner(model), VirtualGpus(watched=False)
    with closing(load(model.checkpoint, replan("cuda:0", 1 << 30), gpus, replan=replan)) as executor:
        assert [device.name for device in executor.plan.devices] == ["cpu"]
    assert len(gpus.opened) <= 5


def test_stated_gpu_layers_are_refused_not_reduced(model):
    replan, threads = planner(model, gpu_layers=6), threading.active_count()
    gpus = VirtualGpus(capacity_bytes={"cuda:0": 8 << 20})
    with pytest.raises(DoesNotFitError, match=r"^cuda:0 could not give .*--gpu-layers"):
        load(model.checkpoint, replan("cuda:0", 1 << 30), gpus, replan=replan)
    assert_nothing_held(gpus, threads)


def test_the_trial_runs_the_largest_step_at_the_end_of_the_context():
    seen = set()

    class Watching(CapturableKernels):
        def launch(self, operation, tensors, step, tokens):
            seen.update((len(span.tokens), span.position + len(span.tokens)) for span in step.spans)
            super().launch(operation, tensors, step, tokens)

    with dense().load("ccc0cc", VirtualGpus(kernels=Watching, watched=False), context=200, chunk=128):
        assert (128, 200) in seen


def test_a_card_that_fails_later_gives_one_line(monkeypatch):
    def fail(self, lane):
        raise torch.AcceleratorError("CUDA error: unspecified launch failure\nFor debugging consider ...")

    gpus = VirtualGpus(watched=False)
    with dense().load("c0000c", gpus) as executor:
        monkeypatch.setattr(VirtualDriver, "synchronize", fail)
        with pytest.raises(
            OffloadError, match=r"^cuda:0 failed \(CUDA error: unspecified launch failure\).*$"
        ):
            logits_of(executor, Span([1], 0, [0]))
    assert not gpus.pinned
