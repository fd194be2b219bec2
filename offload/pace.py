"""Follows answers beside the cost model, and raises an alarm when they fall far behind it."""

import time
from collections import Counter
from collections.abc import Callable, Iterator

from offload.answer import Answer, Piece, Usage
from offload.corrections import Correction, remembered_correction
from offload.model import Model
from offload.planning import costs_of
from offload.slowness import STRETCH_SECONDS, Slowness, Stretch, describe_slowness
from placement.capacity import Setup
from placement.workload import Prediction, Workload
from probes.pressure import pressure_since, read_counters


class Pace:
    """For a model that serves one answer at a time. Only waiting for it counts, never a slow reader."""

    def __init__(self, model: Model, clock: Callable[[], float] = time.perf_counter):
        plan = model.plan
        self.model, self._clock, self._costs = model, clock, costs_of(plan, here=True)
        self._correction = remembered_correction(plan, Setup.of(plan).hardware) or Correction(1, 1)
        self._slowness, self._counters = Slowness(), read_counters()
        self.alarm: str | None = None  # while it lasts
        self._begin_stretch()

    def predicted(self, tokens: int, depth: int) -> Prediction:
        """For reading, and for writing, that many tokens after `depth` cached ones."""
        plan = self.model.plan
        workload = Workload(max(tokens, 1), max(tokens, 1), depth)
        return self._costs.predict(plan.limits, plan.placement, workload).scaled(*self._correction)

    def predicted_prompt(self, usage: Usage) -> Prediction:
        return self.predicted(usage.prompt_tokens - usage.cached_tokens, usage.cached_tokens)

    def follow(self, answer: Answer) -> Iterator[Piece]:
        usage, tokens, start = answer.usage, 0, self._clock()
        if not self._slowness.suspected:
            self._counters = read_counters()  # the time between answers says nothing of them
        try:
            for piece in answer:
                self._seconds += self._clock() - start
                if usage.new_tokens > 1:
                    tokens += 1
                else:
                    self._predicted.update(self.predicted_prompt(usage).prefill_seconds)
                if self._seconds >= STRETCH_SECONDS:
                    self._expect(tokens, usage)
                    self._judge_stretch()
                    tokens = 0
                yield piece
                start = self._clock()
        finally:
            self._expect(tokens, usage)  # a chat's short answers add up

    def _expect(self, tokens: int, usage: Usage) -> None:
        if tokens:
            depth = usage.prompt_tokens + usage.new_tokens - tokens
            self._predicted.update(self.predicted(tokens, depth).decode_seconds)

    def _begin_stretch(self) -> None:
        self._seconds, self._predicted, self._before = 0.0, Counter[str](), self.model.device_seconds

    def _judge_stretch(self) -> None:
        model = self.model
        measured = {name: total - self._before.get(name, 0) for name, total in model.device_seconds.items()}
        if slow := self._slowness.add(Stretch(self._seconds, measured, self._predicted)):
            pressure = pressure_since(self._counters)
            self.alarm = describe_slowness(model.plan, slow, pressure, model.expert_hit_rate)
        elif not self._slowness.suspected:
            self.alarm, self._counters = None, read_counters()
        self._begin_stretch()
