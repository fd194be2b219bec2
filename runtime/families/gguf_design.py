"""The GGUF settings that families have in common."""

from probes.errors import ModelError
from runtime.families.design import (
    MAX_EXPERTS,
    MAX_HEAD_SIZE,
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
) -> Design:
    if "token_embd.weight" not in shapes:
        raise ModelError(f"{settings.label} lacks tensor token_embd.weight, so it is not a whole model")
    hidden_size, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    head_size = settings.count("attention.key_length", hidden_size // heads, most=MAX_HEAD_SIZE)
    settings.expect("attention.value_length", head_size)
    settings.expect("attention.causal", True)
    settings.expect("pooling_type", 0)
    settings.expect("expert_shared_feed_forward_length", 0)
    settings.ignore("vocab_size")  # the embedding has the rows that count
    if "blk.0.ffn_gate_inp.weight" not in shapes:
        settings.expect("expert_count", 0)
        settings.expect("expert_used_count", 0)
    theta = settings.number("rope.freq_base", theta)
    return Design(
        layers=settings.count("block_count", most=MAX_LAYERS),
        hidden_size=hidden_size,
        feed_forward_size=settings.count("feed_forward_length"),
        heads=heads,
        kv_heads=settings.count("attention.head_count_kv", heads),
        head_size=head_size,
        vocabulary=max(shapes["token_embd.weight"][0], 1),
        trained_context=settings.count("context_length"),
        norm_epsilon=settings.number("attention.layer_norm_rms_epsilon"),
        rope=rope_of_gguf(settings, head_size, theta, interleaved=interleaved, truncate=truncate_yarn),
        rope_divisors="rope_freqs.weight" in shapes,
        tied=True,
        biased=frozenset(name.split(".")[-2] for name in shapes if name.endswith(".bias")),
    )


def gguf_experts(settings: Settings) -> Experts:
    return Experts(
        count=settings.count("expert_count", most=MAX_EXPERTS),
        used=settings.count("expert_used_count"),
        size=settings.count("expert_feed_forward_length", settings.count("feed_forward_length")),
    )


def gguf_sliding_layers(settings: Settings, layers: int, period: int) -> tuple[bool, ...]:
    key = "attention.sliding_window_pattern"
    if isinstance(settings.raw(key), tuple):
        return settings.items(key, bool, layers)
    return periodic_windows(layers, settings.count(key, period))
