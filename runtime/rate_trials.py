"""Times the CPU's kernels on made-up layers. Their weights are zeros, which take as long as any others."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

import numpy as np

from placement.calibration import Timing, Timings, fit_rates
from placement.memory import allocate, kv_buffer
from placement.plan import CPU, Limits
from placement.rates import ATTENTION, Rates
from placement.spec import (
    EMBEDDING,
    Attention,
    FeedForward,
    Head,
    Layer,
    Linear,
    ModelSpec,
    Part,
    Router,
    Tensor,
)
from placement.step_layout import step_layout
from placement.work import Work, attend_work, work_of
from runtime.cpu.device import CpuDevice
from runtime.decoder import stages
from runtime.operations import Attend
from runtime.step import Span, Step

POOL_BYTES = 320 << 20  # a round reads all of it, so that no trial finds its data in a cache
# The shape of a gate weight. Each type is timed on large ones; the other two show overheads.
LARGE_SHAPE = (4096, 2048)
SMALL, EXPERTS = "small", "experts"
SHAPES = {SMALL: (512, 512), EXPERTS: (8, 512, 1024)}
MOST_LAYERS = 24
DEPTH = 2048
MANY_TOKENS = 256
ONE_TOKEN_SECONDS, MANY_TOKENS_SECONDS = 0.3, 0.5
LEAST_ROUNDS = 3


@dataclass
class _Trial:
    """The same work on each of some parts, timed as one program."""

    parts: list[Part]
    work: Work  # of one part
    program: Any = None
    seconds: list[float] = field(default_factory=list)

    @property
    def timing(self) -> Timing:
        return Timing(self.work, median(self.seconds) / len(self.parts))


def run_trials(types: Sequence[str], attention: Attention, threads: int, most_pool_bytes: int) -> Rates:
    """The rates of products in each of `types`, and of attention with the heads of `attention`."""
    limits = Limits(DEPTH + MANY_TOKENS, chunk=MANY_TOKENS, logit_rows=1, threads=threads)
    spec, groups = _made_up_model(types, attention, limits, min(POOL_BYTES, most_pool_bytes))

    def trial(parts: list[Part], tokens: int) -> _Trial:
        block = spec.parts[parts[0]]
        if isinstance(block, Attention):
            return _Trial(parts, attend_work(block, tokens, DEPTH, limits.kv_type))
        return _Trial(parts, work_of(block, tokens, DEPTH, limits.kv_type))

    one_token = {name: trial(parts, 1) for name, parts in groups.items()}
    many_tokens = {
        name: trial(groups[name][: 8 if name == SMALL else 1], MANY_TOKENS)
        for name in (*types, ATTENTION, SMALL)
    }
    timed = {part for parts in groups.values() for part in parts}
    plan = allocate(spec, limits, {part: CPU if part in timed else "" for part in spec.parts}, {CPU: 0})
    operations = {
        stage.part: [
            op for op in stage.operations if stage.part.kind != "attention" or isinstance(op, Attend)
        ]
        for stage in stages(spec)
    }
    with closing(CpuDevice(plan, plan.devices[0])) as cpu:
        for buffer in plan.devices[0].buffers:
            if buffer.kind in ("weights", "kv") or buffer.name in ("queries", "keys", "values"):
                cpu.array(buffer.name).fill(0)
        cpu.array("hidden").fill(1)
        ropes = [(np.array(rope.frequencies), 1.0) for rope in spec.ropes]
        step = Step(step_layout(spec, limits), cpu.array("step"), ropes)
        for trials, tokens, seconds in (
            (one_token, 1, ONE_TOKEN_SECONDS),
            (many_tokens, MANY_TOKENS, MANY_TOKENS_SECONDS),
        ):
            for each in trials.values():
                each.program = cpu.record([op for part in each.parts for op in operations[part]])
            step.describe([Span([0] * tokens, DEPTH, range(limits.pages))])
            _take_turns(cpu, step, list(trials.values()), seconds)
    timings = {name: Timings(one_token[name].timing, many_tokens[name].timing) for name in many_tokens}
    small = timings.pop(SMALL)
    return fit_rates(timings, small, one_token[EXPERTS].timing)


def _take_turns(cpu: CpuDevice, step: Step, trials: Sequence[_Trial], seconds: float) -> None:
    """In rounds, so that a change in the machine's speed falls on every trial alike."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(trials[0].seconds) < LEAST_ROUNDS:
        for trial in trials:
            start = time.perf_counter()
            cpu.submit(trial.program, step)
            cpu.wait()
            trial.seconds.append(time.perf_counter() - start)


def _made_up_model(
    types: Sequence[str], attention: Attention, limits: Limits, pool_bytes: int
) -> tuple[ModelSpec, dict[str, list[Part]]]:
    """A model, and the parts to time for each kernel and for SMALL and EXPERTS."""
    share_bytes = pool_bytes / (len(types) + 2)
    blocks: list[FeedForward] = []
    groups: dict[str, list[Part]] = {}
    for name in (*types, SMALL, EXPERTS):
        kind, shape = (types[0], SHAPES[name]) if name in SHAPES else (name, LARGE_SHAPE)
        count = round(share_bytes / (3 * Tensor(name, kind, shape).packed_bytes))
        layers = range(len(blocks), len(blocks) + min(max(count, 1), MOST_LAYERS))
        blocks += (_feed_forward(layer, kind, shape) for layer in layers)
        groups[name] = [Part(layer, "experts" if name == EXPERTS else "feed_forward") for layer in layers]
    bare = _without_weights(attention)
    caches = max(round(share_bytes / kv_buffer(EMBEDDING, bare, limits).size_bytes), 1)
    groups[ATTENTION] = [Part(layer, "attention") for layer in range(min(caches, len(blocks)))]
    blocks.append(blocks[-1])  # never timed: a model's last feed-forward skips most tokens
    embedding = Tensor("embedding", "F32", (32, LARGE_SHAPE[-1]))
    head = Head(Tensor("norm", "F32", (LARGE_SHAPE[-1],)), Linear(embedding))
    layers_of_model = tuple(Layer(bare, block) for block in blocks)
    return ModelSpec("trial", "trial", limits.context, 1e-5, embedding, layers_of_model, head), groups


def _feed_forward(layer: int, kind: str, shape: tuple[int, ...]) -> FeedForward:
    """With a stack, every token uses every expert."""
    *experts, width, hidden = shape
    shapes = {"gate": shape, "up": shape, "down": (*experts, hidden, width)}
    gate, up, down = (Linear(Tensor(f"{layer}.{name}", kind, size)) for name, size in shapes.items())
    router = (
        Router(Linear(Tensor(f"{layer}.router", kind, (*experts, hidden))), experts[0], True)
        if experts
        else None
    )
    return FeedForward(Tensor(f"{layer}.norm", "F32", (hidden,)), gate, up, down, router=router)


def _without_weights(attention: Attention) -> Attention:
    """The same heads. Only the attending is timed, so the projections are as small as they can be."""
    width, rope = attention.heads * attention.head_size, replace(attention.rope, divisors=None)
    unused = Linear(Tensor("projection", "F32", (32, width)))
    norm, heads = (
        Tensor("attention_norm", "F32", (32,)),
        (attention.heads, attention.kv_heads, attention.head_size),
    )
    return Attention(norm, unused, unused, unused, unused, *heads, attention.scale, rope)
