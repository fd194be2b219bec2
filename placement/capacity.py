"""How far a setting can go before a model stops fitting."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from placement.memory import allocate
from placement.plan import PAGE_TOKENS, Limits, Plan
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

    def first_fitting(self, values: Sequence[Value], vary: Callable[[Value], Setup]) -> Value | None:
        """A value that fits while the one before it does not. Later values must need less memory."""
        hopeful = bisect_left(values, True, key=lambda value: _might_fit(vary(value)))
        first = _boundary(lambda index: self.fits(vary(values[index])), hopeful, len(values))
        return values[first] if first < len(values) else None

    def most_context(self, most_tokens: int) -> int:
        """In whole pages; 0 if not even one fits. Full plans confirm it, as it leaves no byte to spare."""
        contexts = range(most_tokens // PAGE_TOKENS * PAGE_TOKENS, 0, -PAGE_TOKENS)
        guess = self.first_fitting(contexts, lambda context: self.setup.asking(context=context))
        if guess is None:
            return 0
        first = _boundary(
            lambda index: bool(self.fitting(self.setup.asking(context=contexts[index]))),
            contexts.index(guess),
            len(contexts),
        )
        return contexts[first] if first < len(contexts) else 0

    def most_users(self, context: int, most_users: int) -> int:
        """Requests at once, each with KV for all of `context`."""
        setup = self.setup.asking(context=context, kv_tokens=None)
        return self.first_fitting(range(most_users, 0, -1), lambda users: setup.asking(parallel=users)) or 0

    def fits(self, setup: Setup) -> bool:
        """A plan fits if its leanest setting does, and that takes one search where a plan takes dozens."""
        request = setup.request
        if not _might_fit(setup):
            return False
        limits = Limits(
            request.context or self.plan.context,
            request.parallel,
            chunk=max(min(CHUNKS), request.parallel),
            threads=self.plan.limits.threads,
            kv_type=request.kv_type,
            kv_tokens=request.kv_tokens,
        )
        budgets, workload = request.budgets(setup.hardware), Workload.typical(limits.context)
        costs = cost_model(setup.spec, setup.hardware, limits.threads)
        choice = search(costs, budgets, [limits], workload, request.gpu_layers)
        if choice is None or not allocate(setup.spec, choice.limits, choice.placement, budgets).fits:
            return False
        # Of a plan's extras, only a draft that the user named is kept when there is no room.
        return not (request.drafting and request.drafting.required) or self.planned(setup).fits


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
