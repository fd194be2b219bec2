"""The steps with which a loaded model is tried before it is called ready."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from placement.plan import PAGE_TOKENS, Plan
from placement.spec import Part
from runtime.decoder import Stage
from runtime.gpu.operands import signature
from runtime.operations import Attend
from runtime.step import Span

SMALLER_STEPS = (64, 4, 1)  # tokens; kernels differ for a short prompt, a draft and one token


def distinct_stages(stages: Sequence[Stage], placement: Mapping[Part, str]) -> list[Stage]:
    """The first stage of each kind on each device, and any whose keys and values those read, in order."""
    firsts: dict[tuple[str, ...], Stage] = {}
    for stage in stages:
        firsts.setdefault((placement[stage.part], *map(signature, stage.operations)), stage)
    parts = {stage.part for stage in firsts.values()}
    for stage in firsts.values():
        attends = (it for it in stage.operations if isinstance(it, Attend))
        parts.update(Part(it.attention.cache_layer, "attention") for it in attends)
    return [stage for stage in stages if stage.part in parts]


def trial_spans(plan: Plan) -> Iterator[Span]:
    """A whole chunk, then smaller steps, each at the end of the context.

    The page table cycles through the pages that the chunk fills, so no earlier step has to fill the rest.
    """
    limits, random = plan.limits, np.random.default_rng(0)
    most = min(limits.chunk, limits.context)
    ring = most // PAGE_TOKENS
    most, end = (ring * PAGE_TOKENS, limits.context) if ring else (most, most)
    pages = [page % max(ring, 1) for page in range(limits.sequence_pages)]
    for count in dict.fromkeys(min(count, most) for count in (most, *SMALLER_STEPS)):
        tokens = random.integers(plan.spec.embedding.rows, size=count).tolist()
        outputs, source = min(count, limits.logit_rows), -1 if count == most else 0
        yield Span(tokens, end - count, pages, outputs, state_source=source)
