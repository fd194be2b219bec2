"""The working memory of the CPU's kernels and of the process around them."""

from collections.abc import Iterable, Iterator

from placement.plan import Buffer, Limits
from placement.spec import Attention, Block, FeedForward, Head, Linear, ModelSpec
from placement.weight_types import SLAB

SLAB_RECORD_BYTES = 64  # 32 activations as int8, with their scale and sums
SPAN_TOKENS = 256  # attention folds the cache in spans of this many positions
SPLIT_TOKENS = 4  # in steps up to this size, threads can share one head's spans
THREAD_BYTES = 512 << 10
LOAD_SLICE_BYTES = 4 << 20  # of a file, read and repacked at once by each thread
_PROCESS_BYTES = 256 << 20  # Python, numba and the kernels


def padded_head(head_size: int) -> int:
    return -(-head_size // SLAB) * SLAB


def partial_floats(head_size: int) -> int:
    """A softmax in progress: the mixed values, then a slab for the peak score and the sum of shares."""
    return padded_head(head_size) + SLAB


def operand_name(name: str, quantized: bool) -> str:
    """The copy of an activation buffer that products read."""
    return f"{name}.{'int8' if quantized else 'float32'}"


def operand_stride(columns: int, quantized: bool) -> int:
    """Bytes of a row: an odd number of cache lines, so that rows do not compete for cache sets."""
    return -(-columns // SLAB) * (SLAB_RECORD_BYTES if quantized else 4 * SLAB) | 64


def buffers(spec: ModelSpec, blocks: list[Block], limits: Limits) -> Iterator[Buffer]:
    yield Buffer("process", "overhead", "uint8", (_PROCESS_BYTES,))
    yield Buffer("loading", "temporary", "uint8", (limits.threads, 2 * LOAD_SLICE_BYTES))
    yield Buffer("threads", "scratch", "uint8", (limits.threads, THREAD_BYTES))
    for block in blocks:
        match block:
            case Attention():
                yield from _operands("normed", limits.chunk, (block.query, block.key, block.value))
                yield from _operands("attended", limits.chunk, (block.output,))
                spans = -(-limits.context // SPAN_TOKENS)
                shape = (SPLIT_TOKENS, block.heads, spans, partial_floats(block.head_size))
                yield Buffer("attention_partials", "scratch", "float32", shape)
                yield Buffer("query_blocks", "scratch", "int32", (limits.chunk + 1,))
            case FeedForward(router=None):
                yield from _operands("normed", limits.chunk, (block.gate, block.up))
                yield from _operands("gated", limits.chunk, (block.down,))
            case FeedForward(router=router) if router:
                slots = limits.chunk * router.used
                yield from _operands("normed", limits.chunk, (block.gate, block.up, router.scores))
                yield from _operands("expert_gated", slots, (block.down,))
                yield Buffer(
                    "expert_groups", "scratch", "int32", (3 * block.gate.weight.experts + 1 + slots,)
                )
            case Head():
                yield from _operands("normed", limits.logit_rows, (block.output,))


def _operands(name: str, rows: int, readers: Iterable[Linear]) -> Iterator[Buffer]:
    for columns, quantized in {(it.weight.columns, it.weight.weight_type.quantized) for it in readers}:
        yield Buffer(
            operand_name(name, quantized), "scratch", "uint8", (rows, operand_stride(columns, quantized))
        )
