"""The working memory of the CPU's kernels and of the process around them."""

from collections.abc import Iterator

from placement.plan import Buffer, Limits
from placement.spec import Attention, Block, FeedForward, Head, ModelSpec, Tensor, tensors_of
from placement.weight_types import SLAB

SLAB_RECORD_BYTES = 64  # 32 activations as int8, with their scale and sums
SPAN_TOKENS = 256  # attention folds the cache in spans of this many positions
SPLIT_TOKENS = 4  # in steps up to this size, threads can share one head's spans
THREAD_BYTES = 768 << 10
LOAD_SLICE_BYTES = 4 << 20  # of a file, read and repacked at once by each thread
_PROCESS_BYTES = 256 << 20  # Python, numba and the kernels


def padded_head(head_size: int) -> int:
    return -(-head_size // SLAB) * SLAB


def partial_floats(head_size: int) -> int:
    """A softmax in progress: the mixed values, then a slab for the peak score and the sum of shares."""
    return padded_head(head_size) + SLAB


def operand_name(name: str, quantized: bool) -> str:
    """Where products read an activation buffer from. Only the normed rows are read more than once."""
    return f"{name if name == 'normed' else 'other'}.{'int8' if quantized else 'float32'}"


def operand_stride(columns: int, quantized: bool) -> int:
    """Bytes of a row: an odd number of cache lines, so that rows do not compete for cache sets."""
    return -(-columns // SLAB) * (SLAB_RECORD_BYTES if quantized else 4 * SLAB) | 64


def buffers(spec: ModelSpec, blocks: list[Block], limits: Limits) -> Iterator[Buffer]:
    yield Buffer("process", "overhead", "uint8", (_PROCESS_BYTES,))
    yield Buffer("loading", "temporary", "uint8", (limits.threads, 2 * LOAD_SLICE_BYTES))
    yield Buffer("threads", "scratch", "uint8", (limits.threads, THREAD_BYTES))
    for block in blocks:
        for name, rows, columns, quantized in set(_products(spec, block, limits)):
            shape = (rows, operand_stride(columns, quantized))
            yield Buffer(operand_name(name, quantized), "scratch", "uint8", shape)
        if isinstance(block, Attention):
            spans = -(-limits.context // SPAN_TOKENS)
            shape_of_partials = (SPLIT_TOKENS, block.heads, spans, partial_floats(block.value_size))
            yield Buffer("attention_partials", "scratch", "float32", shape_of_partials)
            yield Buffer("query_blocks", "scratch", "int32", (limits.chunk + 1,))
        elif isinstance(block, FeedForward) and block.router:
            words = 3 * block.gate.weight.experts + 1 + limits.chunk * block.router.used
            yield Buffer("expert_groups", "scratch", "int32", (words,))


def _products(spec: ModelSpec, block: Block, limits: Limits) -> Iterator[tuple[str, int, int, bool]]:
    """The buffer, rows and columns that each matrix of a part may read, and whether as int8."""
    for matrix in () if isinstance(block, Tensor) else tensors_of(block):
        if not matrix.is_vector:
            rows = limits.logit_rows if isinstance(block, Head) else limits.chunk
            if matrix.columns == spec.hidden_size:
                yield "normed", rows, matrix.columns, matrix.weight_type.quantized
            if isinstance(block, Attention):
                rows *= matrix.experts  # one for each head
            elif isinstance(block, FeedForward) and block.router and matrix is block.down.weight:
                rows *= block.router.used
            yield "other", rows, matrix.columns, matrix.weight_type.quantized
