"""The scheduler, speculator and drafters over fake models, whose clock stands in for speed."""

import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from placement.extras import Times
from placement.plan import Limits
from runtime import scheduler
from runtime.sampling import Sampler, Sampling
from runtime.speculation.draft_model import DraftModel
from runtime.speculation.lookup import MATCH_LENGTHS, Lookup
from runtime.speculation.speculator import Speculator
from tests.support.fake_runner import VOCABULARY, FakeRunner, logits_after
from tests.support.rig import GREEDY, Rig, text


def habit(tokens):
    """Follows the last token mostly, so that its text repeats, and all of them a little."""
    return 2 * logits_after(tokens[-1:]) + 0.5 * logits_after(tokens)


def imitation(tokens):
    return 2 * logits_after(tokens[-1:])


def stranger(tokens):
    return logits_after([*tokens, 1])


def cycle(tokens):
    return np.eye(VOCABULARY, dtype=np.float32)[(tokens[-1] + 1) % VOCABULARY]


def rig_with(limits, model, draft=None, token_seconds=0.05, draft_kind=None, draft_context=512, **kind):
    """The draft costs a tenth. The predicted cost of a token is the same whatever it really is."""

    def speculator(runner):
        predicted = Times([1 + 0.1 * size for size in range(1, limits.parallel + 17)], 0.1, 0.01)
        drafter, runners = None, [runner]
        if draft:
            own = Limits(
                draft_context, min(limits.parallel, 4), 64, draft_tokens=limits.draft_tokens, snapshots=1
            )
            spec = {"window": None, "recurrent": False} | (draft_kind or {})
            runners.append(FakeRunner(own, 0.1, lambda _: token_seconds / 10, logits_after=draft, **spec))
            runners[-1].before_output = lambda: runner.before_output()
            plan = SimpleNamespace(spec=SimpleNamespace(vocabulary=VOCABULARY, **spec), limits=own)
            drafter = DraftModel(runners[-1], plan, VOCABULARY)
        runner.draft = runners[-1]
        return Speculator(
            predicted, limits.draft_tokens, drafter, lambda: sum(each.seconds for each in runners)
        )

    return Rig(
        limits, speculator=speculator, logits_after=model, token_seconds=lambda _: token_seconds, **kind
    )


def alone(model, prompt, count, settings=GREEDY):
    tokens, sampler = list(prompt), Sampler(settings, len(prompt))
    for _ in range(count):
        tokens.append(sampler.sample(model(tokens), tokens))
    return tokens


def speedup(rig, count, token_seconds):
    request = rig.add(text(5), count + 1)
    start = rig.runner.seconds
    rig.drain()
    assert request.tokens == alone(rig.runner.logits_after, text(5), count + 1)
    draft_seconds = rig.runner.draft.seconds * (rig.runner.draft is not rig.runner)
    return count * (1 + token_seconds) / (rig.runner.seconds - start + draft_seconds)


@pytest.mark.parametrize("seed", range(48))
def test_any_mix_of_layers_drafts_arrivals_and_interrupts_gives_each_its_own_text(seed):
    dice = random.Random(seed)

    def kind():
        return {"window": dice.choice([None, 1, 20, 64]), "recurrent": dice.random() < 0.5}

    context, parallel = dice.choice([70, 200]), dice.choice([1, 1, 2, 5])
    limits = Limits(context, parallel, dice.choice([20, 64]), kv_tokens=dice.choice([1, None]))
    limits = replace(
        limits, draft_tokens=dice.choice([1, 3, 15]), snapshots=dice.choice([0, 1, parallel + 2])
    )
    rig = rig_with(
        limits, habit, dice.choice([None, imitation]), dice.choice([0.01, 0.4]), kind(), 128, **kind()
    )
    made = []

    def interrupt_sometimes():
        if dice.random() < 0.004:
            raise KeyboardInterrupt
        if dice.random() < 0.002:
            rig.scheduler.cancel(dice.choice(made)[0])

    rig.runner.before_output = interrupt_sometimes
    while len(made) < 8 or rig.live:
        assert len(rig.runner.steps) < 5000
        try:
            if len(made) < 8 and (not rig.live or dice.random() < 0.1):
                prompt = text(context, dice.randrange(2))[: dice.randrange(context - 8)] + text(
                    5, dice.randrange(3)
                )
                count = dice.randint(1, 60)
                settings = dice.choice(
                    [GREEDY, Sampling(0.5, top_k=20, top_p=0.9, presence_penalty=0.3, seed=seed)]
                )
                rig.live.append(request := rig.request(prompt, count, settings))
                made.append((request, alone(habit, prompt, min(count, context + 1 - len(prompt)), settings)))
                rig.step(request)
            elif dice.random() < 0.01:
                rig.scheduler.forget_prefixes()
            else:
                rig.step(dice.choice(rig.live))
        except KeyboardInterrupt:
            for each in rig.live:
                each.read = len(each.tokens)
    for request, expected in made:
        length = len(request.tokens) if request.finish_reason == "cancelled" else len(expected)
        assert request.tokens == expected[:length]
    assert 0 < sum(it.accepted_tokens for it, _ in made) <= sum(it.drafted_tokens for it, _ in made)
    rig.assert_idle()


ODDS = np.array([[0.6, 0.3, 0.1], [0.2, 0.2, 0.6], [0.3, 0.5, 0.2]])  # of a token, by the one before


def markov(odds):
    return lambda tokens: np.pad(
        np.log(odds[tokens[-1]]), (0, VOCABULARY - 3), constant_values=-np.inf
    ).astype("f")


