import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import offload
from offload import cli
from offload.commands.plan_view import show_plan
from offload.options import Options
from offload.planning import make_plan, require_fit
from probes.hardware import Holder
from tests.support.specs import GIB, LLAMA3_8B, make_gpu, make_hardware


def plan_command(capsys, line):
    status = cli.exit_status(["plan", *line.split()])
    return status, *capsys.readouterr()


def test_json_holds_the_plan_and_its_sizes_add_up(capsys):
    status, out, err = plan_command(capsys, "qwen3-32b --hardware rtx3060 --context 16k --vram 6GB --json")
    plan = json.loads(out)
    assert (status, err, plan["fits"], plan["context"]) == (0, "", True, 16384)
    assert plan == offload.plan("qwen3-32b", hardware="rtx3060", context="16k", vram="6GB").to_json()
    assert plan["devices"][0].items() >= {"name": "cuda:0", "budget_bytes": 6 * 10**9}.items()
    for device in plan["devices"]:
        kinds = ("weights", "kv", "state", "scratch", "overhead")
        assert (
            sum(device[f"{kind}_bytes"] for kind in kinds) == device["total_bytes"] <= device["budget_bytes"]
        )
    assert sum(device["kv_bytes"] for device in plan["devices"]) == 4 * GIB
    assert len(plan["placement"]) == 2 * 64 + 2
    assert plan["placement"][1].items() >= {"layer": 0, "part": "attention"}.items()
    assert 0 < plan["predicted"]["decode_tps"] < plan["predicted"]["prefill_tps"]
    topics = {reason["topic"] for reason in plan["reasons"]}
    assert topics == {"context", "cuda:0", "placement", "streaming", "chunk", "threads", "prediction"}


@pytest.mark.parametrize("flag", ["", "--json"])
def test_a_model_that_does_not_fit_is_shown_and_exits_with_3(capsys, flag):
    status, out, err = plan_command(capsys, f"llama-3.3-70b --hardware rtx4060-laptop {flag}")
    assert status == 3
    assert json.loads(out)["fits"] is False if flag else "short by" in out
    assert err.count("\n") == 1
    assert "RAM is short by" in err


def test_the_view_shows_placement_memory_speed_and_reasons(capsys):
    status, out, err = plan_command(capsys, "qwen3-30b-a3b --hardware rtx3060")
    assert status == 0
    for phrase in (
        "attention of 48 layers (0-47)",
        "expert cache",
        "budget",
        "tok/s",
        "assumes",
        "estimated",
    ):
        assert phrase in " ".join(out.split())
    assert err.startswith("Context: 8,192 tokens")


def test_a_context_past_training_and_too_many_threads_are_obeyed_with_warnings(capsys):
    status, out, err = plan_command(capsys, "llama-2-13b --hardware rtx4090 --context 8k --threads 99 --json")
    assert (status, json.loads(out)["context"], json.loads(out)["threads"]) == (0, 8192, 99)
    assert [line.split(":")[0] for line in err.splitlines()] == ["warning", "warning"]
    assert "4,096" in err


@pytest.mark.parametrize("option", ["--context 0", "--vram lots", "--kv-type q3", "--gpu-layers -1"])
def test_a_bad_option_exits_with_2(capsys, option):
    status, out, err = plan_command(capsys, f"qwen3-8b --hardware rtx3060 {option}")
    assert (status, out, err.count("\n")) == (2, "", 1)


def test_names_of_models_and_processes_stay_text(capsys, monkeypatch):
    card = make_gpu(24, free_bytes=GIB, holders=(Holder(7, "[red]x\x1b[2J", 22 * GIB),))
    monkeypatch.setattr("probes.machine.probe", lambda: make_hardware(card, ram_gib=2))
    plan = make_plan(replace(LLAMA3_8B, name="[bold]\x1b]0;m"), Options())
    show_plan(plan)
    out = capsys.readouterr().out
    assert "\x1b" not in out
    assert "[bold]\\x1b]0;m" in out
    assert "[red]x\\x1b[2J" in out
    with pytest.raises(offload.DoesNotFitError, match=r"pid 7"):
        require_fit(plan)


def test_planning_imports_neither_torch_nor_numba():
    script = (
        "import sys, offload, probes.machine, probes.profiles\n"
        "probes.machine.probe = lambda: probes.profiles.load_profile('2x-rtx3090')\n"
        "assert offload.plan('qwen3-235b-a22b').fits\n"
        "print({'torch', 'numba'} & sys.modules.keys())"
    )
    root = Path(offload.__file__).parents[1]
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=root, check=True
    )
    assert result.stdout == "set()\n"
