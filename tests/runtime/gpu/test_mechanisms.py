"""Windows, the delta rule, latent attention, shared KV and the like give the CPU's logits on GPUs."""

import numpy as np
import pytest

from placement.kv_types import KV_TYPES
from placement.plan import PAGE_TOKENS
from runtime.step import Span
from tests.support.split_models import (
    MECHANISMS,
    ROUNDING,
    cache_limits,
    fill_context,
    latent,
    logits_of,
    recurrent,
    windowed,
)
from tests.support.virtual_gpu import VirtualGpus

pytestmark = pytest.mark.split

STREAMING = {"stream_from": 8, "stream_device": "cuda:0"}


# The first and the last attention stay together, since one model shares their KV.
@pytest.mark.parametrize("name", MECHANISMS)
@pytest.mark.parametrize(
    ("where", "limits"),
    [("00000000", {}), ("c01c100c", {}), ("1c0c1c01", {}), ("cccccccc", STREAMING), ("1cc10cc0", STREAMING)],
)
def test_resident_and_streamed(name, where, limits, caplog):
    model = MECHANISMS[name]()
    with model.load(where, VirtualGpus(watched=False), **limits) as executor:
        assert model.error(executor) < ROUNDING
    assert not caplog.messages  # the trial found no fault


@pytest.mark.parametrize("name", MECHANISMS)
def test_with_cached_experts(name):
    model = MECHANISMS[name]()
    with model.load("c0c0c0c0", VirtualGpus(watched=False), **cache_limits(model, 4)) as executor:
        assert model.error(executor) < ROUNDING
        assert model.error(executor) < ROUNDING  # with other experts in the slots
        assert 0 < executor.expert_hit_rate < 1


@pytest.mark.parametrize("kv_type", sorted(KV_TYPES.keys() - {"f16"}))
@pytest.mark.parametrize("model", [windowed, latent])
def test_quantized_pages_pass_between_a_streaming_gpu_and_the_cpu(model, kv_type):
    """Now and then the devices round a value to different codes, which moves some rows."""
    with model(kv_type).load("ccc0cccc", VirtualGpus(watched=False), **STREAMING) as executor:
        assert model(kv_type).error(executor, np.median) < ROUNDING


@pytest.mark.parametrize(
    ("name", "kv_type"), [("windowed", "fp8"), ("recurrent", "q8"), ("latent", "q4"), ("normed", "f16")]
)
def test_a_full_context_stays_within_the_plan(name, kv_type):
    gpus = VirtualGpus(kernels=None)
    with MECHANISMS[name]().load(
        "cc000cc0", gpus, **STREAMING, context=64, parallel=1, logit_rows=48, kv_type=kv_type
    ) as executor:
        fill_context(executor)
    device = executor.plan.devices[1]
    assert gpus.drivers["cuda:0"].memory.peak_bytes <= device.total_bytes - device.bytes_of("overhead")


@pytest.mark.parametrize(("where", "limits"), [("00000000", {}), ("cccccccc", STREAMING)])
def test_state_saved_at_any_token_continues(where, limits):
    model, tokens = recurrent(), list(range(5, 53))
    with model.load("c" * 8) as executor:
        expected = np.concatenate(logits_of(executor, Span(tokens, 0, [0, 1], len(tokens))))
    with model.load(where, VirtualGpus(watched=False), **limits, draft_tokens=3) as executor:
        logits_of(executor, Span(tokens[:2], 0, [0, 1], state_targets=[3]))
        saved = {3: 3, 5: 0, 30: 4, 31: 2, 38: 1}  # by position; the first overwrites the source
        targets = [saved.get(position, -1) for position in range(2, 40)]
        logits_of(executor, Span(tokens[2:40], 2, [0, 1], 0, None, 3, targets))
        for position, slot in saved.items():
            span = Span(tokens[position + 1 :], position + 1, [0, 1], 8, None, slot, [])
            np.testing.assert_allclose(logits_of(executor, span)[0], expected[-8:], atol=ROUNDING)


def test_only_the_window_and_the_steps_state_are_staged():
    gpus, page_bytes = VirtualGpus(watched=False), PAGE_TOKENS * 2 * 2 * 32 * 2
    with windowed().load("ccc0cccc", gpus, **STREAMING) as executor:
        for position in (0, 40):
            logits_of(executor, Span(range(40), position, [0, 1, 2]))
        gpus.reset_counters()
        logits_of(executor, Span(range(10), 80, [0, 1, 2]))
        assert (gpus.count("kv_up_bytes"), gpus.count("kv_down_bytes")) == (4 * page_bytes, 2 * page_bytes)
    with recurrent().load("ccc0cccc", gpus, **STREAMING) as executor:
        gpus.reset_counters()
        logits_of(executor, Span(range(10), 0, [0]))
        state_bytes = 4 * executor.plan.spec.layers[0].attention.state_floats
        assert (gpus.count("kv_up_bytes"), gpus.count("kv_down_bytes")) == (0, 2 * state_bytes)


@pytest.mark.parametrize("where", ["00000000", "cccc1110"])
def test_the_predictor_runs_beside_the_head(where):
    def guesses(where, gpus=None):
        with recurrent().load(where, gpus, predictor=True) as executor:
            logits_of(executor, Span([3, 4, 5], 0, [0], outputs=3))
            first = next(executor.predict([Span([4, 5, 6], 0, [0])], executor.hidden(), own=False)).copy()
            return first, next(executor.predict([Span([7], 3, [0])], executor.hidden(), own=True)).copy()

    np.testing.assert_allclose(guesses(where, VirtualGpus(watched=False)), guesses("c" * 8), atol=ROUNDING)
