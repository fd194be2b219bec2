"""The GGUF settings that families have in common."""

from probes.errors import ModelError
from runtime.families.design import (
    MAX_EXPERTS,
    MAX_HEAD_SIZE,
    MAX_HEADS,
    MAX_LAYERS,
    Design,
    Experts,
    Shapes,
    periodic_windows,
)
from runtime.families.rope import rope_of_gguf
from runtime.families.settings import Settings


def gguf_design(
    settings: Settings,
    shapes: Shapes,
    *,
    interleaved: bool = False,
    theta: float = 10_000,
    truncate_yarn: bool = True,
    partial: bool = False,
    predictor: bool = False,
    head_size: int | None = None,
    kv_heads: int | None = None,
    feed_forward_size: int | None = None,
) -> Design:
    """`partial` allows a rotation of part of a head, and `predictor` a last block that is one.

    A family gives the sizes that its files state in some other way.
    """
    if "token_embd.weight" not in shapes:
        raise ModelError(f"{settings.label} lacks tensor token_embd.weight, so it is not a whole model")
    hidden_size, heads = (
        settings.count("embedding_length"),
        settings.count("attention.head_count", most=MAX_HEADS),
    )
    if not head_size:
        head_size = settings.count("attention.key_length", hidden_size // heads, most=MAX_HEAD_SIZE)
        settings.expect("attention.value_length", head_size)
    rotated = settings.count("rope.dimension_count", head_size, most=head_size) if partial else head_size
    predictors = settings.count("nextn_predict_layers", 0, least=0, most=1) if predictor else 0
    settings.expect("attention.causal", True)
    settings.expect("pooling_type", 0)
    settings.ignore("vocab_size")  # the embedding has the rows that count
    if not settings.raw("expert_count"):
        settings.expect("expert_used_count", 0)
    elif not any(name.endswith("ffn_gate_inp.weight") for name in shapes):
        raise settings.unsupported("expert_count", settings.raw("expert_count"))
    settings.ignore("expert_shared_feed_forward_length")  # a shared expert's tensors tell of it too
    theta = settings.number("rope.freq_base", theta)
    return Design(
        layers=settings.count("block_count", least=1 + predictors, most=MAX_LAYERS) - predictors,
        hidden_size=hidden_size,
        feed_forward_size=feed_forward_size
        or _first_count(settings, "feed_forward_length", "expert_feed_forward_length"),
        heads=heads,
        kv_heads=kv_heads or settings.count("attention.head_count_kv", heads),
        head_size=head_size,
        vocabulary=max(shapes["token_embd.weight"][0], 1),
        trained_context=settings.count("context_length"),
        norm_epsilon=settings.number("attention.layer_norm_rms_epsilon"),
        rope=rope_of_gguf(settings, rotated, theta, interleaved=interleaved, truncate=truncate_yarn),
        rope_divisors="rope_freqs.weight" in shapes,
        tied=True,
        biased=frozenset(name.split(".")[-2] for name in shapes if name.endswith(".bias")),
    )


def gguf_experts(settings: Settings) -> Experts:
    return Experts(
        count=settings.count("expert_count", most=MAX_EXPERTS),
        used=settings.count("expert_used_count"),
        size=_first_count(settings, "expert_feed_forward_length", "feed_forward_length"),
    )


def gguf_layer_counts(settings: Settings, key: str, layers: int) -> tuple[int, ...]:
    """A setting that is one number, or one for each layer."""
    if not isinstance(settings.raw(key), tuple):
        return (settings.count(key),) * layers
    if min(counts := settings.items(key, int, layers)) < 1:
        raise settings.unsupported(key, counts)
    return counts


def gguf_sliding_layers(settings: Settings, layers: int, period: int) -> tuple[bool, ...]:
    key = "attention.sliding_window_pattern"
    if isinstance(settings.raw(key), tuple):
        return settings.items(key, bool, layers)
    return periodic_windows(layers, settings.count(key, period))


def _first_count(settings: Settings, key: str, other_key: str) -> int:
    return settings.count(other_key if settings.has(other_key) and not settings.has(key) else key)
