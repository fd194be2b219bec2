"""`offload probe`: measure this machine."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from offload.console import say


def probe(
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a profile that --hardware reads.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Measure this machine, and name what slows it down."""
    from probes import machine, profiles

    hardware = machine.probe(refresh=True)
    print(json.dumps(dataclasses.asdict(hardware), indent=2))
    if save:
        profiles.save_profile(hardware, save)
        say(f"Saved {save}")
