"""The rotation of queries and keys, with each kind of scaling folded into its frequencies."""

from dataclasses import replace
from math import ceil, floor, log, sqrt, tau

from placement.spec import Rope
from probes.errors import ModelError
from runtime.families.settings import Settings


def rope_parameters(config: Settings) -> Settings:
    """transformers 5 writes `rope_parameters`; older files have `rope_theta` and `rope_scaling`."""
    return config.section("rope_scaling" if config.raw("rope_scaling") else "rope_parameters")


def rope_of_config(
    config: Settings, head_size: int, theta: float, rotated_share: float | None = None
) -> Rope:
    """A family that can rotate part of a head gives its default `rotated_share`."""
    parameters, key = rope_parameters(config), "partial_rotary_factor"
    if rotated_share is None:
        config.expect(key, 1)
        parameters.expect(key, 1)
    else:
        head_size = int(head_size * min(parameters.number(key, config.number(key, rotated_share)), 1))
        parameters.ignore("mrope_section", "mrope_interleaved")
    return rope_of_parameters(parameters, config, head_size, config.number("rope_theta", theta))


def rope_of_parameters(parameters: Settings, config: Settings, head_size: int, theta: float) -> Rope:
    theta = parameters.number("rope_theta", theta)
    plain = plain_frequencies(config, head_size, theta)
    context = config.count("max_position_embeddings")
    original_key = "original_max_position_embeddings"
    original = config.count(original_key, parameters.count(original_key, context))
    magnitude, long = 1.0, None
    match kind := parameters.text("rope_type", parameters.text("type", "default")):
        case "default":
            parameters.ignore("factor")
            frequencies = plain
        case "linear":
            frequencies = _slowed(plain, parameters.number("factor"), [1.0] * len(plain))
        case "llama3":
            low, high = parameters.number("low_freq_factor"), parameters.number("high_freq_factor")
            shares = [1 - _ramp(original * frequency / tau, low, high) for frequency in plain]
            frequencies = _slowed(plain, parameters.number("factor"), shares)
        case "yarn":
            parameters.ignore("finetuned")
            factor = parameters.number("factor", context / original)
            turns = parameters.number("beta_fast", 32), parameters.number("beta_slow", 1)
            frequencies = _yarn(plain, theta, factor, original, turns, parameters.flag("truncate", True))
            magnitude = yarn_magnitude(factor)
            if parameters.raw("mscale_all_dim") and parameters.raw("mscale"):
                own, common = (
                    yarn_magnitude(factor, parameters.number(it)) for it in ("mscale", "mscale_all_dim")
                )
                magnitude = own / common
            magnitude = parameters.number("attention_factor", magnitude)
        case "longrope" | "su":
            stretch = log(max(parameters.number("factor", context / original), 1)) / log(max(original, 2))
            magnitude = parameters.number("attention_factor", sqrt(1 + stretch))
            frequencies, long = (_divided(plain, parameters, key) for key in ("short_factor", "long_factor"))
        case "proportional":
            pairs = int(parameters.number("partial_rotary_factor", 1) * len(plain))
            factor = parameters.number("factor", 1)
            frequencies = tuple(value / factor if pair < pairs else 0.0 for pair, value in enumerate(plain))
        case _:
            raise parameters.unsupported("rope_type", kind)
    parameters.check_all_read()
    rope = Rope(frequencies, interleaved=False, magnitude=magnitude)
    return replace(rope, long=(original, replace(rope, frequencies=long))) if long else rope


def rope_of_gguf(
    settings: Settings, head_size: int, theta: float, *, interleaved: bool, truncate: bool
) -> Rope:
    """`truncate` is the family's YaRN convention, for files that do not state it."""
    settings.expect("rope.dimension_count", head_size)
    settings.ignore("rope.scaling.finetuned")
    plain = plain_frequencies(settings, head_size, theta)
    factor_key = "rope.scaling.factor" if settings.has("rope.scaling.factor") else "rope.scale_linear"
    factor = settings.number(factor_key) if settings.raw(factor_key) else 1.0  # 0 means none
    original = settings.count("rope.scaling.original_context_length", 0, least=0)
    magnitude = settings.number("rope.scaling.attn_factor", 1)
    match kind := settings.text("rope.scaling.type", "linear"):
        case "none":
            frequencies = plain
        case "linear":
            frequencies = _slowed(plain, factor, [1.0] * len(plain))
        case "yarn":
            fast = settings.number("rope.scaling.yarn_beta_fast", 32)
            slow = settings.number("rope.scaling.yarn_beta_slow", 1)
            original = original or settings.count("context_length")
            truncate = settings.flag("rope.scaling.yarn_truncate", truncate)
            frequencies = _yarn(plain, theta, factor, original, (fast, slow), truncate)
            magnitude *= settings.number("rope.scaling.yarn_attn_factor", yarn_magnitude(factor))
        case _:
            raise settings.unsupported("rope.scaling.type", kind)
    return Rope(frequencies, interleaved, magnitude=magnitude)


def plain_frequencies(settings: Settings, head_size: int, theta: float) -> tuple[float, ...]:
    if head_size < 2 or head_size % 2 or theta <= 1:
        raise ModelError(f"{settings.label}: heads of {head_size} values cannot be rotated with base {theta}")
    return tuple(theta ** (-index / head_size) for index in range(0, head_size, 2))


def _yarn(
    plain: tuple[float, ...],
    theta: float,
    factor: float,
    context: int,
    turns: tuple[float, float],
    truncate: bool,
) -> tuple[float, ...]:
    """Pairs that turn more than turns[0] times in `context` stay; those under turns[1] are slowed in full."""
    first, last = (len(plain) * log(context / (count * tau)) / log(theta) for count in turns)
    if truncate:
        first, last = floor(first), ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    return _slowed(plain, factor, [_ramp(pair, first, last) for pair in range(len(plain))])


def yarn_magnitude(factor: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * log(max(factor, 1))


def _divided(plain: tuple[float, ...], parameters: Settings, key: str) -> tuple[float, ...]:
    divisors = parameters.raw(key)
    if not (isinstance(divisors, list) and len(divisors) == len(plain)):
        raise parameters.unsupported(key, divisors)
    checked = (parameters.with_values({key: divisor}).number(key) for divisor in divisors)
    return tuple(value / divisor for value, divisor in zip(plain, checked, strict=True))


def _slowed(plain: tuple[float, ...], factor: float, shares: list[float]) -> tuple[float, ...]:
    """Each frequency moved its share of the way to a `factor` times slower one."""
    return tuple(value * (1 - share + share / factor) for value, share in zip(plain, shares, strict=True))


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low or 1e-3), 0.0), 1.0)
