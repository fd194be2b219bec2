"""Times a loaded model beside the cost model, in rounds that each measure the CPU's kernels afresh."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pydoc_data.topics import topics
from statistics import median
from typing import Any, NamedTuple

from offload.answer import Usage
from offload.corrections import Correction, remember_correction
from offload.model import Model
from offload.options import parse_tokens
from offload.planning import computes_on_cpu
from offload.sources import describe
from placement.plan import Plan
from placement.planner import cost_model, default_contexts
from placement.rates import Rates
from placement.workload import Workload
from probes import machine
from probes.errors import ContextError
from probes.hardware import Hardware
from probes.ram import read_ram
from runtime.rates import measure_rates, remember_rates, remembered_rates

log = logging.getLogger("offload")

CHARACTERS_PER_TOKEN = 6  # more than English needs
ALARMING_RATIO = 0.5  # of measured speed to predicted


class Speeds(NamedTuple):
    decode_tps: float
    prefill_tps: float
    first_token_seconds: float


class Round(NamedTuple):
    predicted: Speeds
    measured: Speeds
    rates: Rates | None  # None if they were not measured
    speculative_tps: float | None = None  # decode with guesses; the prediction is for decode without


@dataclass(frozen=True)
class Comparison:
    """Medians over the rounds."""

    plan: Plan
    hardware: Hardware
    rounds: list[Round]

    @property
    def predicted(self) -> Speeds:
        return Speeds(*map(median, zip(*(each.predicted for each in self.rounds), strict=True)))

    @property
    def measured(self) -> Speeds:
        return Speeds(*map(median, zip(*(each.measured for each in self.rounds), strict=True)))

    @property
    def correction(self) -> Correction:
        return Correction(
            median(each.measured.prefill_tps / each.predicted.prefill_tps for each in self.rounds),
            median(each.measured.decode_tps / each.predicted.decode_tps for each in self.rounds),
        )

    @property
    def speculative_tps(self) -> float | None:
        return median(each.speculative_tps or 0.0 for each in self.rounds) or None

    @property
    def typical_rates(self) -> Rates | None:
        return sorted(self.rounds, key=lambda each: each.predicted)[len(self.rounds) // 2].rates

    def to_json(self) -> dict[str, Any]:
        return {
            "predicted": self.predicted._asdict(),
            "measured": self.measured._asdict(),
            "speculative_decode_tps": self.speculative_tps,
            "correction": self.correction._asdict(),
            "rounds": len(self.rounds),
            "context": self.plan.context,
            "threads": self.plan.limits.threads,
        }


def needed_context(workload: Workload) -> int:
    return workload.depth + max(workload.prompt_tokens, workload.new_tokens + 1)


def choose_context(model: str, given: str | None, workload: Workload) -> int | None:
    """The context to load with: as `offload run` would, unless the workload needs more than the default."""
    if given is not None:
        _require_context(workload, context := parse_tokens("--context", given))
        return context
    default = default_contexts(describe(model))[0]
    return needed_context(workload) if needed_context(workload) > default else None


def compare(model: Model, workload: Workload, rounds: int, on_stage: Callable[[str], None]) -> Comparison:
    plan, threads = model.plan, model.plan.limits.threads
    _require_context(workload, plan.context)
    hardware = plan.hardware or machine.probe()
    text = _prose_tokens(model, workload.depth + rounds * (workload.prompt_tokens + 1) + 1)
    prefix = list(islice(text, workload.depth))

    def run(prompt_tokens: int, new_tokens: int, speculate: bool = False) -> Usage:
        prompt = [*prefix, *islice(text, prompt_tokens)]
        answer = model.generate(prompt, max_tokens=new_tokens, ignore_eos=True, seed=0, speculate=speculate)
        for _ in answer:
            pass
        return answer.usage

    on_stage(f"Reading the first {workload.depth:,} tokens" if workload.depth else "Warming up")
    run(1, 2)  # leaves the prefix in the cache
    known, results = remembered_rates(plan.spec, hardware.cpu, threads), []
    for index in range(rounds):
        on_stage(f"Round {index + 1} of {rounds}")
        prefill = run(workload.prompt_tokens, 1)
        rates = measure_rates(plan.spec, threads, _spare_ram_bytes(plan)) if computes_on_cpu(plan) else None
        decode = run(1, workload.new_tokens + 1)
        model_says = cost_model(plan.spec, hardware, threads, rates or known).predict(
            plan.limits, plan.placement, workload
        )
        predicted = _speeds(model_says.decode_tps, model_says.prefill_tps, workload)
        prefill_tps = (prefill.prompt_tokens - prefill.cached_tokens) / prefill.first_token_seconds
        measured = _speeds(workload.new_tokens / decode.decode_seconds, prefill_tps, workload)
        guessing = run(1, workload.new_tokens + 1, speculate=True) if plan.limits.draft_tokens else None
        results.append(Round(predicted, measured, rates, guessing.decode_tps if guessing else None))
    return Comparison(plan, hardware, results)


def learn_from(comparison: Comparison) -> None:
    """Remember the rates and the correction for later plans, and warn of a speed far below them."""
    plan, hardware = comparison.plan, comparison.hardware
    if rates := comparison.typical_rates:
        remember_rates(rates, plan.spec, hardware.cpu, plan.limits.threads)
    remember_correction(plan, hardware, comparison.correction)
    if min(comparison.correction) < ALARMING_RATIO:
        causes = "VRAM spilling into RAM (raise --reserve), " * (len(plan.devices) > 1)
        log.warning(
            f"the speed is {min(comparison.correction):.0%} of the prediction; likely causes are {causes}"
            "swapping (lower --ram) or another program using the cores"
        )


def _require_context(workload: Workload, context: int) -> None:
    if needed_context(workload) > context:
        raise ContextError(
            f"this benchmark needs {needed_context(workload):,} tokens of context and there are {context:,}; "
            "raise --context, or lower --depth, --prompt-tokens or --new-tokens"
        )


def _spare_ram_bytes(plan: Plan) -> int:
    return min(plan.cpu.budget_bytes - plan.cpu.total_bytes, read_ram().available_bytes)


def _speeds(decode_tps: float, prefill_tps: float, workload: Workload) -> Speeds:
    return Speeds(decode_tps, prefill_tps, workload.prompt_tokens / prefill_tps)


def _prose_tokens(model: Model, count: int) -> Iterator[int]:
    """Python's own manual: real text, so that a mixture routes as it does in use."""
    return cycle(model.tokenize(" ".join(" ".join(topics.values()).split())[: CHARACTERS_PER_TOKEN * count]))
