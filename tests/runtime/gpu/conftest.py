import pytest
import torch

from runtime.gpu import kernel_check

_VERDICTS = {}


@pytest.fixture(autouse=True)
def _one_torch_thread():
    """On tiny tensors torch's threads only spin against the CPU device's."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def verdicts(monkeypatch):
    """Verdicts on kernels neither come from the user's cache nor go there."""
    monkeypatch.setattr(kernel_check, "read_cached", lambda _name, key: _VERDICTS.get(key))
    monkeypatch.setattr(
        kernel_check, "write_cached", lambda _name, key, value: _VERDICTS.update({key: value})
    )
    return _VERDICTS
