import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from offload.shapes import shape_names
from offload.sources import describe, fetch
from placement.spec import tensors_of
from probes.errors import ModelError, UsageError
from runtime.files import open_checkpoint
from tests.support.tiny_models import save_checkpoint, write_gguf


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    save_checkpoint(root / "tiny", hidden_size=256)
    return root / "tiny", write_gguf(root / "tiny", root / "tiny.gguf", "Q8_0")


# Of the text models whose names do not give the total.
BILLIONS = {
    "deepseek-v2-lite": 15.7,
    "deepseek-v3": 671,
    "gemma-4-e4b": 7.5,
    "glm-4.7-flash": 30,
    "mixtral-8x7b": 46.7,
    "phi-3-mini": 3.8,
    "phi-4": 14.7,
}


@pytest.mark.parametrize("name", shape_names())
def test_a_shape_has_about_the_parameters_of_its_name(name):
    spec = describe(name)
    tensors = {tensor for block in spec.parts.values() for tensor in tensors_of(block)}
    billions = BILLIONS.get(name) or float(re.search(r"-([\d.]+)b", name)[1])
    assert sum(tensor.elements for tensor in tensors) / 1e9 == pytest.approx(billions, rel=0.06)
    assert spec.name == f"{name} ({'MXFP4' if name.startswith('gpt-oss') else 'Q4_K_M'})"


def test_shape_names_as_people_type_them():
    assert describe(" Gemma3:27B", "q6_k").name == "gemma-3-27b (Q6_K)"
    with pytest.raises(ModelError, match="did you mean qwen3-32b"):
        describe("qwen3-33b")
    with pytest.raises(ModelError, match="shape for planning"):
        fetch("qwen3-32b")
    with pytest.raises(UsageError, match=r"unknown quantization 'Q9'.*Q4_K_M"):
        describe("qwen3-32b", "Q9")
    with pytest.raises(UsageError, match="name a model"):
        fetch("")


def test_describe_gives_what_loading_would_and_any_other_what_if(tiny):
    folder, gguf_file = tiny
    assert describe(folder, "q4_0") == open_checkpoint(folder, "Q4_0").spec
    for model in (folder, str(gguf_file)):
        spec = describe(model, "Q4_K_M")
        assert (spec.embedding.type, spec.head.output.weight.type) == ("Q4_K", "Q6_K")


def test_a_config_alone_can_be_planned(tiny, tmp_path):
    (folder := tmp_path / "tiny").mkdir()
    (folder / "config.json").write_bytes((tiny[0] / "config.json").read_bytes())
    assert describe(folder) == describe(folder / "config.json") == describe(tiny[0])


def test_headers_and_text_import_nothing_heavy(tiny):
    program = (
        "import sys; from offload.sources import describe, fetch; from runtime.text import load_tokenizer\n"
        "describe('qwen3-8b')\n"
        "for model in sys.argv[1:]: describe(model); load_tokenizer(fetch(model))\n"
        "print({'torch', 'numba', 'transformers', 'gguf', 'jinja2'} & set(sys.modules))"
    )
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", program, *tiny], cwd=root, text=True) == "set()\n"


def test_ollama_models_are_used_where_they_lie(tiny, tmp_path, monkeypatch):
    def add(place, *layers):
        (path := tmp_path / "manifests" / place).parent.mkdir(parents=True, exist_ok=True)
        entries = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": d} for kind, d in layers]
        path.write_text(json.dumps({"schemaVersion": 2, "layers": entries}))

    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    weights, other = ("model", "sha256:" + "ab" * 32), "sha256:" + "cd" * 32
    (blob := tmp_path / "blobs" / f"sha256-{'ab' * 32}").parent.mkdir()
    blob.write_bytes(tiny[1].read_bytes())
    add("registry.ollama.ai/library/tiny/latest", ("license", other), weights)
    add("registry.ollama.ai/me/tiny/8b-q4_K_M", weights)
    add("hf.co/owner/Tiny-GGUF/Q8_0", weights)
    add("registry.ollama.ai/library/tuned/latest", weights, ("adapter", other))
    add("registry.ollama.ai/library/gone/latest", ("model", other))

    for name in ("tiny", "Tiny:latest", "me/tiny:8b-q4_k_m", "hf.co/owner/Tiny-GGUF:Q8_0"):
        assert fetch(f"ollama:{name}") == blob
    assert describe("ollama:tiny").layers == describe(tiny[1]).layers
    for name, cause in (
        ("tiny:70b", "it holds .*tiny:latest"),
        ("tuned", "LoRA"),
        ("gone", "ollama pull gone"),
    ):
        with pytest.raises(ModelError, match=cause):
            fetch(f"ollama:{name}")
