"""Decides what to guess. A guess is made if the time that it is expected to save is more than it costs.

Its chance is that of its own kind, as counted lately, times those of the guesses before it. Its cost is what
one more token adds to the step, as timed lately. When many requests run, tokens are cheap to make and dear
to add, so guessing stops by itself.
"""

import time
from bisect import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate

from placement.extras import Times
from runtime.requests import Completion, Request
from runtime.speculation.drafter import Drafter
from runtime.speculation.estimates import Average, StepCosts
from runtime.speculation.lookup import FIRST_ODDS, Lookup, Match
from runtime.step import Span

CONFIDENCES = (0.2, 0.35, 0.5, 0.7, 0.9)  # a drafter's guesses are counted in the classes between these
FIRST_DRAFT_ODDS = (0.25, 0.4, 0.5, 0.65, 0.8, 0.95)
FIRST_MEAN_ODDS = 0.65
SURE_MATCH = 0.75  # a match this likely is taken without asking the drafter
HORIZON_TOKENS = 256  # an answer is taken to last this much longer
SHORT_BACKLOG = 4  # tokens that a drafter reads in about the time of one
TRIAL_SHARE = 0.01  # of the time goes to asking a drafter that has not been paying, in case it now does


class _Odds:
    """For greedy or for sampled answers."""

    def __init__(self) -> None:
        self.matches = [Average(odds) for odds in FIRST_ODDS]
        self.drafts = [Average(odds) for odds in FIRST_DRAFT_ODDS]
        self.seconded = [Average((1 + odds) / 2) for odds in FIRST_DRAFT_ODDS]  # lookup guessed the same
        self.any_draft = Average(FIRST_MEAN_ODDS)


@dataclass(eq=False)
class _Chain:
    """One request's guesses in one round."""

    request: Completion
    odds: _Odds
    start: int  # the position of the first guess
    room: int
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that each guess and all before it are right
    bets: list[tuple[int, int, Average]] = field(default_factory=list)  # index, token and whom to tell
    match: Match | None = None  # for the next position

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    @property
    def match_odds(self) -> float:
        return self.odds.matches[self.match.grade].value if self.match else 0.0

    def bet(self, token: int, *kinds: Average) -> None:
        self.bets += [(len(self.tokens), token, kind) for kind in kinds]

    def add(self, token: int, odds: float) -> None:
        self.chances.append(self.chance * odds)
        self.tokens.append(token)


