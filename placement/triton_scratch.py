"""The working memory of the Triton kernels."""

from collections.abc import Iterator

from placement.plan import Buffer, Limits
from placement.spec import Block, DeltaRule, FeedForward, ModelSpec

PARTIALS = "triton_partials"  # what one launch of an operation leaves for the next, such as partial sums
EXPERT_TILES = "triton_expert_tiles"  # a count of tiles, then the slots of each tile
SPLIT_FLOATS = 1 << 20  # work is split only as far as its partial sums fit in this
MAX_TOKEN_TILE = 64
MAX_ROW_BLOCK = 128  # partial sums are padded to whole blocks of rows
CHUNK_TOKENS = 32  # of the delta rule, which keeps two square matrices for each chunk and head


def buffers(spec: ModelSpec, blocks: list[Block], limits: Limits) -> Iterator[Buffer]:
    partial_floats, tile_words = SPLIT_FLOATS, 0
    for block in blocks:
        if isinstance(block, FeedForward) and block.router:
            slots = limits.chunk * block.router.used
            width = -(-spec.hidden_size // MAX_ROW_BLOCK) * MAX_ROW_BLOCK
            partial_floats = max(partial_floats, slots * width)
            tile_words = max(tile_words, slots + block.gate.weight.experts * MAX_TOKEN_TILE)
        elif isinstance(block, DeltaRule):
            partial_floats = max(partial_floats, limits.chunk * block.heads * 2 * CHUNK_TOKENS)
    yield Buffer(PARTIALS, "scratch", "float32", (partial_floats,))
    yield Buffer(EXPERT_TILES, "scratch", "int32", (1 + tile_words,))
