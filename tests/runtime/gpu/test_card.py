"""What the virtual GPU shows, again on a real card with its real driver and kernels."""

import logging

import numpy as np
import pytest
import torch

from runtime.device import OutOfVramError
from runtime.gpu.cuda import CudaDriver
from runtime.step import Span
from tests.support.split_models import MECHANISMS, ROUNDING, cache_limits, dense, logits_of, mixture

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]

STREAMING = {"stream_from": 8, "stream_device": "cuda:0"}
TRITON_ROUNDING = 0.05  # in the median row: with 16-bit activations, a close choice of experts may flip


@pytest.fixture(autouse=True)
def _no_notes(caplog):
    """A fallback to plain torch, to no graphs or to unpinned memory would hide a fault."""
    yield
    assert not [record.message for record in caplog.get_records("call") if record.levelno >= logging.WARNING]


@pytest.fixture(params=["triton", "torch"])
def tolerance(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(CudaDriver, "fast_kernels", lambda self, plan: None)
    return ROUNDING if request.param == "torch" else TRITON_ROUNDING


@pytest.mark.parametrize("model", [dense, mixture])
@pytest.mark.parametrize("limits", [{}, STREAMING], ids=["resident", "streamed"])
@pytest.mark.parametrize("where", ["00000000", "c0c0c0c0", "ccc0c00c", "c01c1010"])
def test_logits_are_the_cpus(model, limits, where, tolerance):
    if "1" in where and torch.cuda.device_count() < 2:
        pytest.skip("one card")
    with model(3).load(where, **limits) as executor:
        assert model(3).error(executor, np.median) < tolerance
        assert model(3).error(executor, np.median) < tolerance  # now from graphs


@pytest.mark.parametrize("name", MECHANISMS)
@pytest.mark.parametrize(("where", "limits"), [("00000000", {}), ("cccccccc", STREAMING)])
def test_every_mechanism(name, where, limits, tolerance):
    model = MECHANISMS[name]()
    with model.load(where, **limits) as executor:
        assert model.error(executor, np.median) < tolerance
        assert model.error(executor, np.median) < tolerance  # now from graphs


def test_expert_cache(tolerance):
    with mixture(3).load("c0c0c0c0", **cache_limits(mixture(3), 4)) as executor:
        for _ in range(3):
            assert mixture(3).error(executor, np.median) < tolerance
        assert 0 < executor.expert_hit_rate < 1


def test_a_replay_follows_the_step_and_equals_the_launch():
    with dense().load("000000") as executor:
        first, other, again = (
            logits_of(executor, Span(ids, 0, [0])) for ids in ([1, 2, 3], [4, 5, 6, 7], [1, 2, 3])
        )
    np.testing.assert_array_equal(again, first)
    assert not np.allclose(other, first)


def test_pins_in_place_and_survives_a_refusal():
    driver, memory = CudaDriver("cuda:0"), np.zeros(1 << 24, np.uint8)
    assert driver.pin(memory[1 << 23 :])
    assert torch.from_numpy(memory[1 << 23 :]).is_pinned()
    assert not driver.pin(memory)  # overlaps
    assert torch.ones(4, device="cuda").sum().item() == 4
    driver.close()
    assert not torch.from_numpy(memory[1 << 23 :]).is_pinned()


def test_closing_frees_everything():
    for _ in range(2):  # the first load leaves cuBLAS's workspace
        before = torch.cuda.memory_allocated()
        with dense().load("c0c0c0", **STREAMING, context=1 << 17, parallel=4) as executor:
            assert torch.cuda.memory_allocated() > before + executor.plan.devices[1].bytes_of("kv")
    assert torch.cuda.memory_allocated() - before < 1 << 20


def test_more_than_the_card_has_is_refused_in_one_line():
    with pytest.raises(OutOfVramError):
        dense().load("c0000c", context=1 << 20, parallel=4096, chunk=4096)