class Speculator:
    def __init__(
        self,
        predicted: Times,
        most_tokens: int,
        drafter: Drafter | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ):
        self._costs, self._most_tokens = StepCosts(predicted.steps), most_tokens
        self._drafter, self._clock = drafter, clock
        self._draft_step, self._draft_token = Average(predicted.guess), Average(predicted.draft_token)
        self._odds = {greedy: _Odds() for greedy in (True, False)}
        self._lookups: dict[Request, Lookup] = {}
        self._chains: list[_Chain] = []
        # Of recent rounds: tokens for each request, and time in plain steps.
        self._round_tokens, self._round_steps = Average(1.0), Average(1.0)
        self._drafting_seconds = self._trial_seconds = 0.0
        self._must_reset = False

    def prompt_outputs(self, request: Request) -> int:
        """Of the prompt's last tokens, how many have to pass through the whole model."""
        if self._drafter and isinstance(request, Completion) and request.speculates:
            return min(self._drafter.prompt_outputs, request.remaining)
        return 0

    def prepare(self, request: Completion, batch: int) -> None:
        """With the last step of its prompt, let the drafter read it too."""
        self._reset_if_due()
        if request.speculates:
            self._enlist(request, batch)

    def propose(self, rooms: Mapping[Completion, int]) -> dict[Request, list[int]]:
        """Guesses for a step that has a token of each of these requests, at most so many for each."""
        self._reset_if_due()
        start, batch, self._drafting_seconds = self._clock(), len(rooms), 0.0
        if (most_tokens := min(self._most_tokens, self._costs.most_tokens - batch)) <= 0:
            return {}
        self._chains = [
            _Chain(request, self._odds[request.sampler.is_greedy], len(request.tokens), room)
            for request, room in rooms.items()
        ]
        if batch not in self._costs.timed:  # guessing is judged against a step without
            return {}
        growing = [chain for chain in self._chains if chain.room and chain.request.speculates]
        drafted = {chain for chain in growing if self._enlist(chain.request, batch)}
        reading_seconds = self._clock() - start
        speedup = max(1.0, self._round_tokens.value / self._round_steps.value)
        worth = self._costs.seconds(batch) / batch / speedup  # what a token takes, and so a right guess saves
        while growing and (count := sum(len(chain.tokens) for chain in self._chains)) < most_tokens:
            growing = self._grow(growing, drafted, worth, self._costs.price(batch + count))
        self._drafting_seconds = self._clock() - start - reading_seconds
        return self._best_guesses(worth, most_tokens)

    def record(self, batch: Mapping[Request, Span], seconds: float) -> None:
        """After every step, once its requests have their tokens."""
        chains, self._chains = self._chains, []
        if self._must_reset:
            return
        if self._drafter:
            self._drafter.settle(batch)
        if not chains:
            return
        self._costs.record(sum(len(span.tokens) for span in batch.values()), seconds)
        self._trial_seconds += TRIAL_SHARE * seconds
        for chain in chains:  # a guess that was not worth a place in the step may still be judged
            made = chain.request.tokens[chain.start :]
            right = chain.request.confirms(chain.start, chain.tokens)
            for index, token, kind in chain.bets:
                if index <= right and index < len(made):
                    kind.add(token == made[index])
        self._round_tokens.add(sum(len(chain.request.tokens) - chain.start for chain in chains) / len(chains))
        self._round_steps.add(
            min(seconds + self._drafting_seconds, 4 * seconds) / self._costs.seconds(len(chains))
        )

    def drop(self, request: Request) -> None:
        self._lookups.pop(request, None)
        if self._drafter and not self._must_reset:
            self._drafter.drop(request)

    def reset(self) -> None:
        """From any thread, and after an interrupted step: the drafter starts afresh with the next one."""
        self._must_reset = True

    def close(self) -> None:
        if self._drafter:
            self._drafter.close()

    def _reset_if_due(self) -> None:
        if self._must_reset and self._drafter:
            self._drafter.reset()
        self._must_reset, self._chains = False, []

    def _enlist(self, request: Completion, batch: int) -> bool:
        """Bring the drafter up to date with a request, if the rest of the answer will repay that."""
        if not self._drafter or batch > self._drafter.sequences:
            return False
        odds, backlog = self._odds[request.sampler.is_greedy].any_draft.value, self._drafter.backlog(request)
        saving = odds * self._costs.seconds(batch) / batch - self._costs.price(batch)
        saving -= self._draft_step.value / batch + self._draft_token.value * (batch > 1)
        reading_seconds = max(backlog - 2, 0) * self._draft_token.value
        pays = saving * min(request.remaining - 1, HORIZON_TOKENS) / (1 + odds) > reading_seconds
        if not pays and (saving > 0 or self._trial_seconds < reading_seconds + self._draft_step.value):
            return False
        start = self._clock()
        self._drafter.catch_up(request)
        if (read := backlog - self._drafter.backlog(request)) > SHORT_BACKLOG:
            self._draft_token.add((seconds := self._clock() - start) / read)
            self._trial_seconds -= 0 if pays else seconds
        return True

    def _grow(self, chains: list[_Chain], drafted: set[_Chain], worth: float, price: float) -> list[_Chain]:
        """Try to add a guess to each. Returns those that may take another."""
        length = len(chains[0].tokens)
        for chain in chains:
            if chain.request not in self._lookups:
                self._lookups[chain.request] = Lookup(chain.request.tokens)
            chain.match = self._lookups[chain.request].match(chain.tokens)
            if chain.match:
                chain.bet(chain.match.token, chain.odds.matches[chain.match.grade])
        if drafter := self._drafter:
            asking = [
                chain
                for chain in chains
                if chain in drafted
                and chain.match_odds < max(SURE_MATCH, chain.odds.any_draft.value)
                and drafter.can_follow(chain.request, chain.tokens)
            ]
            savings = (each.chance * each.odds.any_draft.value * worth - price for each in asking)
            if sum(max(saving, 0) for saving in savings) > self._draft_step.value:
                self._ask(drafter, asking)
            elif asking and not length and self._trial_seconds >= self._draft_step.value:
                self._trial_seconds -= self._ask(drafter, asking)
        for chain in chains:
            if (
                len(chain.tokens) == length
                and chain.match
                and chain.chance * chain.match_odds * worth > price
            ):
                chain.add(chain.match.token, chain.match_odds)
        return [chain for chain in chains if length < len(chain.tokens) < chain.room]

    def _ask(self, drafter: Drafter, chains: list[_Chain]) -> float:
        """Adds a guess to each, and returns the seconds that it took."""
        start, backlog = self._clock(), sum(drafter.backlog(it.request) for it in chains if not it.tokens)
        rows = drafter.logits({chain.request: chain.tokens for chain in chains})
        for logits, chain in zip(rows, chains, strict=True):
            token, confidence = chain.request.sampler.guess(logits, chain.request.tokens, len(chain.tokens))
            kinds = chain.odds.seconded if chain.match and chain.match.token == token else chain.odds.drafts
            kind = kinds[bisect(CONFIDENCES, confidence)]
            chain.bet(token, kind, chain.odds.any_draft)
            if chain.match and chain.match_odds > kind.value:
                chain.add(chain.match.token, chain.match_odds)
            else:
                chain.add(token, kind.value)
        seconds = self._clock() - start
        if backlog > SHORT_BACKLOG * len(chains):
            self._draft_token.add(seconds / backlog)
        else:
            self._draft_step.add(min(seconds, 4 * self._draft_step.value))
        return seconds

    def _best_guesses(self, worth: float, most_tokens: int) -> dict[Request, list[int]]:
        """The likeliest guesses of all chains, as many as save most."""
        ranked = [(chance, chain) for chain in self._chains for chance in chain.chances]
        ranked = sorted(ranked, key=lambda guess: -guess[0])[:most_tokens]
        expected = accumulate((chance for chance, _ in ranked), initial=0.0)
        savings = [
            tokens * worth - self._costs.seconds(size)
            for size, tokens in enumerate(expected, len(self._chains))
        ]
        chosen = [chain for _, chain in ranked[: savings.index(max(savings))]]
        return {chain.request: chain.tokens[: chosen.count(chain)] for chain in self._chains}
