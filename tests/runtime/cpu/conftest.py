import signal

import pytest


@pytest.fixture
def ctrl_c():
    """A process that a script starts in the background ignores SIGINT."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)
