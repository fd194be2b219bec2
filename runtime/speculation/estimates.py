"""What speculation learns as it runs: how often each kind of guess is right, and what steps cost."""

import math
from collections.abc import Sequence

import numpy as np

_FIRST_WEIGHT = 6  # an assumption counts as this many observations
_MEMORY = 40  # observations
_LOOKAHEAD = 4  # kernels work on tiles of tokens, so the cost of a step rises in stairs
# Standard deviations of logarithms: of the prediction's shape, of the change between steps, and of a timing.
_SLOPE_DOUBT, _STAIR_DOUBT, _MOOD, _NOISE = 0.2, 0.15, 0.02, 0.06
_FADING = 0.001  # of the learned shape, at each step
_STALL_DEVIATIONS = 2.5  # a step that is slower by more was held up by something else


class Average:
    """Starts from an assumption, and follows recent observations."""

    def __init__(self, assumed: float):
        self.value, self._weight = assumed, _FIRST_WEIGHT

    def add(self, observed: float) -> None:
        self._weight = min(self._weight + 1, _MEMORY)
        self.value += (observed - self.value) / self._weight


class StepCosts:
    """Seconds of a step by its number of tokens: the prediction, corrected by a Kalman filter on logarithms.

    Depth and the machine's mood move all sizes together and fast. How sizes compare moves slowly, and what is
    learned of one size carries over to its neighbours.
    """

    def __init__(self, predicted_seconds: Sequence[float]):
        """For steps of 1, 2, ... tokens."""
        self._predicted = np.log(predicted_seconds)
        sizes = np.log(np.arange(1, len(predicted_seconds) + 1))
        shape = _SLOPE_DOUBT**2 * np.outer(sizes, sizes) + _STAIR_DOUBT**2 * np.minimum.outer(sizes, sizes)
        self._errors, self._covariance = np.zeros(len(sizes)), 1 + shape
        self._drift = _MOOD**2 + 2 * _FADING * shape
        self._seconds = [0.0, *predicted_seconds]
        self._tried: set[int] = set()
        self.timed: set[int] = set()  # sizes

    @property
    def most_tokens(self) -> int:
        return len(self._predicted)

    def seconds(self, tokens: int) -> float:
        return self._seconds[tokens]

    def price(self, tokens: int) -> float:
        """Of a further token in a step that has this many."""
        more = self._seconds[tokens + 1 : tokens + 1 + _LOOKAHEAD]
        slopes = ((seconds - self._seconds[tokens]) / count for count, seconds in enumerate(more, 1))
        return min(slopes, default=math.inf)

    def record(self, tokens: int, seconds: float) -> None:
        if (padded := (tokens - 1).bit_length()) not in self._tried:
            self._tried.add(padded)  # a GPU has just compiled kernels and captured a graph
            return
        self.timed.add(tokens)
        errors, index = self._errors, tokens - 1
        errors -= _FADING * (errors - errors[0])  # so that a size that once looked dear is tried again
        self._covariance += self._drift
        column = self._covariance[index].copy()
        variance = column[index] + _NOISE**2
        surprise = math.log(max(seconds, 1e-9)) - self._predicted[index] - errors[index]
        errors += column / variance * min(surprise, _STALL_DEVIATIONS * math.sqrt(variance))
        self._covariance -= np.outer(column, column / variance)
        rising = np.minimum.accumulate((self._predicted + errors)[::-1])[::-1]
        self._seconds[1:] = np.exp(rising).tolist()
