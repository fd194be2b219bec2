"""`offload probe`: measure this machine."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from offload.console import say, stdout


def probe(
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a profile that --hardware reads.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Measure this machine, and name what slows it down."""
    from offload.commands.probe_view import probe_view
    from probes import machine, profiles
    from probes.findings import findings

    if save:
        profiles.check_destination(save)
    hardware = machine.describe(refresh=True)
    if save:
        profiles.save_profile(hardware, save)
    if as_json:
        document = dataclasses.asdict(hardware) | {"findings": findings(hardware)}
        print(json.dumps(document, indent=2))
    else:
        stdout.print(probe_view(hardware))
    if save:
        say(f"Saved {save}; plan for this machine from any other with --hardware.")
