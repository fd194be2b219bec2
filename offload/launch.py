"""From a model's name to a loaded model: fetch, plan, load."""

import os
from typing import TYPE_CHECKING, Any

from offload.options import Options
from offload.planning import make_plan, require_fit
from probes.errors import UsageError

if TYPE_CHECKING:
    from offload.model import Model
    from runtime.loading import Progress


def load(model: str | os.PathLike[str], *, progress: "Progress | None" = None, **options: Any) -> "Model":
    """Probe the machine, plan, and load `model`: a GGUF file, a Hugging Face folder, org/repo or ollama:NAME.

    The options are those of the command line: context, vram, ram, reserve, gpu_layers, kv_type, quant,
    parallel, kv_tokens and threads. `progress(stage, share)` is called as loading goes on.
    """
    from offload.model import Model
    from offload.sources import fetch
    from runtime.files import open_checkpoint
    from runtime.scheduler import Scheduler
    from runtime.text import load_tokenizer

    checked = Options(**options)
    if checked.hardware:
        raise UsageError("hardware names another machine, so it is only for planning")
    path = fetch(model)
    checkpoint = open_checkpoint(path, checked.quant)
    tokenizer = load_tokenizer(path)
    if progress:
        progress("Measuring this machine and preparing kernels", None)
    plan = make_plan(checkpoint.spec, checked, measure_rates=True)
    require_fit(plan)

    from runtime import loading  # imports numba

    executor = loading.load(checkpoint, plan, progress=progress)
    return Model(plan, Scheduler(executor, plan.limits), tokenizer)
