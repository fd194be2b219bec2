"""How far a setting can go before a model stops fitting. The planner has the last word on every answer."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from placement.plan import PAGE_TOKENS, Plan
from placement.planner import CHUNKS, cost_model, might_fit
from placement.request import Request
from placement.search import search
from placement.spec import ModelSpec
from placement.workload import Prediction, Workload
from probes.hardware import Hardware

Planner = Callable[[ModelSpec, Hardware, Request], Plan]
Value = TypeVar("Value")


@dataclass(frozen=True)
class Setup:
    """All that a plan is made from. The context is always given, so that no default shrinks unnoticed."""

    spec: ModelSpec
    hardware: Hardware
    request: Request

    @classmethod
    def of(cls, plan: Plan) -> "Setup":
        assert plan.hardware and plan.request, "only the planner's plans can be varied"
        return cls(plan.spec, plan.hardware, replace(plan.request, context=plan.context, workload=None))

    def asking(self, **changes: Any) -> "Setup":
        return replace(self, request=replace(self.request, **changes))

    def on(self, **changes: Any) -> "Setup":
        return replace(self, hardware=replace(self.hardware, **changes))


class Trials:
    """Plans variations of one plan."""

    def __init__(self, plan: Plan, planner: Planner):
        self.plan, self.setup, self._planner = plan, Setup.of(plan), planner

    def planned(self, setup: Setup) -> Plan:
        return self._planner(setup.spec, setup.hardware, setup.request)

    def fitting(self, setup: Setup) -> Plan | None:
        plan = self.planned(setup) if _might_fit(setup) else None
        return plan if plan and plan.fits else None

    def first_fitting(
        self, values: Sequence[Value], vary: Callable[[Value], Setup]
    ) -> tuple[Value, Plan] | None:
        """A value that fits while the one before it does not. Later values must need less memory.

        Each of three tests, from quick and hopeful to exact, starts where the one before it ended.
        """
        plans: dict[int, Plan | None] = {}

        def fits(index: int) -> bool:
            plans[index] = self.fitting(vary(values[index]))
            return plans[index] is not None

        first = bisect_left(values, True, key=lambda value: _might_fit(vary(value)))
        first = _boundary(lambda index: self._leanest_fits(vary(values[index])), first, len(values))
        first = _boundary(fits, first, len(values))
        return (values[first], plan) if (plan := plans.get(first)) else None

    def most_context(self, setup: Setup, most_tokens: int) -> int:
        """In whole pages; 0 if not even one fits."""
        contexts = range(most_tokens // PAGE_TOKENS * PAGE_TOKENS, 0, -PAGE_TOKENS)
        found = self.first_fitting(contexts, lambda context: setup.asking(context=context))
        return found[0] if found else 0

    def most_users(self, context: int, most_users: int) -> int:
        """Requests at once, each with KV for all of `context`."""
        found = self.first_fitting(
            range(most_users, 0, -1),
            lambda users: self.setup.asking(context=context, parallel=users, kv_tokens=None),
        )
        return found[0] if found else 0

    def _leanest_fits(self, setup: Setup) -> bool:
        """One search, with the smallest chunk and no helping GPU, where a plan takes dozens."""
        request = setup.request
        if not _might_fit(setup):
            return False
        limits = replace(
            self.plan.limits,
            context=request.context or self.plan.context,
            parallel=request.parallel,
            kv_type=request.kv_type,
            kv_tokens=request.kv_tokens,
            chunk=max(min(CHUNKS), request.parallel),
            stream_from=None,
            stream_device=None,
            expert_cache_bytes=0,
            expert_cache_device=None,
        )
        costs = cost_model(setup.spec, setup.hardware, limits.threads)
        budgets, workload = request.budgets(setup.hardware), Workload.typical(limits.context)
        choice = search(costs, budgets, [limits], workload, request.gpu_layers)
        return choice is not None and not choice.missing_ram_bytes


def speeds(plan: Plan) -> Prediction:
    assert plan.predicted, "only the planner's plans have a prediction"
    return plan.predicted


def _might_fit(setup: Setup) -> bool:
    return might_fit(setup.spec, setup.hardware, setup.request, setup.request.context or 0)


def _boundary(holds: Callable[[int], bool], guess: int, count: int) -> int:
    """An index that holds while the one before does not, or `count`. A right guess takes two tests."""
    failing, holding, at, stride = -1, count, min(guess, count - 1), 1
    while holding - failing > 1:
        if holds(at):
            holding, at = at, at - stride
        else:
            failing, at = at, at + stride
        stride *= 4
        if not failing < at < holding:
            at = (failing + holding) // 2
    return holding
