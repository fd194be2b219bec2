import numpy as np
import pytest
import torch
from transformers.generation import logits_process as reference

from probes.errors import ModelError, UsageError
from runtime.sampling import Sampler, Sampling, logprobs_at

PROMPT = [3, 1, 4, 1, 5, 9, 2, 6]
DRAWS = 3000


def reference_probabilities(logits, settings):
    processors = [
        reference.SequenceBiasLogitsProcessor(
            {(0,): 0.0} | {(k,): v for k, v in settings.logit_bias.items()}
        ),
        reference.RepetitionPenaltyLogitsProcessor(float(settings.repetition_penalty)),
        reference.TemperatureLogitsWarper(float(settings.temperature)),
        reference.TopKLogitsWarper(settings.top_k or len(logits)),
        reference.TopPLogitsWarper(settings.top_p),
        reference.MinPLogitsWarper(settings.min_p),
    ]
    scores = reference.LogitsProcessorList(processors)(torch.tensor([PROMPT]), torch.tensor(logits[None]))
    return scores.double().softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    ("vocabulary", "options"),
    [
        (20, {"temperature": 1}),
        (20, {"temperature": 2, "top_k": 5}),
        (20, {"temperature": 1.5, "top_p": 0.6}),
        (20, {"temperature": 1, "top_p": 0.0}),
        (20, {"temperature": 1, "min_p": 0.2}),
        (20, {"temperature": 3, "top_p": 0.7, "min_p": 0.5}),
        (20, {"temperature": 1, "repetition_penalty": 2, "logit_bias": {4: 3.0, 7: -100.0}}),
        (9000, {"temperature": 0.8, "top_k": 40, "top_p": 0.8, "min_p": 0.05}),
        (9000, {"temperature": 0.6, "top_p": 0.5}),
    ],
)
def test_draws_follow_the_logits_processors_of_transformers(vocabulary, options):
    logits = 2 * np.random.default_rng(vocabulary).standard_normal(vocabulary, np.float32)
    expected = DRAWS * reference_probabilities(logits, Sampling(**options))
    samplers = (Sampler(Sampling(**options, seed=seed), len(PROMPT)) for seed in range(DRAWS))
    counts = np.bincount([each.sample(logits.copy(), PROMPT) for each in samplers], minlength=vocabulary)
    assert not counts[expected == 0].any()
    assert np.all(np.abs(counts - expected) <= 4 * np.sqrt(expected) + 1)


def test_a_flat_nucleus_ends_where_it_does_in_transformers():
    logits = np.linspace(0.01, 0, 10_000, dtype=np.float32)
    settings = Sampling(temperature=1, top_p=0.5, seed=0)
    size = np.count_nonzero(reference_probabilities(logits, settings))
    sampler, tokens = Sampler(settings, 0), []
    for _ in range(1000):
        tokens.append(sampler.sample(logits.copy(), tokens))
    assert 0.99 * size < max(tokens) < size
    assert np.mean(tokens) == pytest.approx(size / 2, rel=0.06)


def answer(logits, prompt, count, **options):
    sampler, tokens = Sampler(Sampling(**options), len(prompt)), list(prompt)
    for _ in range(count):
        tokens.append(sampler.sample(np.array(logits, np.float32), tokens))
    return tokens[len(prompt) :]


def test_presence_counts_once_frequency_each_time_and_neither_sees_the_prompt():
    logits = [3.0, 2.5, 0.9]
    assert answer(logits, [0, 0, 0], 4, temperature=0, presence_penalty=1) == [0, 1, 0, 0]
    assert answer(logits, [0, 0, 0], 6, temperature=0, frequency_penalty=1) == [0, 1, 0, 1, 0, 2]


def test_the_repetition_window_forgets():
    options = {"temperature": 0, "repetition_penalty": 4}
    assert answer([3.0, 2.5, 2.0], [0], 4, **options) == [1, 2, 0, 0]
    assert answer([3.0, 2.5, 2.0], [0], 4, **options, repetition_window=1) == [1, 0, 1, 0]


def test_a_seed_repeats_an_answer_and_no_seed_does_not():
    answers = [answer(np.zeros(100), [], 20, seed=seed) for seed in (-1, -1, 2, None, None)]
    assert answers[0] == answers[1]
    assert len(set(map(tuple, answers))) == 4


def test_logprobs_equal_log_softmax():
    logits = 3 * np.random.default_rng(0).standard_normal(10_000, np.float32)
    expected = torch.tensor(logits).double().log_softmax(-1)
    found, best = logprobs_at(logits, 17, 5), expected.topk(5)
    assert found.logprob == pytest.approx(expected[17].item(), abs=1e-4)
    assert [token for token, _ in found.top] == best.indices.tolist()
    assert [logprob for _, logprob in found.top] == pytest.approx(best.values.tolist(), abs=1e-4)


@pytest.mark.parametrize("damage", [np.nan, np.inf])
def test_damaged_logits_are_an_error(damage):
    with pytest.raises(ModelError):
        answer([0, damage, 1], [], 1)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": float("nan")},
        {"temperature": "1"},
        {"top_k": 1.5},
        {"top_p": 1.1},
        {"seed": 10**400},
        {"presence_penalty": 2.5},
        {"frequency_penalty": True},
        {"logit_bias": [1]},
        {"logit_bias": {"1": 1}},
        {"logit_bias": {1: 101}},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Sampling(**options)
