import json
import random

import pytest

import offload
from offload import cli
from tests.support.specs import GIB, make_hardware


def command(capsys, *words):
    status = cli.exit_status([str(word) for word in words])
    return status, *capsys.readouterr()


def tight_command_line(seed):
    pick = random.Random(seed)
    extras = {
        "--gpu-layers": [0, 20, 99],
        "--vram": ["3GB", "5GiB"],
        "--ram": ["4GB", "9GiB"],
        "--reserve": ["2GB"],
        "--parallel": [3, 8],
        "--kv-type": ["q8"],
        "--quant": ["Q8_0", "Q5_K_M"],
    }
    words = [pick.choice(["qwen3-14b", "gemma-3-12b", "gpt-oss-20b", "llama-2-13b"])]
    words += ["--hardware", "rtx4060-laptop", "--context", pick.choice(["16k", "30000", "128k"]), "--json"]
    for flag in pick.sample(sorted(extras), 3):
        words += [flag, pick.choice(extras[flag])]
    return words


@pytest.mark.parametrize("seed", range(8))
def test_every_suggestion_added_to_the_command_line_fits_at_its_stated_speed(capsys, seed):
    words = tight_command_line(seed)
    status, out, _ = command(capsys, "advise", *words)
    advice = json.loads(out)
    assert (status, advice["shortfall_bytes"] > 0) == ((0, False) if advice["fits"] else (3, True))
    assert advice["speedups" if advice["fits"] else "fixes"]
    for suggestion in advice["fixes"] + advice["speedups"]:
        status, out, _ = command(capsys, "plan", *words, *suggestion["args"])
        assert status == 0
        assert json.loads(out)["predicted"]["decode_tps"] == pytest.approx(suggestion["decode_tps"])
        assert suggestion["costs_quality"] == bool({"--kv-type", "--quant"} & {*suggestion["args"]})


def test_a_refusal_gives_the_advisors_fixes(capsys):
    words = ["qwen3-14b", "--hardware", "rtx3060", "--gpu-layers", 41, "--context", "24k"]
    fixes = json.loads(command(capsys, "advise", *words, "--json")[1])["fixes"]
    page, refusal = command(capsys, "advise", *words)[1], command(capsys, "plan", *words)[2]
    assert len(fixes) == 5
    for fix in fixes:
        assert (fix["action"] or " ".join(fix["args"])) in refusal
        assert f"{fix['decode_tps']:.1f} tok/s" in refusal
        assert f"{fix['decode_tps']:.1f} tok/s" in page


def test_a_16_bit_model_is_quantized_while_loading_and_a_quantized_one_needs_a_file(tmp_path):
    config = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
    config |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = {"hardware": "rtx3060", "gpu_layers": 33, "context": 2048}
    last = offload.advise(tmp_path, **options).fixes[-1].change
    assert (last.args_to_run, last.action) == (("--quant", "Q8_0"), "")
    last = offload.advise("llama-3.1-8b", quant="Q8_0", vram="7GB", **options).fixes[-1].change
    assert (last.args_to_run, last.action) == ((), "getting its Q5_K_M file")


def test_a_split_model_is_told_what_hardware_would_give():
    advice = offload.advise("qwen3-32b", hardware="rtx3060")
    gains = {
        it.change.summary: it.plan.predicted.decode_tps / advice.plan.predicted.decode_tps
        for it in advice.upgrades
    }
    assert gains["A card as fast, with 24 GiB"] > gains["A card as fast, with 16 GiB"] > 1
    assert gains["A second RTX 3060"] > 2
    assert 1.2 < next(gain for summary, gain in gains.items() if summary.startswith("RAM")) < 1.5
    assert not offload.advise("qwen3-8b", hardware="rtx4090").upgrades


def test_a_hopeless_model_is_told_the_ram_it_needs(monkeypatch):
    monkeypatch.setattr("probes.machine.probe", lambda: make_hardware(ram_gib=4))
    monkeypatch.setattr("offload.advising.ram_holders", tuple)
    advice = offload.advise("qwen3-32b")
    assert (advice.fits, advice.max_context, advice.fixes) == (False, 0, [])
    assert 16 * GIB < advice.shortfall_bytes < 32 * GIB
    assert [it.change.summary for it in advice.upgrades] == ["32 GiB more RAM"]


def test_a_log_is_explained_with_or_without_a_model(capsys, tmp_path):
    log = tmp_path / "log"
    log.write_text("Error: model requires more system memory (20.5 GiB) than is available (12.0 GiB)")
    status, out, _ = command(capsys, "advise", "--log", log)
    assert (status, "short by at least 8.5 GiB" in " ".join(out.split())) == (0, True)
    both = json.loads(command(capsys, "advise", "qwen3-8b", "--hardware=rtx3060", "--log", log, "--json")[1])
    assert (both["fits"], both["log"]["engine"]) == (True, "Ollama")


@pytest.mark.parametrize("words", [[], ["--log", "no-such.log"]])
def test_wrong_usage_is_one_line(capsys, words):
    result, out, err = command(capsys, "advise", *words)
    assert (result, out, err.count("\n")) == (2, "", 1)
