import dataclasses
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

from offload import cli
from offload.commands.probe_view import probe_view
from probes.hardware import Holder
from probes.profiles import load_profile

ROOT = Path(__file__).parents[3]


def test_this_machine_is_measured_saved_and_then_probed_without_heavy_imports(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OFFLOAD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert cli.exit_status(["probe", "--json", "--save", str(tmp_path / "mine.toml")]) == 0
    document = json.loads(capsys.readouterr().out)
    assert isinstance(document.pop("findings"), list)
    assert document == json.loads(json.dumps(dataclasses.asdict(load_profile(tmp_path / "mine.toml"))))

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    code = "import sys; from probes.machine import probe\n"
    code += "print(probe().cpu.core_gflops, {'torch', 'numba'} & set(sys.modules))"
    warm = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, cwd=ROOT)
    assert warm.stdout == f"{document['cpu']['core_gflops']} set()\n"


@pytest.mark.parametrize("place", ["missing/mine.toml", "."])
def test_a_bad_destination_is_refused_before_measuring(tmp_path, monkeypatch, capsys, place):
    monkeypatch.delattr("probes.machine.describe")
    assert cli.exit_status(["probe", "--save", str(tmp_path / place)]) == 2
    assert "cannot save" in capsys.readouterr().err


@pytest.mark.parametrize("width", [80, 120])
def test_the_view_sets_measured_beside_theoretical_and_keeps_names_as_text(width):
    hardware = load_profile(ROOT / "tests/probes/data/format-1.toml")
    holders = (Holder(7, "[red]\x1b[2J", 2**33),)
    gpu = dataclasses.replace(hardware.gpus[0], free_bytes=2**31, holders=holders)
    console = Console(file=io.StringIO(), width=width, color_system=None)
    console.print(probe_view(dataclasses.replace(hardware, gpus=(gpu,))))
    text = console.file.getvalue()
    (row,) = (line for line in text.splitlines() if "335.2 GB/s" in line)
    assert "93% of 360.0 GB/s" in row
    assert "x4 of its x16" in text and "[red]\\x1b[2J (pid 7" in text
    assert "\x1b" not in text and "\u2026" not in text
