"""What a step asks of one part: bytes read, arithmetic, activations and operations."""

from dataclasses import dataclass

from placement.kv_types import KV_TYPES
from placement.rates import ATTENTION, Rates
from placement.spec import Attention, Block, FeedForward, Head, Tensor, tensors_of
from placement.weight_types import tile_count


@dataclass(frozen=True)
class Work:
    kernels: tuple[tuple[str, float, float], ...] = ()  # (a key of Rates.kernels, bytes read, flops)
    values: float = 0  # activations read or written
    operations: int = 0
    expert_tiles: float = 0

    def seconds(self, rates: Rates) -> float:
        kernels = sum(rates.kernels[name].seconds(size, flops) for name, size, flops in self.kernels)
        small_ns = self.values * rates.value_ns + self.expert_tiles * rates.expert_tile_ns
        return kernels + small_ns / 1e9 + self.operations * rates.operation_us / 1e6


def shape_of(block: Block) -> tuple[object, ...]:
    """Equal for blocks that take the same memory and time."""
    window = block.window if isinstance(block, Attention) else None
    used = block.router.used if isinstance(block, FeedForward) and block.router else None
    return type(block), window, used, *((tensor.type, tensor.shape) for tensor in tensors_of(block))


def work_of(block: Block, tokens: int, depth: float, kv_type: str) -> Work:
    """The work for `tokens` tokens of one sequence that follow `depth` cached ones."""
    if not tokens:
        return Work()
    match block:
        case Attention():
            weights = [linear.weight for linear in (block.query, block.key, block.value, block.output)]
            projections, attend = (
                (_product(weight, tokens) for weight in weights),
                attend_work(block, tokens, depth, kv_type),
            )
            values = tokens * sum(weight.rows + weight.columns for weight in weights)
            return Work((*projections, *attend.kernels), values + attend.values, 3 + attend.operations)
        case FeedForward():
            weights = [linear.weight for linear in (block.gate, block.up, block.down)]
            used = block.router.used if block.router else 1
            products = [_product(weight, tokens, used) for weight in weights]
            values = tokens * used * sum(weight.rows + weight.columns for weight in weights)
            if not block.router:
                return Work(tuple(products), values, 3)
            tiles = sum(_experts_read(weight, tokens, used) * tile_count(weight.rows) for weight in weights)
            return Work((*products, _product(block.router.scores.weight, tokens)), values, 5, tiles)
        case Head():
            weight = block.output.weight
            return Work((_product(weight, tokens),), tokens * (weight.rows + weight.columns), 3)
    return Work((), tokens * block.columns, 1)  # the embedding copies a row for each token


def attend_work(block: Attention, tokens: int, depth: float, kv_type: str) -> Work:
    """Attention without its projections: rotating and caching, attending, and gathering the heads."""
    seen = min(depth + (tokens + 1) / 2, block.window or float("inf"))  # by the average token
    flops = 4 * tokens * seen * block.heads * block.head_size
    read_bytes = kv_bytes(block, visible_tokens(block, tokens, depth), kv_type)
    values = 4 * tokens * (block.heads + block.kv_heads) * block.head_size
    return Work(((ATTENTION, read_bytes, flops),), values, 3)


def visible_tokens(attention: Attention, tokens: int, depth: float) -> float:
    """How many positions any token of the step attends to."""
    return tokens + (min(depth, attention.window - 1) if attention.window else depth)


def kv_bytes(attention: Attention, tokens: float, kv_type: str) -> float:
    return tokens * 2 * attention.kv_heads * KV_TYPES[kv_type].head_bytes(attention.head_size)


def _product(weight: Tensor, tokens: int, used: int = 1) -> tuple[str, float, float]:
    read_bytes = _experts_read(weight, tokens, used) / weight.experts * weight.packed_bytes
    return weight.type, read_bytes, 2 * tokens * used * weight.rows * weight.columns


def _experts_read(stack: Tensor, tokens: int, used: int) -> float:
    """Each token's `used` experts are taken to be chosen evenly and independently."""
    return stack.experts * (1 - (1 - used / stack.experts) ** tokens)
