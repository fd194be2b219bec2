import pytest

from tests.support import tiny_models


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_models.save_checkpoint(folder, max_position_embeddings=1024)
    return folder


@pytest.fixture(scope="session")
def tiny_gguf(tiny_folder, tmp_path_factory):
    return tiny_models.write_gguf(tiny_folder, tmp_path_factory.mktemp("gguf") / "tiny.gguf", "Q8_0")
