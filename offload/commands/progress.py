"""Loads a model for a command, showing how far it is."""

from contextlib import ExitStack
from typing import Any

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from offload.console import say, stderr
from offload.launch import load
from offload.model import Model


def load_with_progress(model: str, **options: Any) -> Model:
    bar = Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=stderr,
        transient=True,
    )
    task, mentioned = bar.add_task("", total=None), set()
    with ExitStack() as shown:

        def report(stage: str, share: float | None) -> None:
            if not stderr.is_terminal:
                if stage not in mentioned:
                    mentioned.add(stage)
                    say(f"{stage}...")
                return
            if not bar.live.is_started:  # not before: a download draws its own bars
                shown.enter_context(bar)
            bar.update(task, description=stage, total=None if share is None else 1, completed=share or 0)

        return load(model, progress=report, **options)
