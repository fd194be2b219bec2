import logging
from itertools import permutations

import pytest

from placement.plan import CPU, PAGE_TOKENS
from placement.planner import best_plan
from placement.request import Request
from placement.spec import tensors_of
from runtime.device import Lane
from runtime.step import Span
from tests.support.specs import LLAMA3_8B, make_gpu, make_hardware
from tests.support.split_models import ROUNDING, dense, logits_of, mixture
from tests.support.virtual_gpu import VirtualGpus

pytestmark = pytest.mark.split

STREAMING = {"stream_from": 8, "stream_device": "cuda:0"}


@pytest.mark.parametrize("model", [dense, mixture])
@pytest.mark.parametrize("where", ["cccccccc", "c0c0c0c0", "cc0c0c0c", "ccc00cc0", "1c1cc01c", "c11c11cc"])
def test_streamed_prefill_gives_the_cpus_logits(model, where):
    for seed, order in enumerate([None, (Lane.KV, Lane.WEIGHTS, Lane.COMPUTE)]):
        gpus = VirtualGpus(seed=seed, order=order, watched=False)
        with model(3).load(where, gpus, **STREAMING) as executor:
            gpus.reset_counters()
            assert model(3).error(executor) < ROUNDING
            assert gpus.count("weights_up_bytes") > 0
            assert gpus.count("unpinned_bytes") == 0


@pytest.mark.parametrize("order", list(permutations(Lane)))
def test_in_every_order_of_lanes(order):
    with dense(3).load("cccccccc", VirtualGpus(order=order, watched=False), **STREAMING) as executor:
        assert dense(3).error(executor) < ROUNDING


@pytest.mark.parametrize("model", [dense, mixture])
def test_a_weight_crosses_once_a_chunk_and_only_the_sequences_pages_do(model):
    model, gpus = model(3), VirtualGpus(watched=False)
    with model.load("cc0cccc0", gpus, **STREAMING) as executor:
        logits_of(executor, Span(range(40), 0, [4, 1]))
        gpus.reset_counters()
        logits_of(executor, Span(range(30), 40, [4, 1, 2]))
        *layers, _last_feed_forward, _head = list(model.spec.parts.items())[1:]
        streamed = [
            t for part, block in layers if executor.plan.placement[part] == CPU for t in tensors_of(block)
        ]
        uploads = gpus.drivers["cuda:0"].uploads
        assert all(uploads[executor._cpu.array(t.name).ctypes.data] == t.packed_bytes for t in streamed)
        assert gpus.count("weights_up_bytes") == sum(tensor.packed_bytes for tensor in streamed)
        page_bytes = 3 * PAGE_TOKENS * 2 * 2 * 32 * 2  # layers, tokens, keys and values, heads, size, float16
        assert (gpus.count("kv_up_bytes"), gpus.count("kv_down_bytes")) == (3 * page_bytes, 2 * page_bytes)
        assert gpus.count("waits") == 2  # for the last feed-forward's input and for the logits


def test_no_staging_is_planned_for_what_never_streams():
    plans = dense().plan("c000cc", **STREAMING), best_plan(LLAMA3_8B, make_hardware(make_gpu(24)), Request())
    assert not [it for plan in plans for device in plan.devices for it in device.buffers if "stag" in it.name]
    assert plans[1].limits.chunk > 512 and not plans[1].limits.stream_from


def test_a_short_prompt_stays_on_the_cpu():
    gpus = VirtualGpus(watched=False)
    with dense().load("cccccc", gpus, **STREAMING) as executor:
        for count, streamed in ((7, False), (8, True)):
            gpus.reset_counters()
            logits_of(executor, Span(range(count), 0, [0]))
            assert bool(gpus.count("weights_up_bytes")) == streamed


@pytest.mark.parametrize("pinned", ["nothing", "scratch"])
def test_runs_unpinned_and_says_once_what_that_costs(pinned, caplog):
    model = dense(3)
    host = next(device for device in model.plan("1ccccc0c", **STREAMING).devices if device.name == CPU)
    gpus = VirtualGpus(pin_limit_bytes=host.bytes_of("scratch") * (pinned == "scratch"), watched=False)
    with caplog.at_level(logging.WARNING, "offload"), model.load("1ccccc0c", gpus, **STREAMING) as executor:
        assert model.error(executor) < ROUNDING
        gpus.reset_counters()
        logits_of(executor, Span([1], 0, [0]))
        assert bool(gpus.count("unpinned_bytes")) == (pinned == "nothing")
    assert sum("twice as long" in message for message in caplog.messages) == 1


def test_weights_that_never_travel_are_not_pinned():
    gpus = VirtualGpus(watched=False)
    with dense().load("c0c1c0", gpus) as executor:
        host = next(device for device in executor.plan.devices if device.name == CPU)
        assert [len(addresses) for addresses in gpus.pinned] == [host.bytes_of("scratch")]
        gpus.reset_counters()
        assert dense().error(executor) < ROUNDING
        assert gpus.count("unpinned_bytes") == 0
