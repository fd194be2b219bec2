"""Chooses the next token. The filters mean what they do in transformers, and apply in the same order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from probes.errors import ModelError, UsageError

_COLUMNS = 4096  # logits are searched as a table this wide, so that nothing is sorted in full


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.7  # 0 always takes the likeliest token
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # for every token of the prompt and of the answer so far
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, kind, least, most in (
            ("temperature", Real, 0, 100),
            ("top_k", Integral, 0, 2**31),
            ("top_p", Real, 0, 1),
            ("min_p", Real, 0, 1),
            ("repetition_penalty", Real, 0.01, 100),
            *([] if self.seed is None else [("seed", Integral, -(2**63), 2**64)]),
        ):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, kind) or not least <= float(value) <= most:  # type: ignore[arg-type]
                noun = "a whole number" if kind is Integral else "a number"
                raise UsageError(f"{name} must be {noun} from {least} to {most}, not {value!r:.64}")


class Sampler:
    """One request's random stream and history."""

    def __init__(self, settings: Sampling, prompt: Sequence[int]):
        self._settings = settings
        self._random = np.random.default_rng(None if settings.seed is None else int(settings.seed) % 2**64)
        self._seen = np.unique(np.array(prompt if settings.repetition_penalty != 1 else [], np.int64))

    def sample(self, logits: np.ndarray) -> int:
        """May change `logits`."""
        settings = self._settings
        if len(self._seen):
            seen, penalty = logits[self._seen], settings.repetition_penalty
            logits[self._seen] = np.where(seen < 0, seen * penalty, seen / penalty)
        token = int(logits.argmax())  # a NaN counts as the largest
        require_finite(logits[token])
        if settings.temperature > 1e-6:
            tokens, weights = self._candidates(logits, logits[token])
            index = self._draw(weights)
            token = index if tokens is None else int(tokens[index])
        if len(self._seen) and token not in self._seen:
            self._seen = np.append(self._seen, token)
        return token

    def _candidates(self, logits: np.ndarray, peak: float) -> tuple[np.ndarray | None, np.ndarray]:
        """The tokens that pass the filters (None for all), and their weights. The best has weight 1."""
        settings = self._settings

        def weigh(values: np.ndarray) -> np.ndarray:
            scaled = (values - peak) * np.float32(1 / settings.temperature)
            return np.exp(scaled, out=scaled)

        tokens = _best(logits, settings.top_k) if 0 < settings.top_k < len(logits) else None
        weights = weigh(logits if tokens is None else logits[tokens])
        if settings.top_p < 1:
            tokens, weights = _select(tokens, weights, _nucleus(weights, settings.top_p))
        if settings.min_p:
            tokens, weights = _select(tokens, weights, np.flatnonzero(weights >= settings.min_p))
        return tokens, weights

    def _draw(self, weights: np.ndarray) -> int:
        """An index in proportion to its weight: first a run of them, then one within it."""
        first = self._pick(np.add.reduceat(weights, np.arange(0, len(weights), _COLUMNS))) * _COLUMNS
        return first + self._pick(weights[first : first + _COLUMNS])

    def _pick(self, weights: np.ndarray) -> int:
        mass = np.cumsum(weights, dtype=np.float64)
        return int(np.searchsorted(mass, (1 - self._random.random()) * mass[-1]))


def require_finite(number: float) -> None:
    if not math.isfinite(number):
        raise ModelError("the model computed values that are not numbers; its file is probably damaged")


def _select(
    tokens: np.ndarray | None, weights: np.ndarray, kept: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    return kept if tokens is None else tokens[kept], weights[kept]


def _best(values: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` largest values, largest first."""
    rows = len(values) // _COLUMNS
    # The largest values of `count` columns are as many candidates, and so give a floor.
    bounds = (
        values[: rows * _COLUMNS].reshape(rows, -1).max(axis=0) if rows and count < _COLUMNS // 2 else values
    )
    above = np.flatnonzero(values >= np.partition(bounds, -count)[-count])
    return above[np.argsort(-values[above], kind="stable")[:count]]


def _nucleus(weights: np.ndarray, share: float) -> np.ndarray:
    """The indices of the fewest weights that hold `share` of the total."""
    wanted, count = share * float(weights.sum()), 256
    while True:
        best = _best(weights, min(count, len(weights)))
        mass = np.cumsum(weights[best], dtype=np.float64)
        if mass[-1] >= wanted or len(best) == len(weights):
            return best[: np.searchsorted(mass, wanted) + 1]
        count *= 7
