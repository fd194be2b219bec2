"""The working memory of a GPU's kernels and of its driver."""

from collections.abc import Iterator

from placement.plan import Buffer, Limits
from placement.spec import Block, ModelSpec


def buffers(spec: ModelSpec, blocks: list[Block], limits: Limits) -> Iterator[Buffer]:
    yield Buffer("driver", "overhead", "uint8", (512 << 20,))
