"""Makes a plan for this machine or for a profile. Imports neither torch nor numba."""

import logging
import os
from typing import Any

from offload.options import Options
from placement.plan import Plan
from placement.planner import best_plan
from placement.request import Request
from placement.shortfall import describe_shortfall
from placement.spec import ModelSpec
from placement.workload import Workload
from probes import machine, profiles
from probes.errors import DoesNotFitError

log = logging.getLogger("offload")


def plan(model: str | os.PathLike[str], **options: Any) -> Plan:
    """Where `model` would go and how fast it would run. Reads headers only; see `Plan.fits`."""
    from offload.sources import describe

    checked = Options(**options)
    return make_plan(describe(os.fspath(model), checked.quant), checked)


def make_plan(
    spec: ModelSpec, options: Options, *, measure_rates: bool = False, workload: Workload | None = None
) -> Plan:
    """The fastest plan that fits, or one whose `fits` is False."""
    hardware = machine.probe() if options.hardware is None else profiles.load_profile(options.hardware)
    request = Request(
        context=options.context,
        vram_bytes=options.vram,
        ram_bytes=options.ram,
        reserve_bytes=options.reserve,
        gpu_layers=options.gpu_layers,
        kv_type=options.kv_type,
        parallel=options.parallel,
        threads=options.threads,
        workload=workload,
    )
    made = best_plan(spec, hardware, request)
    _announce(made, options, hardware.cpu.cores)
    return made


def require_fit(plan: Plan) -> None:
    if not plan.fits:
        raise DoesNotFitError(describe_shortfall(plan))


def _announce(plan: Plan, options: Options, cores: int) -> None:
    trained = plan.spec.trained_context
    if options.context is None and plan.fits:
        log.info(f"Context: {plan.context:,} tokens (trained for {trained:,}); --context changes it.")
    if plan.context > trained:
        log.warning(f"the model was trained for {trained:,} tokens of context; answers degrade past that")
    if plan.limits.threads > cores:
        log.warning(f"--threads {plan.limits.threads} is more than the {cores} usable cores, which is slower")
