"""Chooses the next token. The filters mean what they do in transformers, and apply in the same order."""

import math
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NamedTuple, Protocol

import numpy as np

from probes.errors import ModelError, UsageError

_COLUMNS = 4096  # logits are searched as a table this wide, so that nothing is sorted in full
_LANES = 1024  # of a draw; few likely tokens share one


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.7  # 0 always takes the likeliest token
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # for tokens of the prompt and of the answer so far
    repetition_window: int = 0  # it looks back this many tokens; 0 is all
    presence_penalty: float = 0.0  # taken from the logit of a token that the answer holds
    frequency_penalty: float = 0.0  # likewise, once for each time
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, kind, least, most in (
            ("temperature", Real, 0, 100),
            ("top_k", Integral, 0, 2**31),
            ("top_p", Real, 0, 1),
            ("min_p", Real, 0, 1),
            ("repetition_penalty", Real, 0.01, 100),
            ("repetition_window", Integral, 0, 2**31),
            ("presence_penalty", Real, -2, 2),
            ("frequency_penalty", Real, -2, 2),
            *([] if self.seed is None else [("seed", Integral, -(2**63), 2**64)]),
        ):
            require_number(name, getattr(self, name), kind, least, most)
        if not isinstance(self.logit_bias, Mapping):
            raise UsageError("logit_bias must be a dict from token ids to numbers")
        for token, bias in self.logit_bias.items():
            require_number("each key of logit_bias", token, Integral, 0, 2**31)
            require_number("each value of logit_bias", bias, Real, -100, 100)


class Constraint(Protocol):
    """Which tokens may come next in one answer."""

    def restart(self) -> None: ...

    def advance(self, tokens: Sequence[int]) -> None: ...

    def allowed(self) -> np.ndarray:
        """bool [vocabulary]"""


class Logprobs(NamedTuple):
    """The model's own log-probabilities at one position, before penalties, grammar and temperature."""

    logprob: float  # of the token that stands there
    top: tuple[tuple[int, float], ...]  # the likeliest tokens, best first


class Sampler:
    """A choice depends on the seed, the logits and the tokens so far, so making it again changes nothing."""

    def __init__(self, settings: Sampling, prompt_tokens: int, constraint: Constraint | None = None):
        self._settings, self._prompt_tokens, self._constraint = settings, prompt_tokens, constraint
        self._seed = secrets.randbits(64) if settings.seed is None else int(settings.seed) % 2**64
        self._biased = np.fromiter(settings.logit_bias, np.int64)
        self._biases = np.fromiter(settings.logit_bias.values(), np.float32)
        self._seen: set[int] = set()  # in the prompt or the answer
        self._counts: Counter[int] = Counter()  # in the answer
        self._known: int | None = None  # the tokens that this history covers

    def sample(self, logits: np.ndarray, tokens: Sequence[int]) -> int:
        """The token after `tokens`, which only ever grow. May change `logits`."""
        self._catch_up(tokens)
        self._adjust(logits, tokens)
        if self._constraint:
            np.putmask(logits, ~self._constraint.allowed(), -np.inf)
        best = int(logits.argmax())  # a NaN counts as the largest
        require_finite(logits[best])
        return best if self.is_greedy else self._filter_and_draw(logits, logits[best], len(tokens))[0]

    def guess(self, logits: np.ndarray, tokens: Sequence[int], ahead: int) -> tuple[int, float]:
        """What `sample` will choose `ahead` tokens after `tokens`, going by a drafter's logits.

        It draws with the same random numbers. Also returns how clearly that token won, from 0 to 1.
        """
        self._adjust(logits, tokens)
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            return best, 0.0
        if self.is_greedy:
            return best, 1 / float(np.exp(logits[logits > logits[best] - 8] - logits[best]).sum())
        return self._filter_and_draw(logits, logits[best], len(tokens) + ahead)

    @property
    def is_greedy(self) -> bool:
        return self._settings.temperature <= 1e-6

    def _catch_up(self, tokens: Sequence[int]) -> None:
        known, self._known = self._known, None  # if interrupted, the next call starts over
        if known is None:
            known = self._prompt_tokens
            self._seen, self._counts = set(tokens[:known]), Counter()
            if self._constraint:
                self._constraint.restart()
        self._seen.update(new := tokens[known:])
        self._counts.update(new)
        if self._constraint:
            self._constraint.advance(new)
        self._known = len(tokens)

    def _adjust(self, logits: np.ndarray, tokens: Sequence[int]) -> None:
        settings = self._settings
        logits[self._biased] += self._biases
        if (penalty := settings.repetition_penalty) != 1:
            window = settings.repetition_window
            seen = np.fromiter(tokens[-window:] if window else self._seen, np.int64)
            values = logits[seen]
            logits[seen] = np.where(values < 0, values * penalty, values / penalty)
        if settings.presence_penalty or settings.frequency_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            penalties = settings.presence_penalty + settings.frequency_penalty * counts
            logits[np.fromiter(self._counts, np.int64)] -= penalties

    def _filter_and_draw(self, logits: np.ndarray, peak: float, position: int) -> tuple[int, float]:
        settings, random = self._settings, np.random.default_rng([self._seed, position - self._prompt_tokens])
        tokens = _best(logits, settings.top_k) if 0 < settings.top_k < len(logits) else None
        weights = logits if tokens is None else logits[tokens]
        weights -= peak
        weights *= np.float32(1 / settings.temperature)
        np.exp(weights, out=weights)  # the best has weight 1
        nucleus_mass = settings.top_p * float(weights.sum()) if settings.top_p < 1 else math.inf
        if settings.min_p:
            weights *= weights >= settings.min_p
        index, lead = _draw(weights, tokens, random)
        # Nothing is sorted: a token is in the nucleus if the likelier ones do not fill it. If they do, they
        # hold all of it, and a draw among them is still in proportion. The best token is always kept.
        while settings.top_p < 1 and weights[index] < 1:
            weights *= weights > weights[index]
            if weights.sum() < nucleus_mass:
                break
            index, lead = _draw(weights, tokens, random)
        return index if tokens is None else int(tokens[index]), lead


