"""The rotation of queries and keys, with each kind of scaling folded into its frequencies."""

from math import ceil, floor, log, tau

from placement.spec import Rope
from probes.errors import ModelError
from runtime.families.settings import Settings


def rope_of_config(config: Settings, head_size: int, theta: float) -> Rope:
    """transformers 5 writes `rope_parameters`; older files have `rope_theta` and `rope_scaling`."""
    parameters = config.section("rope_scaling" if config.raw("rope_scaling") else "rope_parameters")
    return rope_of_parameters(parameters, config, head_size, config.number("rope_theta", theta))


def rope_of_parameters(parameters: Settings, config: Settings, head_size: int, theta: float) -> Rope:
    for settings in (config, parameters):
        settings.expect("partial_rotary_factor", 1)
    theta = parameters.number("rope_theta", theta)
    plain = plain_frequencies(config, head_size, theta)
    context = config.count("max_position_embeddings")
    original_key = "original_max_position_embeddings"
    original = config.count(original_key, parameters.count(original_key, context))
    magnitude = 1.0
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
            magnitude = parameters.number("attention_factor", _yarn_magnitude(factor))
        case _:
            raise parameters.unsupported("rope_type", kind)
    parameters.check_all_read()
    return Rope(frequencies, interleaved=False, magnitude=magnitude)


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
            magnitude *= settings.number("rope.scaling.yarn_attn_factor", _yarn_magnitude(factor))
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


def _yarn_magnitude(factor: float) -> float:
    return 1 + 0.1 * log(max(factor, 1))


def _slowed(plain: tuple[float, ...], factor: float, shares: list[float]) -> tuple[float, ...]:
    """Each frequency moved its share of the way to a `factor` times slower one."""
    return tuple(value * (1 - share + share / factor) for value, share in zip(plain, shares, strict=True))


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low or 1e-3), 0.0), 1.0)
