import pytest

from runtime.gpu import kernel_check

_VERDICTS = {}


@pytest.fixture(autouse=True)
def verdicts(monkeypatch):
    """Verdicts on kernels neither come from the user's cache nor go there."""
    monkeypatch.setattr(kernel_check, "read_cached", lambda _name, key: _VERDICTS.get(key))
    monkeypatch.setattr(
        kernel_check, "write_cached", lambda _name, key, value: _VERDICTS.update({key: value})
    )
    return _VERDICTS
