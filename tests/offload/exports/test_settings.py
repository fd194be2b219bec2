import json
import re
import shlex
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
import transformers

import offload
from offload.exports import export
from offload.exports.ggml import GgmlMemory
from placement.planner import best_plan
from placement.request import Request
from placement.spec import tensors_of
from tests.support.specs import GIB, make_gpu, make_hardware
from tests.support.tiny_models import reference_logits, save_checkpoint, write_gguf

CASES = [
    ("qwen3-8b", "rtx4090"),
    ("qwen3-32b", "rtx3060"),
    ("gemma-3-27b", "rtx4060ti-16gb"),
    ("qwen3-30b-a3b", "rtx3070ti"),
    ("gpt-oss-120b", "2x-rtx3090"),
]


def flags_of(line, first=1):
    words = shlex.split(line)[first:]
    return {
        word: following for word, following in zip(words, [*words[1:], ""], strict=True) if word[0] == "-"
    }


def llama_cpp_vram(plan, flags):
    """Each card's weights and KV under llama.cpp's rules: src/llama-model.cpp and common/common.h."""
    spec, count = plan.spec, int(flags["-ngl"])
    shares = [int(share) for share in flags.get("-ts", str(count)).split(",")]
    cards = [card for card, share in enumerate(shares) for _ in range(share)]
    in_ram = flags.get("-ot", "$^").removesuffix("=CPU")
    if moe := int(flags.get("--n-cpu-moe", 0)):
        in_ram = rf"blk\.({'|'.join(map(str, range(moe)))})\.ffn_(up|down|gate)_exps"
    used = [0] * len(shares)
    blocks = zip([*spec.layers, spec.head], [*GgmlMemory(plan).cache_bytes, 0], strict=True)
    for card, (block, kv_bytes) in zip(cards, list(blocks)[-count:], strict=True):
        held = (tensor for tensor in tensors_of(block) if not re.search(in_ram, tensor.name))
        used[card] += kv_bytes + sum(tensor.packed_bytes for tensor in held)
    return used


@pytest.mark.parametrize(("model", "hardware"), CASES)
def test_llama_cpp_settings_fill_the_cards_and_leave_room_for_its_buffers(model, hardware):
    plan = offload.plan(model, hardware=hardware, context="16k", parallel=2)
    flags = flags_of(export("llama.cpp", plan, model).text)
    assert (flags["-c"], flags["-np"]) == ("32768", "2")
    logits_bytes = 512 * 4 * plan.spec.vocabulary
    for used_bytes, gpu in zip(llama_cpp_vram(plan, flags), plan.hardware.gpus, strict=True):
        assert used_bytes + logits_bytes + GIB // 2 < gpu.free_bytes
        assert used_bytes > gpu.free_bytes - 5 * GIB or int(flags["-ngl"]) == 37
    assert ("--n-cpu-moe" in flags) == bool(plan.spec.layers[0].feed_forward.router)


def test_a_modelfile_has_no_more_layers_than_offload_itself_can_hold():
    plan = offload.plan("qwen3-32b", hardware="rtx3060", kv_type="q8")
    text = export("ollama", plan, "qwen3-32b").text
    parameters = dict(re.findall(r"^PARAMETER (\w+) (\d+)$", text, re.MULTILINE))
    assert (parameters["num_ctx"], "OLLAMA_KV_CACHE_TYPE=q8_0" in text) == ("8192", True)
    layers = int(parameters["num_gpu"])
    fits = [
        best_plan(plan.spec, plan.hardware, replace(plan.request, gpu_layers=n)).fits
        for n in (layers, layers + 6)
    ]
    assert fits == [True, False]


