"""Turns timings of known work into the `Rates` that reproduce them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from placement.rates import Rates, Roofline
from placement.work import Work

_PASSES = 20


class Timing(NamedTuple):
    work: Work
    seconds: float


class Timings(NamedTuple):
    one_token: Timing
    many_tokens: Timing


def fit_rates(large: Mapping[str, Timings], small: Timings, experts: Timing) -> Rates:
    """`large` has, for each kernel, work that is nearly all that kernel's. `small` is mostly overhead,
    and `experts` is one token through small experts.

    Each figure governs one timing and touches the others little, so adjusting them in turn settles quickly.
    """
    kernels = dict.fromkeys(large, Roofline(10.0, 100.0))
    rates = Rates(kernels, value_ns=0.0, operation_us=0.0)
    for _ in range(_PASSES):
        for name, (one_token, many_tokens) in large.items():
            read_gbps, gflops, overlap = kernels[name]
            read_gbps *= one_token.work.seconds(rates) / one_token.seconds
            gflops *= many_tokens.work.seconds(rates) / many_tokens.seconds
            kernels[name] = Roofline(read_gbps, gflops, overlap)
        work, seconds = small.one_token
        unexplained = seconds - work.seconds(replace(rates, operation_us=0.0))
        rates = replace(rates, operation_us=max(unexplained, 0) / work.operations * 1e6)
        work, seconds = small.many_tokens
        unexplained = seconds - work.seconds(replace(rates, value_ns=0.0))
        rates = replace(rates, value_ns=max(unexplained, 0) / work.values * 1e9)
    unexplained = experts.seconds - experts.work.seconds(rates)
    return replace(rates, expert_tile_ns=max(unexplained, 0) / experts.work.expert_tiles * 1e9)
