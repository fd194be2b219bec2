"""What a GPU asks of a set of kernels. There are two sets: Triton, and plain torch as its reference."""

from collections.abc import Mapping
from typing import Protocol

import torch

from placement.plan import Plan
from runtime.operations import Operation
from runtime.step import Step


class Kernels(Protocol):
    def __init__(self, plan: Plan) -> None: ...

    def launch(
        self, operation: Operation, tensors: Mapping[str, torch.Tensor], step: Step, tokens: int
    ) -> None:
        """Queue one operation on the current stream.

        `tensors` resolves the names of buffers and weights, each with the dtype and shape of its `Buffer`
        and aligned to 256 bytes. What lies past the step's rows and positions is arbitrary, NaN included.
        A weight may be a copy in a staging buffer. A stack of experts may be the expert cache's shorter
        stack of slots; ids are then slot numbers. An id below 0 is skipped.

        `tokens` sizes launch grids. It is at least the count of `operation.rows` in the step, and at most
        `limits.chunk` (`limits.logit_rows` for Rows.LOGITS). Rows past that count are left alone.

        Kernels that are captured into graphs read only `layout` from `step`, take everything else from
        tensors["step"], and neither allocate nor wait. A step whose counts are all 0 does nothing.
        """
