"""A split model and its draft on one virtual GPU."""

from contextlib import closing
from dataclasses import replace

import pytest

from placement.extras import Times
from runtime.loading import load
from runtime.requests import Completion
from runtime.sampling import Sampler, Sampling
from runtime.scheduler import Scheduler
from runtime.speculation.loading import load_speculator
from tests.support.split_models import dense
from tests.support.virtual_gpu import VirtualGpus

pytestmark = pytest.mark.split


def test_a_draft_in_vram_guesses_for_a_split_model():
    model, gpus = dense(), VirtualGpus(watched=False)
    draft = model.plan("c00000", context=256, draft_tokens=4)
    plan = replace(model.plan("ccc000", draft_tokens=4), draft=draft)
    executor, ticks, made = load(model.checkpoint, plan, gpus), iter(range(10**6)), []
    speculator = load_speculator(executor, Times([1.0] * 6, 1e-9, 1e-9), model.checkpoint, gpus)
    speculator._clock = lambda: 0.0
    with closing(Scheduler(executor, plan.limits, lambda: next(ticks), speculator=speculator)) as engine:
        for speculates in (False, True):
            sampler = Sampler(Sampling(temperature=1, seed=0), 5)
            made.append(request := Completion(range(5), sampler, 24, 96, frozenset(), speculates=speculates))
            while not request.finish_reason:
                engine.serve(request, until=lambda: made[-1].unread)
                request.read = len(request.tokens)
    assert made[0].tokens == made[1].tokens
    assert made[1].accepted_tokens > 12
    assert not gpus.pinned