def test_vllm_is_given_free_memory_only_and_the_rest_in_ram():
    spec = offload.plan("qwen3-32b", hardware="rtx3060").spec
    card = make_gpu(24, free_bytes=16 * GIB)
    flags = flags_of(export("vllm", best_plan(spec, make_hardware(card), Request(8192)), "qwen3-32b").text)
    vram_gib = 24 * float(flags["--gpu-memory-utilization"])
    assert 14 < vram_gib < 15.5
    assert 0.5 < vram_gib + float(flags["--cpu-offload-gb"]) - 18.4 - 2 < 1.5  # less weights and KV
    with pytest.raises(offload.DoesNotFitError, match="all KV in VRAM"):
        export("vllm", best_plan(spec, make_hardware(card), Request(1 << 16)), "qwen3-32b")
    with pytest.raises(offload.UsageError, match="needs a GPU"):
        export("vllm", best_plan(spec, make_hardware(), Request()), "qwen3-32b")


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma4_text"])
def test_the_accelerate_map_loads_in_transformers(tmp_path, family):
    """With no GPU here, the CPU stands in for the card and the disk for RAM."""
    reference = save_checkpoint(tmp_path, family)
    plan = offload.plan(tmp_path, hardware="rtx3060", gpu_layers=1)
    device_map = json.loads(export("accelerate", plan, str(tmp_path)).text)
    assert (device_map["model.layers.0"], device_map["model.layers.1"]) == (0, "cpu")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path,
        device_map={name: {0: "cpu", "cpu": "disk"}[home] for name, home in device_map.items()},
        offload_folder=tmp_path / "offload",
        dtype=torch.float32,
    )
    assert reference_logits(loaded, [5, 6, 7]) == pytest.approx(
        reference_logits(reference, [5, 6, 7]), abs=1e-4
    )
    assert set(device_map) <= dict(loaded.named_modules()).keys()


def test_a_hostile_path_stays_one_argument_or_is_refused(tmp_path):
    save_checkpoint(tmp_path)
    path = write_gguf(tmp_path, tmp_path / "a b'; echo $(id) `id`.gguf")
    plan = offload.plan(path, hardware="rtx3060")
    for engine in ("llama.cpp", "vllm"):
        line = "printf '%s\\n' " + export(engine, plan, str(path)).text
        assert subprocess.check_output(["sh", "-c", line], text=True).splitlines()[2] == str(path)
    assert f'\nFROM "{path}"\n' in export("ollama", plan, str(path)).text
    for name, engine in (
        ("a\nSYSTEM b.gguf", "ollama"),
        ("\x1b[2J.gguf", "llama.cpp"),
        ('a".gguf', "ollama"),
    ):
        with pytest.raises(offload.UsageError, match="rename"):
            export(engine, plan, str(shutil.copy(path, tmp_path / name)))


@pytest.mark.skipif(
    not (shutil.which("llama-cli") and shutil.which("llama-server")), reason="needs llama.cpp"
)
@pytest.mark.parametrize(("family", "rule"), [("llama", "-ot"), ("granitemoe", "--n-cpu-moe")])
def test_llama_cpp_accepts_the_export_and_allocates_what_was_allowed_for(tmp_path, family, rule):
    save_checkpoint(tmp_path, family, num_hidden_layers=8, intermediate_size=1024)
    path = write_gguf(tmp_path, tmp_path / "my model.gguf", "F16")

    plan = offload.plan(path, hardware="2x-rtx3090", context=512, kv_type="q8")
    plan = replace(
        plan, placement={part: "cpu" if part.kind == "experts" else "cuda:0" for part in plan.placement}
    )
    shrinking = (replace(plan.request, vram_bytes=mib << 20) for mib in range(560, 512, -1))
    lines = (export("llama.cpp", replace(plan, request=request), str(path)).text for request in shrinking)
    words = shlex.split(next(line for line in lines if rule in line))
    assert subprocess.run([*words, "--help"], capture_output=True).returncode == 0  # parses what precedes it
    asking = ["-p", "Hello", "--grammar", 'root ::= "ok"', "--single-turn", "--fit", "off", "--verbose"]
    result = subprocess.run(
        ["llama-cli", *words[1:], *asking], stdin=subprocess.DEVNULL, capture_output=True, timeout=60
    )
    log, memory = result.stderr.decode(errors="replace"), GgmlMemory(plan)
    assert result.returncode == 0, log[-2000:]
    assert set(re.findall(r"tensor blk\.(\d+)\.ffn\S+ .* overridden", log)) >= {"0"}

    def allocated_bytes(kind):
        return float(re.findall(rf"{kind} buffer size = +([\d.]+) MiB", log)[-1]) * 2**20

    assert allocated_bytes("KV") == pytest.approx(sum(memory.cache_bytes), rel=0.02)
    assert allocated_bytes("compute") <= memory.compute_bytes
