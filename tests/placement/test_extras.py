"""The planner counts and weighs drafts, the predictor and snapshots."""

from dataclasses import replace

import pytest

from offload.shapes import shape_spec
from placement.extras import draft_bytes
from placement.plan import CPU
from placement.planner import best_plan
from placement.request import Drafting, Request
from placement.spec import HEAD, Linear, Predictor, Tensor
from probes.profiles import load_profile
from tests.support.specs import GEMMA3_27B, GIB, QWEN3_32B, make_gpu, make_hardware, q4_k_m

GPU = "cuda:0"
GEMMA3_1B = q4_k_m(
    26, hidden=1280, heads=4, kv_heads=1, head_size=256, width=6912, vocabulary=262208, tied=True
)
QWEN3_06B = q4_k_m(28, hidden=1024, heads=16, kv_heads=8, width=3072, vocabulary=151936, tied=True)
QWEN35_27B = shape_spec("qwen3.5-27b", None)


def planned(spec, hardware, drafting=None, **request):
    return best_plan(spec, hardware, Request(drafting=drafting, **{"context": 8192} | request))


def device(plan, name):
    return next(each for each in plan.devices if each.name == name)


def on_gpu(plan):
    return sum(home == GPU for home in plan.placement.values())


@pytest.mark.parametrize("context", [8192, 49152, 65536, 98304])
def test_a_27b_model_and_its_draft_on_a_24_gb_card_count_the_draft_s_cache(context):
    drafting = Drafting(model=GEMMA3_1B, required=True)
    plan = planned(GEMMA3_27B, make_hardware(make_gpu(24, 900)), drafting, context=context)
    assert plan.fits and plan.draft.placement[HEAD] == GPU
    card, draft = device(plan, GPU), device(plan.draft, GPU)
    assert draft.bytes_of("kv") == 26 * 2048 * 2 * 256 * 2
    allocated_bytes = card.arena()[1] + draft.arena()[1]
    assert allocated_bytes + card.bytes_of("overhead", "temporary") <= card.total_bytes <= card.budget_bytes
    assert card.to_json()["draft_bytes"] >= draft.bytes_of("weights", "kv", "scratch")


def test_a_draft_takes_the_place_of_layers_where_it_saves_more_than_they_do():
    hardware = make_hardware(make_gpu(12))
    alone, drafted = (planned(QWEN3_32B, hardware, it) for it in (None, Drafting(model=QWEN3_06B)))
    assert drafted.fits and drafted.draft.placement[HEAD] == GPU
    assert on_gpu(drafted) < on_gpu(alone)


def test_a_draft_that_would_push_layers_off_a_card_that_holds_them_all_stays_out():
    whole = device(planned(QWEN3_32B, make_hardware(make_gpu(40, 900))), GPU).total_bytes
    hardware, drafting = make_hardware(make_gpu(40, 900), read_gbps=10), Drafting(model=q4_k_m(**LARGE_DRAFT))
    assert planned(QWEN3_32B, hardware, drafting).draft
    plan = planned(QWEN3_32B, hardware, drafting, vram_bytes=whole)
    assert plan.draft is None and plan.limits.draft_tokens
    assert "would not repay" in dict(plan.reasons)["speculation"]


LARGE_DRAFT = {"layers": 28, "hidden": 2048, "heads": 16, "kv_heads": 8, "width": 6144, "vocabulary": 151936}


@pytest.mark.parametrize("spec", [QWEN3_32B, GEMMA3_27B, QWEN35_27B], ids=["full", "window", "recurrent"])
def test_extras_give_way_when_memory_is_tight_but_a_named_draft_does_not(spec):
    hardware = make_hardware()
    least_bytes = planned(spec, hardware, ram_bytes=GIB).cpu.total_bytes
    plan = planned(spec, hardware, Drafting(model=QWEN3_06B), ram_bytes=least_bytes, context=None)
    assert (plan.fits, plan.context, plan.draft, plan.limits.snapshots) == (True, 8192, None, 0)
    named = planned(spec, hardware, Drafting(model=QWEN3_06B, required=True), ram_bytes=least_bytes)
    assert named.cpu.shortfall_bytes >= draft_bytes(named.draft)[CPU]


def test_recurrent_state_gets_few_slots_and_fewer_when_they_displace_layers():
    roomy, tight = (planned(QWEN35_27B, make_hardware(make_gpu(gib, 900)), Drafting()) for gib in (24, 16))
    assert (roomy.limits.snapshots, roomy.limits.draft_tokens) == (3, 3)
    assert tight.limits.snapshots >= 1 and tight.limits.state_slots < roomy.limits.state_slots
    slot_bytes = sum(each.bytes_of("state") for each in roomy.devices) / roomy.limits.state_slots
    assert slot_bytes == pytest.approx(48 * 4 * (48 * 128 * 128 + 3 * 10240), rel=0.001)


def test_the_predictor_lives_beside_the_head_and_only_when_it_may_draft():
    own = q4_k_m(65, hidden=5120, heads=64, kv_heads=8, width=25600).layers[-1]
    norm, joining = Tensor("mtp.norm", "F32", (5120,)), Linear(Tensor("mtp.joining", "Q8_0", (5120, 5120)))
    spec = replace(QWEN3_32B, predictor=Predictor(norm, norm, joining, joining, own, norm))
    for drafting in (Drafting(), Drafting(predictor=True)):
        plan = planned(spec, make_hardware(make_gpu(12)), drafting)
        names = {buffer.name for buffer in device(plan, plan.placement[HEAD]).buffers}
        assert plan.fits and plan.limits.predictor == drafting.predictor
        assert ({"kv.predictor", "64.query", "mtp.joining"} <= names) == drafting.predictor


def test_an_expert_cache_with_biases_stays_within_the_card():
    plan = planned(shape_spec("gpt-oss-20b", None), load_profile("rtx4060-laptop"), Drafting())
    assert plan.fits and plan.limits.expert_cache_bytes and plan.limits.snapshots


def test_a_card_that_gave_less_than_it_showed_is_planned_within_that():
    plan = planned(QWEN3_32B, make_hardware(make_gpu(12)), granted_bytes=((GPU, 5 * GIB),))
    assert 4 * GIB < device(plan, GPU).total_bytes <= 5 * GIB
