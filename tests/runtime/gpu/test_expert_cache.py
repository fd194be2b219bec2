import numpy as np
import pytest

from placement.plan import CPU
from runtime.gpu.expert_cache import cached_slots
from runtime.gpu.expert_policy import ExpertPolicy
from runtime.step import Span
from tests.support.split_models import ROUNDING, cache_limits, logits_of, mixture
from tests.support.virtual_gpu import VirtualGpus


@pytest.mark.split
@pytest.mark.parametrize("slots", [1, 4, 8])
@pytest.mark.parametrize(
    ("where", "device", "streams"),
    [("c0c0c0c0", "cuda:0", False), ("cccccccc", "cuda:0", True), ("c0c1ccc0", "cuda:1", True)],
)
def test_hits_and_misses_add_up_to_the_cpus_logits(slots, where, device, streams):
    model, gpus = mixture(3), VirtualGpus(seed=slots, eager=slots == 1, watched=False)
    streaming = {"stream_from": 36, "stream_device": "cuda:0"} if streams else {}
    with model.load(where, gpus, **cache_limits(model, slots, device), **streaming) as executor:
        assert list(cached_slots(executor.plan).values()) == [slots] * 3
        assert model.error(executor) < ROUNDING
        assert model.error(executor) < ROUNDING  # with other experts in the slots
        assert executor.expert_hit_rate == 1 if slots == 8 else 0 < executor.expert_hit_rate < 1


@pytest.mark.split
def test_a_repeated_token_ends_with_all_its_experts_on_the_gpu():
    model, gpus = mixture(3), VirtualGpus()
    with model.load("c" * 8, gpus, **cache_limits(model, 3)) as executor:
        first = logits_of(executor, Span([9], 0, [0]))
        assert executor.expert_hit_rate < 1
        for _ in range(20):
            logits_of(executor, Span([9], 0, [0]))
        gpus.reset_counters()
        misses = [layer.misses for layer in executor._experts.values()]
        np.testing.assert_allclose(logits_of(executor, Span([9], 0, [0])), first, atol=1e-3)
        assert [layer.misses for layer in executor._experts.values()] == misses
        assert (gpus.count("weights_up_bytes"), gpus.count("replays"), gpus.count("waits")) == (0, 3, 3)


@pytest.mark.parametrize("share", [0.01, 0.07, 0.3, 0.55, 0.99])
def test_slots_fill_the_planned_bytes_to_within_one_expert(share):
    model = mixture(3)
    limits = cache_limits(model, 8)
    limits["expert_cache_bytes"] = int(share * limits["expert_cache_bytes"])
    buffers = [b for d in model.plan("c" * 8, **limits).devices if d.name != CPU for b in d.buffers]
    spare_bytes = limits["expert_cache_bytes"] - sum(
        b.size_bytes for b in buffers if b.name.startswith("slots")
    )
    assert 0 <= spare_bytes < 96 * 64 * (2 + 2 + 4)


@pytest.mark.parametrize("seed", range(5))
def test_policy_never_shares_a_slot_or_evicts_an_expert_in_use(seed):
    random, policy, arriving = np.random.default_rng(seed), ExpertPolicy(16, 5), None
    admitted = 0
    for step in range(300):
        popularity = np.roll(0.7 ** np.arange(16), step // 30)
        ids = np.array(
            [random.choice(16, 3, replace=False, p=popularity / popularity.sum()) for _ in range(2)]
        )
        if arriving and random.random() < 0.6:
            policy.admit(*arriving)
            arriving, admitted = None, admitted + 1
        read = policy.slot_of[ids]
        uses = policy.observe(ids)
        arriving = arriving or policy.evict(uses)
        assert not arriving or arriving[1] not in read
        assert sorted([*policy.slot_of[policy.slot_of >= 0], *(arriving or ())[1:]]) == list(range(5))
    assert admitted >= 5
