import shutil

import pytest

from tests.support.tiny_models import save_checkpoint, write_gguf


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A folder and its GGUF file, not to be changed."""
    root = tmp_path_factory.mktemp("tiny-llama")
    save_checkpoint(root / "tiny", "llama")
    return root / "tiny", write_gguf(root / "tiny", root / "tiny.gguf", "Q8_0")


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama[0], tmp_path / "modèle à moi")


@pytest.fixture
def gguf_file(tiny_llama, tmp_path):
    return shutil.copyfile(tiny_llama[1], tmp_path / "modèle à moi.gguf")