def logprobs_at(logits: np.ndarray, token: int, top: int) -> Logprobs:
    require_finite(peak := float(logits.max()))
    shifted = logits - peak
    total = peak + math.log(np.exp(shifted, out=shifted).sum())
    best = _best(logits, min(top, len(logits))).tolist() if top else []
    return Logprobs(float(logits[token]) - total, tuple((each, float(logits[each]) - total) for each in best))


def require_number(name: str, value: Any, kind: Any, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most:
        noun = "a whole number" if kind is Integral else "a number"
        raise UsageError(f"{name} must be {noun} from {least} to {most}, not {value!r:.64}")


def require_finite(number: float) -> None:
    if not math.isfinite(number):
        raise ModelError("the model computed values that are not numbers; its file is probably damaged")


def _draw(weights: np.ndarray, tokens: np.ndarray | None, random: np.random.Generator) -> tuple[int, float]:
    """An index in proportion to its weight, and its share of the scores. `tokens` are the weights' ids.

    The highest weight over an exponential number wins, first among lanes of tokens and then within one. The
    numbers belong to token ids, so two models that draw with the same ones agree almost as often as any
    scheme could make them; with a cumulative sum, one difference would shift every later token.
    """
    lane_noise = random.standard_exponential(_LANES)
    if tokens is None:
        whole = len(weights) // _LANES * _LANES
        lanes = weights[:whole].reshape(-1, _LANES).sum(axis=0)
        lanes[: len(weights) - whole] += weights[whole:]
    else:
        lanes = np.bincount(tokens % _LANES, weights, _LANES)
    scores = lanes / lane_noise
    lane = int(scores.argmax())
    members = (
        np.arange(lane, len(weights), _LANES) if tokens is None else np.flatnonzero(tokens % _LANES == lane)
    )
    rows = (members if tokens is None else tokens[members]) // _LANES
    row_noise = random.standard_exponential(max(_LANES, int(rows.max()) + 1))[rows]
    return int(members[(weights[members] / row_noise).argmax()]), float(scores[lane] / scores.sum())


def _best(values: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` largest values, largest first. Those at minus infinity are left out."""
    rows = len(values) // _COLUMNS
    # The largest values of `count` columns are as many candidates, and so give a floor.
    bounds = (
        values[: rows * _COLUMNS].reshape(rows, -1).max(axis=0) if rows and count < _COLUMNS // 2 else values
    )
    above = np.flatnonzero(values >= max(np.partition(bounds, -count)[-count], np.finfo(values.dtype).min))
    return above[np.argsort(-values[above], kind="stable")[:count]]
