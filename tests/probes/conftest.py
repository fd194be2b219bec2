import pytest

from tests.support.fake_linux import FakeLinux
from tests.support.fake_nvml import FakeNvml


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFLOAD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def linux(tmp_path, monkeypatch, own_cache):
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return FakeLinux(tmp_path / "root", monkeypatch)


@pytest.fixture
def driver(linux, monkeypatch):
    linux.write("/dev/nvidiactl", "")
    fake = FakeNvml(monkeypatch)
    yield fake
    assert fake.sessions == 0
