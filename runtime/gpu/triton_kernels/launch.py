"""What the launches of one operation have in common."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from placement.plan import Limits
from placement.spec import Tensor
from placement.step_layout import Rows, StepLayout

ROW_BLOCK = 1024  # values that a program of a small operation moves


class Launch(NamedTuple):
    tensors: Mapping[str, torch.Tensor]
    rows: Rows
    tokens: int  # the padded count of those rows
    layout: StepLayout
    limits: Limits

    def on_grid(self, kernel: Any, *grid: int) -> Callable[..., None]:
        """Every kernel starts with the step descriptor and the word in it that counts the rows."""
        count_word = self.layout.counts.offset + self.rows
        return partial(
            kernel.run, self.tensors["step"], count_word, grid=grid, warmup=False, enable_fp_fusion=True
        )

    def optional(self, source: Tensor | str | None) -> torch.Tensor | None:
        """None makes a variant of the kernel without that argument."""
        return self.tensors[source.name if isinstance(source, Tensor) else source] if source else None


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
