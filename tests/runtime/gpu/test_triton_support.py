"""A card that gets plain torch kernels is planned for their speed."""

from contextlib import closing
from dataclasses import replace

import pytest

from offload import launch
from offload.options import Options
from placement.plan import CPU
from placement.planner import best_plan
from placement.request import Request
from runtime.gpu import triton_support
from runtime.gpu.triton_support import card_identity, with_triton_faults
from runtime.loading import load
from tests.support.specs import LLAMA3_8B, QWEN3_30B_A3B, make_gpu, make_hardware, make_spec
from tests.support.split_models import RandomModel, fill_context
from tests.support.virtual_gpu import CapturableKernels, VirtualDriver, VirtualGpus


@pytest.fixture
def software(monkeypatch, tmp_path, verdicts):
    """A machine with all that Triton needs, and no verdict yet."""
    (tmp_path / "Python.h").touch()
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr("sysconfig.get_path", lambda *_: tmp_path)
    monkeypatch.setattr(triton_support, "read_cached", lambda _name, key: verdicts.get(key))
    yield
    verdicts.clear()


def why_no_triton(gpu):
    return with_triton_faults(make_hardware(gpu)).gpus[0].why_no_triton


def test_what_keeps_a_card_from_triton_is_known_before_loading(software, monkeypatch, tmp_path):
    assert not any(why_no_triton(make_gpu(compute_capability=it)) for it in ("", "8.0", "12.0"))
    assert "7.5" in why_no_triton(make_gpu(compute_capability="7.5"))
    assert "CUDA and ROCm" in why_no_triton(replace(make_gpu(), device="mps"))
    (tmp_path / "Python.h").unlink()
    assert "python3-dev" in why_no_triton(make_gpu())
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    assert "install gcc" in why_no_triton(make_gpu())
    monkeypatch.setattr(triton_support, "find_spec", lambda _name: None)
    assert "pip install triton" in why_no_triton(make_gpu())


@pytest.mark.parametrize("spec", [LLAMA3_8B, QWEN3_30B_A3B])
def test_quantized_weights_then_decode_on_the_cpu_unless_ram_lacks_the_room(spec):
    old = make_gpu(24, compute_capability="7.5")
    plan, alone = (best_plan(spec, make_hardware(*gpus), Request()) for gpus in ([old], []))
    assert set(plan.placement.values()) == {CPU}
    assert plan.predicted.decode_tps == pytest.approx(alone.predicted.decode_tps)
    assert plan.predicted.prefill_tps >= alone.predicted.prefill_tps
    assert best_plan(spec, make_hardware(old, ram_gib=3), Request()).fits


@pytest.mark.split
@pytest.mark.parametrize("remembered", [True, False], ids=["wrong result", "failed import"])
def test_a_failed_check_leads_to_a_new_plan(software, monkeypatch, caplog, remembered):
    class Broken(CapturableKernels):
        def __init__(self, plan):
            if not remembered:
                raise ImportError("DLL load failed")

        def launch(self, *_arguments):
            pass

    monkeypatch.setattr(VirtualDriver, "identity", lambda _self: card_identity("card"))
    model = RandomModel(make_spec(2, width=1024, weight_type="F32"))
    hardware = make_hardware(make_gpu(latency_us=0.1), cores=2, read_gbps=20.0, core_gflops=500.0)
    plan, gpus = best_plan(model.spec, hardware, Request(32)), VirtualGpus(kernels=Broken, watched=False)
    assert set(plan.placement.values()) != {CPU}
    replan = launch._replanner(plan, Options(hardware="rtx3060"))  # so that it uses no measured rates
    with closing(load(model.checkpoint, plan, gpus, replan=replan)) as executor:
        assert set(executor.plan.placement.values()) == {CPU}
        fill_context(executor)
    assert ["plain torch" in it for it in caplog.messages] == [True, False]
    assert ("wrong result" in why_no_triton(hardware.gpus[0])) == remembered
