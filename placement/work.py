"""What a step asks of one part: bytes read, arithmetic, activations and operations."""

from dataclasses import dataclass

from placement.kv_types import KV_TYPES
from placement.products import Product, products_of
from placement.rates import ATTENTION, Rates
from placement.spec import Attention, Block, DeltaRule, FeedForward, Head, Tensor, tensors_of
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
    if isinstance(block, Tensor):
        return Work((), tokens * block.columns, 1)  # the embedding copies a row for each token
    products = list(products_of(block))
    kernels = tuple(_product(product, tokens) for product in products)
    values = tokens * sum(it.matrices * (it.weight.rows + it.weight.columns) for it in products)
    match block:
        case Attention():
            mixing = attend_work(block, tokens, depth, kv_type)
            extras = (block.gate, block.post_norm, block.value_norm)
            operations = (7 if block.latent else 3) + _present(*extras)
        case DeltaRule():
            mixing, operations = _recur_work(block, tokens), 5
        case FeedForward():
            routed = (block.gate, block.up, block.down) if block.router else ()
            used = block.router.used if block.router else 1
            tiles = sum(_matrices_read(it.weight, tokens, used) * tile_count(it.weight.rows) for it in routed)
            operations = (5 if block.router else 3) + _present(block.post_norm, block.stream_scale)
            operations += 3 * _present(block.shared) + 7 * _present(block.layer_embedding)
            return Work(kernels, values, operations, tiles)
        case Head():
            return Work(kernels, values + tokens * block.output.weight.rows * _present(block.logit_cap), 3)
    return Work((*kernels, *mixing.kernels), values + mixing.values, operations + mixing.operations)


def attend_work(block: Attention, tokens: int, depth: float, kv_type: str) -> Work:
    """Attention without its projections: rotating and caching, attending, and gathering the heads."""
    seen = min(depth + (tokens + 1) / 2, block.window or float("inf"))  # by the average token
    key_size = block.head_size + (block.value_size if block.latent else 0)
    flops = 2 * tokens * seen * block.heads * (key_size + block.value_size)
    read_bytes = kv_bytes(block, visible_tokens(block, tokens, depth), kv_type)
    values = 2 * tokens * (block.heads + block.kv_heads) * (key_size + block.value_size)
    return Work(((ATTENTION, read_bytes, flops),), values, 3)


def visible_tokens(attention: Attention, tokens: int, depth: float) -> float:
    """How many positions any token of the step attends to."""
    return tokens + (min(depth, attention.window - 1) if attention.window else depth)


def kv_bytes(attention: Attention, tokens: float, kv_type: str) -> float:
    sizes = attention.head_size, attention.value_size
    return tokens * attention.kv_heads * sum(map(KV_TYPES[kv_type].head_bytes, sizes))


def _recur_work(rule: DeltaRule, tokens: int) -> Work:
    """Float arithmetic like attention's. The state is read and written once a step, whatever the depth."""
    flops = tokens * (7 * rule.heads * rule.key_size * rule.value_size + 2 * rule.convolution.elements)
    values = tokens * (2 * rule.channels + 4 * rule.heads * rule.value_size)
    return Work(((ATTENTION, 2 * 4 * rule.state_floats, flops),), values, 2)


def _present(*optional: object) -> int:
    return sum(it is not None for it in optional)


def _product(product: Product, tokens: int) -> tuple[str, float, float]:
    weight, used = product.weight, product.matrices
    read_bytes = _matrices_read(weight, tokens, used) / weight.experts * weight.packed_bytes
    return weight.type, read_bytes, 2 * tokens * used * weight.rows * weight.columns


def _matrices_read(stack: Tensor, tokens: int, used: int) -> float:
    """Each token's `used` experts are taken to be chosen evenly and independently."""
    return stack.experts * (1 - (1 - used / stack.experts) ** tokens)
