import random
from dataclasses import replace

import pytest

from placement.capacity import Trials
from placement.fixes import find_fixes
from placement.plan import CPU, PAGE_TOKENS
from placement.planner import best_plan
from placement.request import Drafting, Request
from placement.shortfall import describe_shortfall
from probes.hardware import Holder
from tests.support.random_cases import random_case
from tests.support.specs import GIB, LLAMA3_8B, QWEN3_32B, make_gpu, make_hardware, make_spec


@pytest.mark.parametrize("seed", [*range(12), 22])
def test_the_largest_context_and_user_count_fit_and_one_more_does_not(seed):
    pick = random.Random(seed)
    spec, hardware, request = random_case(seed, layers=pick.choice([2, 12]), gpus=seed % 3)
    ram_bytes = best_plan(spec, replace(hardware, gpus=()), request).cpu.total_bytes
    request = replace(
        request,
        ram_bytes=int(ram_bytes * pick.uniform(0.9, 1.5)),
        gpu_layers=pick.choice([None, None, 0, 1]) if hardware.gpus else None,
        drafting=pick.choice([None, Drafting(), Drafting(model=make_spec(), required=True)]),
    )

    def fits(**changes):
        return best_plan(spec, hardware, replace(request, **changes)).fits

    trials = Trials(best_plan(spec, hardware, request), best_plan)
    context, users = trials.most_context(1 << 24), trials.most_users(request.context, 1 << 20)
    assert not context or fits(context=context)
    assert not fits(context=context + PAGE_TOKENS)
    assert not users or fits(parallel=users)
    assert not fits(parallel=users + 1)
    assert (users > 0) == (context >= request.context) == fits()


def fixes_for(spec, hardware, ram_holders=(), **request):
    plan = best_plan(spec, hardware, Request(**request))
    assert not plan.fits
    return plan, find_fixes(Trials(plan, best_plan), ram_holders=ram_holders)


def test_fewer_layers_come_before_less_context_and_that_before_a_lossy_cache():
    _, fixes = fixes_for(LLAMA3_8B, make_hardware(make_gpu(8)), context=32768, gpu_layers=33)
    assert [(fix.change.args[0], bool(fix.change.loss)) for fix in fixes] == [
        ("--gpu-layers", False),
        ("--gpu-layers", False),
        ("--context", False),
        ("--kv-type", True),
    ]


def test_only_a_program_whose_memory_is_enough_is_named():
    holders = (Holder(42, "blender", 18 * GIB), Holder(43, "Xorg", GIB))
    hardware = make_hardware(make_gpu(24, free_bytes=3 * GIB, holders=holders), ram_gib=32)
    hardware = replace(hardware, cpu=replace(hardware.cpu, ram_available_bytes=8 * GIB))
    plan, fixes = fixes_for(QWEN3_32B, hardware, [Holder(44, "java", 20 * GIB)], context=8192)
    assert [fix.change.action for fix in fixes] == ["closing blender (pid 42)", "closing java (pid 44)"]
    budgets = [{device.name: device.budget_bytes for device in it.devices} for it in (plan, fixes[0].plan)]
    assert budgets[1] == {"cuda:0": budgets[0]["cuda:0"] + 18 * GIB, CPU: budgets[0][CPU]}
    assert "by closing blender (pid 42)" in describe_shortfall(plan)


def test_changes_are_combined_when_none_is_enough_alone():
    _, fixes = fixes_for(LLAMA3_8B, make_hardware(ram_gib=6), context=1 << 17, parallel=64)
    assert [fix.change.args[::2] for fix in fixes] == [("--parallel", "--context")]


def test_a_named_draft_that_does_not_fit_can_be_dropped():
    drafting = Drafting(model=LLAMA3_8B, required=True)
    _, fixes = fixes_for(LLAMA3_8B, make_hardware(ram_gib=8), context=4096, drafting=drafting)
    assert fixes[0].change.args == ("--draft", "lookup")