def chi_square():
    """Of the three tokens after the first, over 600 seeds, against the model's own odds."""
    rig = rig_with(Limits(64, draft_tokens=3), markov(ODDS), markov((ODDS + np.eye(3)[0]) / 2), 0.01)
    requests = [rig.request([0], 4, Sampling(temperature=1, seed=seed)) for seed in range(600)]
    seen = Counter(tuple(rig.read_all(request)[2:]) for request in requests)
    assert sum(request.drafted_tokens for request in requests) > 600
    expected = 600 * np.einsum("a,ab,bc,cd->bcd", ODDS[0], ODDS, ODDS, ODDS)
    return sum((seen[cell] - count) ** 2 / count for cell, count in np.ndenumerate(expected))


CHI_SQUARE_BOUND = 54.05  # 26 degrees of freedom, p = 0.001


def test_sampling_keeps_the_distribution_of_the_model():
    assert chi_square() < CHI_SQUARE_BOUND


def test_that_test_fails_if_logits_after_a_wrong_guess_are_used(monkeypatch):
    def credulous(batch, slices):
        ((request, _),) = batch.items()
        for logits in slices:
            request.receive(logits[0])

    monkeypatch.setattr(scheduler, "_deliver", credulous)
    assert chi_square() > CHI_SQUARE_BOUND


@pytest.mark.parametrize("options", [{}, {"top_k": 40}, {"top_p": 0.9}])
def test_shared_random_numbers_agree_nearly_as_often_as_rejection_sampling(options):
    dice, agreed, best = np.random.default_rng(0), 0, 0.0
    for seed in range(400):
        own = 3 * dice.standard_normal(5000, np.float32)
        other = own + 0.7 * dice.standard_normal(5000, np.float32)
        odds = [np.exp(logits / 0.7) / np.exp(logits / 0.7).sum() for logits in (own, other)]
        best += np.minimum(*odds).sum()
        sampler = Sampler(Sampling(0.7, seed=seed, **options), 1)
        agreed += sampler.guess(other, [0], 2)[0] == sampler.sample(own, [0, 1, 2])
    assert agreed > 0.85 * best


def test_a_damaged_draft_changes_nothing():
    rig = rig_with(Limits(64, draft_tokens=3), habit, lambda tokens: habit(tokens) * np.nan)
    settings = Sampling(top_k=5, top_p=0.5, seed=1)
    assert rig.read_all(rig.request(text(5), 20, settings)) == alone(habit, text(5), 20, settings)


def test_guesses_grow_long_where_they_are_right_and_cheap():
    rig = rig_with(Limits(1024, draft_tokens=15), cycle)
    assert speedup(rig, 600, 0.05) > 4
    assert max(count for step in rig.runner.steps for _, count in step) == 16


def test_a_good_draft_pays_where_lookup_cannot():
    assert speedup(rig_with(Limits(512, draft_tokens=15), logits_after, logits_after), 200, 0.05) > 3


@pytest.mark.parametrize(
    ("model", "draft", "token_seconds"),
    [(logits_after, None, 0.3), (logits_after, stranger, 0.3), (habit, None, 100), (habit, imitation, 100)],
    ids=["no repeats", "useless draft", "dear tokens", "dear tokens and a draft"],
)
def test_guessing_stops_where_it_does_not_pay(model, draft, token_seconds):
    rig = rig_with(Limits(512, draft_tokens=15), model, draft, token_seconds)
    assert speedup(rig, 500, token_seconds) > 0.95


def test_a_draft_that_was_given_up_is_taken_back_when_it_gets_good():
    drafts = [stranger]
    rig = rig_with(Limits(512, draft_tokens=15), logits_after, lambda tokens: drafts[-1](tokens))
    rig.read_all(rig.request(text(5), 200))
    drafts.append(logits_after)
    rig.read_all(request := rig.request(text(5, 1), 300))
    assert request.accepted_tokens > 150


def test_guessing_yields_to_batching():
    drafted_shares = []
    for users in (1, 2, 12):
        rig = rig_with(Limits(256, users, draft_tokens=15), habit, imitation, 0.3)
        made = [rig.add(text(5, seed), 150) for seed in range(users)]
        rig.drain()
        drafted_shares.append(sum(request.drafted_tokens for request in made) / (150 * users))
    assert min(drafted_shares[:2]) > 0.4
    assert drafted_shares[2] < drafted_shares[0] / 2


def test_the_draft_reads_little_of_a_long_prompt_and_none_for_a_short_answer():
    rig = rig_with(Limits(2048, draft_tokens=15), habit, imitation)
    rig.read_all(rig.request(text(1500), 1))
    rig.read_all(rig.request(text(1500), 200, speculates=False))
    assert rig.runner.draft.computed_tokens == 0
    request = rig.add(text(1500), 200)
    assert 0 < rig.runner.draft.computed_tokens < 200
    assert rig.read_all(request) == alone(habit, text(1500), 200)


@pytest.mark.parametrize("seed", range(30))
def test_lookup_finds_the_latest_of_the_longest_matches(seed):
    dice = random.Random(seed)
    whole = [dice.choice([0, 0xD800, 262_143]) for _ in range(dice.randint(1, 200))]
    whole += whole[: dice.randrange(30)]
    known = dice.randint(1, len(whole))
    matches = [
        (grade, end)
        for grade, length in enumerate(MATCH_LENGTHS)
        for end in range(length, len(whole))
        if whole[end - length : end] == whole[-length:]
    ]
    expected = (whole[max(matches)[1]], max(matches)[0]) if matches else None
    assert Lookup(whole[:known]).match(whole[known:]) == expected
