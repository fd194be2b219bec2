import pytest

from tests.support.servers import serving
from tests.support.tiny_models import save_checkpoint


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private-place") / "tiny"
    save_checkpoint(folder)
    return folder


@pytest.fixture(scope="session")
def shared_server(tiny_folder):
    """Sixteen places share KV for 256 tokens, so busy moments force preemption."""
    with serving(tiny_folder, "--context=256", "--parallel=16", "--kv-tokens=256", "--threads=1") as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.wait_until_idle()
