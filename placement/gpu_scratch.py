"""The working memory of a GPU: for its kernels and driver, and for helping with parts that live in RAM."""

from collections.abc import Iterable, Iterator

from placement import triton_scratch
from placement.plan import PAGE_TOKENS, Buffer, Limits
from placement.spec import (
    EMBEDDING,
    Attention,
    Block,
    DeltaRule,
    FeedForward,
    Mixer,
    ModelSpec,
    Tensor,
    tensors_of,
)

STAGING = ("staging.0", "staging.1")
STAGED_KV = "staged_kv"  # or recurrent state
DRIVER_BYTES = 512 << 20  # the context, compiled kernels, graphs and cuBLAS's workspace
LARGEST_TEMPORARY_BYTES = 64 << 20
PEAK_BYTES_PER_WEIGHT = 8  # of a weight that plain torch expands: the float, and what is alive beside it
# Importing torch and Triton takes 291 MiB of RAM that cannot be reclaimed; the rest is for the driver.
HOST_LIBRARIES = Buffer("gpu_libraries", "overhead", "uint8", (512 << 20,))


def buffers(spec: ModelSpec, blocks: list[Block], limits: Limits) -> Iterator[Buffer]:
    yield Buffer("driver", "overhead", "uint8", (DRIVER_BYTES,))
    yield Buffer("temporary", "temporary", "uint8", (temporary_bytes(spec),))
    yield from triton_scratch.buffers(spec, blocks, limits)


def offload_buffers(
    spec: ModelSpec, device: str, cpu_blocks: Iterable[Block], limits: Limits
) -> Iterator[Buffer]:
    """What `device` needs to stream the CPU's parts and to cache their experts.

    Names repeat, here and among the device's other scratch; the largest buffer of a name serves all.
    """
    from placement.memory import activation_buffers, kv_buffer, state_buffer, weight_buffer  # it imports this

    layers = [block for block in cpu_blocks if isinstance(block, Mixer | FeedForward)]
    helped: list[Block] = []
    streamed = [block for block in layers if block is not spec.layers[-1].feed_forward]  # which sees few rows
    if streamed and limits.stream_from and device == limits.stream_device:
        helped += streamed
        loads = (load for block in streamed for load in _indivisible_loads(block))
        staging_bytes = max(sum(weight_buffer(tensor).aligned_bytes for tensor in load) for load in loads)
        yield from (Buffer(name, "scratch", "uint8", (staging_bytes,)) for name in STAGING)
        for block in streamed:
            if isinstance(block, Attention):
                yield Buffer(STAGED_KV, "scratch", "uint8", (kv_buffer(EMBEDDING, block, limits).size_bytes,))
            elif isinstance(block, DeltaRule):
                yield Buffer(
                    STAGED_KV, "scratch", "uint8", (state_buffer(EMBEDDING, block, limits).size_bytes,)
                )
    if device == limits.expert_cache_device:
        mixtures = [block for block in layers if isinstance(block, FeedForward) and block.router]
        for block, slots in zip(mixtures, _slot_counts(mixtures, limits.expert_cache_bytes), strict=True):
            if slots:
                helped.append(block)
                for tensor, size_bytes in slot_contents(block).items():
                    yield Buffer(slots_name(tensor), "scratch", "uint8", (slots * size_bytes,))
    for helped_block in helped:
        yield from activation_buffers(spec, helped_block, limits)
    if helped:
        yield from buffers(spec, helped, limits)


def expert_stacks(block: FeedForward) -> tuple[Tensor, ...]:
    return block.gate.weight, block.up.weight, block.down.weight


def expert_bytes(stack: Tensor) -> int:
    return stack.packed_bytes // stack.experts


def slot_contents(block: FeedForward) -> dict[Tensor, int]:
    """The weights and biases of which a slot of the expert cache holds one expert's bytes."""
    tensors = tensors_of((block.gate, block.up, block.down))
    return {tensor: tensor.packed_bytes // block.gate.weight.experts for tensor in tensors}


def slots_name(tensor: Tensor) -> str:
    return f"slots.{tensor.name}"


def _slot_counts(mixtures: list[FeedForward], cache_bytes: int) -> list[int]:
    """Share the cache evenly; what is left over gives the first layers one more slot."""
    sizes = [sum(slot_contents(block).values()) for block in mixtures]
    even, spare_bytes = divmod(cache_bytes, sum(sizes) or 1)
    counts = []
    for block, size_bytes in zip(mixtures, sizes, strict=True):
        spare_bytes -= size_bytes
        counts.append(min(even + (spare_bytes >= 0), block.gate.weight.experts))
    return counts


def _indivisible_loads(block: Mixer | FeedForward) -> list[list[Tensor]]:
    """Groups of weights such that no operation reads from two. A staging buffer holds the largest."""
    last = list(tensors_of(block.down if isinstance(block, FeedForward) else block.output))
    return [[tensor for tensor in tensors_of(block) if tensor not in last], last]


def temporary_bytes(spec: ModelSpec) -> int:
    """Room for the slices in which the plain torch kernels work: never less than one tile or one page."""
    layer, attention = spec.layers[-1], spec.attentions[-1]
    down = layer.feed_forward.down.weight
    widths = (
        spec.hidden_size,
        attention.heads * attention.value_size,
        *(it.attention.output.weight.columns for it in (spec.layers[0], layer)),
        *(it.feed_forward.down.weight.columns for it in (spec.layers[0], layer)),
    )
    wanted_bytes = (
        down.rows * down.columns * min(down.experts, 2 * PEAK_BYTES_PER_WEIGHT)
    )  # an expert in one slice
    return max(32 * PAGE_TOKENS * max(widths), min(wanted_bytes, LARGEST_TEMPORARY_BYTES))
