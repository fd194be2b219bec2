"""The MTP block, against transformers' own layers wired as llama.cpp's qwen35 graph wires them."""

import copy
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from placement.extras import Times
from placement.memory import allocate
from placement.plan import CPU, Limits
from runtime.files import open_checkpoint
from runtime.loading import load
from runtime.requests import Completion
from runtime.sampling import Sampler, Sampling
from runtime.scheduler import Scheduler
from runtime.speculation.loading import load_speculator
from tests.support.tiny_models import add_predictor, save_checkpoint

LIMITS = Limits(64, parallel=2, chunk=48, draft_tokens=6, predictor=True)
FREE_GUESSES = Times([1.0] * 8, 1e-9, 1e-9)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predictor")
    model = save_checkpoint(folder, "qwen3_5_text")
    add_predictor(folder, model)
    return folder, model


def reference_logits(folder, model, tokens, guesses):
    """What the block says after `tokens` and then `guesses`."""
    weights, body = load_file(folder / "model.safetensors"), model.model

    def module(like, prefix):
        made = copy.deepcopy(like)
        made.load_state_dict({name: weights[f"mtp.{prefix}.{name}"] for name in like.state_dict()})
        return made

    block = copy.deepcopy(body)
    block.layers, block.norm = (
        torch.nn.ModuleList([module(body.layers[-1], "layers.0")]),
        module(body.norm, "norm"),
    )
    block.config.layer_types, block.config.num_hidden_layers = ["full_attention"], 1
    norms = [module(body.norm, f"pre_fc_norm_{name}") for name in ("embedding", "hidden")]
    hidden = body(torch.tensor([tokens[:-1]])).last_hidden_state
    for count in range(len(guesses) + 1):
        embedded = body.embed_tokens(torch.tensor([tokens[1:] + guesses[:count]]))
        joined = torch.cat([norms[0](embedded), norms[1](hidden)], -1) @ weights["mtp.fc.weight"].T
        own = block(inputs_embeds=joined, use_cache=False).last_hidden_state[:, -1:]
        hidden = torch.cat([hidden, own], 1)
    return model.lm_head(own)[0, 0].numpy()


def test_it_guesses_as_the_reference_does_and_leaves_the_answers_alone(saved, monkeypatch):
    checkpoint, asked = open_checkpoint(saved[0]), []
    plan = allocate(checkpoint.spec, LIMITS, dict.fromkeys(checkpoint.spec.parts, CPU), {CPU: 1 << 40})
    executor = load(checkpoint, plan)
    speculator = load_speculator(executor, FREE_GUESSES, None)
    speculator._clock, logits = lambda: 0.0, speculator._drafter.logits

    def watched(guesses):
        for row, (request, supposed) in zip(logits(guesses), guesses.items(), strict=True):
            asked.append((list(request.tokens), list(supposed), row.copy()))
            yield row

    monkeypatch.setattr(speculator._drafter, "logits", watched)
    ticks = iter(range(10**6))
    with closing(
        Scheduler(executor, LIMITS, lambda: next(ticks), recurrent=True, speculator=speculator)
    ) as engine:

        def answers(speculates):
            made = []
            for prompt in (range(5, 14), range(40, 45)):
                sampler = Sampler(Sampling(temperature=3, seed=1), len(prompt))  # so hot that the two agree
                made.append(Completion(prompt, sampler, 30, 64, frozenset(), speculates=speculates))
            while running := [request for request in made if not request.finish_reason]:
                for request in running:
                    engine.serve(request, until=lambda request=request: request.unread)
                    request.read = len(request.tokens)
            return made

        guessed = answers(True)
        assert [it.tokens for it in guessed] == [it.tokens for it in answers(False)]
    assert all(0 < request.accepted_tokens < request.drafted_tokens for request in guessed)
    assert max(len(supposed) for _, supposed, _ in asked) >= 2
    for tokens, supposed, row in asked[::5]:
        np.testing.assert_allclose(row, reference_logits(*saved, tokens, supposed), atol=0.01 * row.std())
