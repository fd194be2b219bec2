"""Gives a loaded model the speculator that its plan provides for."""

import logging
from dataclasses import replace

from placement.extras import Times
from probes.errors import OffloadError
from runtime import loading
from runtime.checkpoint import Checkpoint
from runtime.device import OutOfVramError
from runtime.executor import Executor
from runtime.speculation.draft_model import DraftModel
from runtime.speculation.drafter import Drafter
from runtime.speculation.predictor import Predictor
from runtime.speculation.speculator import Speculator

log = logging.getLogger("offload")


def load_speculator(
    executor: Executor,
    predicted: Times,
    draft: Checkpoint | None,
    open_accelerator: loading.OpenAccelerator | None = None,
) -> Speculator:
    plan = executor.plan
    drafter: Drafter | None = Predictor(executor, plan.limits) if plan.limits.predictor else None
    if plan.draft and draft:
        try:  # on the same threads: two teams that spin between steps would fight for the cores
            runner = loading.load(
                draft, replace(plan.draft, hardware=plan.hardware), open_accelerator, team=executor.team
            )
            drafter = DraftModel(runner, plan.draft, plan.spec.vocabulary)
        except OutOfVramError as error:
            log.warning(
                f"{error.device} could not give the memory planned for the draft, so only lookup guesses"
            )
        except (OffloadError, OSError) as error:
            if plan.request and plan.request.drafting and plan.request.drafting.required:
                raise
            log.warning(f"the draft could not be loaded ({error}), so only lookup guesses")
    return Speculator(predicted, plan.limits.draft_tokens, drafter)
