"""The working memory of the CPU's kernels and of the process around them."""

from collections.abc import Iterator

from placement.plan import Buffer, Limits
from placement.spec import Block, ModelSpec


def buffers(spec: ModelSpec, blocks: list[Block], limits: Limits) -> Iterator[Buffer]:
    yield Buffer("process", "overhead", "uint8", (256 << 20,))
