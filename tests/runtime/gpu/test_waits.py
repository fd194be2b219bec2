"""Every wait in the runtime is needed: with any one ignored, some legal order gives wrong logits."""

import re
from contextlib import suppress
from pathlib import Path

import pytest

import runtime.gpu
from runtime.device import Lane
from runtime.step import Span
from tests.support.split_models import ROUNDING, cache_limits, dense, logits_of, mixture
from tests.support.virtual_gpu import VirtualGpus

pytestmark = pytest.mark.split

ORDERS = [(Lane.COMPUTE, Lane.WEIGHTS, Lane.KV), (Lane.KV, Lane.WEIGHTS, Lane.COMPUTE)]


def cases():
    streaming = {"stream_from": 8, "stream_device": "cuda:0"}
    yield dense(3), "cccccc00", streaming
    yield dense(3), "c1ccc0cc", streaming
    yield mixture(3), "c0c0c0c0", cache_limits(mixture(3), 3)


def error_and_sites(model, where, limits, order, ignored=None):
    gpus = VirtualGpus(order=order, watched=False)
    with model.load(where, gpus, **limits) as executor:
        gpus.reset_counters()
        gpus.behaviour.ignored_wait, error = ignored, float("inf")
        with suppress(AssertionError, IndexError, RuntimeError):  # as stale data may also cause
            logits_of(executor, Span([1], 0, [0]))
            error = model.error(executor)
        sites = set().union(*(driver.wait_sites for driver in gpus.drivers.values()))
        for driver in gpus.drivers.values():
            driver.close()  # drops work that was never waited for
    return error, sites


def test_ignoring_any_one_wait_gives_wrong_logits():
    reached = {}
    for case in cases():
        for order in ORDERS:
            error, sites = error_and_sites(*case, order)
            assert error < ROUNDING
        for site in sites:
            reached.setdefault(site, []).append(case)

    for site, its_cases in reached.items():
        errors = (error_and_sites(*case, order, site)[0] for case in its_cases for order in ORDERS)
        assert any(error > 10 * ROUNDING for error in errors), f"nothing needs the wait at {site}"

    for name in ("streaming.py", "expert_cache.py"):
        source = Path(runtime.gpu.__file__).with_name(name).read_text()
        written = len(re.findall(r"gpu\.(hold|wait|reached)\(", source))
        assert sum(site.startswith(name) for site in reached) == written
