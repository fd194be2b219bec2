"""The narrow interface between the executor and the things that compute."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from runtime.operations import Operation
from runtime.step import Step


class Device(Protocol):
    """Owns the buffers of one `DevicePlan`, allocated when it is made."""

    def write(self, name: str, offset_bytes: int, data: np.ndarray) -> None:
        """Copy `data` into a buffer before returning. For loading; several threads may call it."""

    def record(self, operations: Sequence[Operation]) -> Any:
        """Prepare a run of operations for `submit`, whatever the steps will hold."""

    def submit(self, program: Any, step: Step) -> None:
        """Queue a recorded run behind what is already queued."""

    def wait(self) -> None:
        """Return once everything queued is done."""

    def close(self) -> None:
        """Stop working and free every buffer."""


class Accelerator(Device, Protocol):
    """A device with memory of its own. Transfers queue in order with its programs."""

    def upload(self, name: str, source: np.ndarray) -> None:
        """Queue a copy to the start of a buffer. `source` must not change before `wait`."""

    def download(self, name: str, target: np.ndarray) -> None:
        """Queue a copy from the start of a buffer. `target` holds it after `wait`."""
